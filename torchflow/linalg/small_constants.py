"""The limits and tolerances that every version of the primitives for small graphs shares."""

import sys
from enum import IntEnum

MAX_WIDTH = 128  # beyond it, one program or thread for each matrix is slower than LAPACK
SAFE_WEIGHTS = 1e-30, 1e30  # no resistance or eigenvalue then overflows float32

# Of eigenpairs, where P is the projector on an eigenspace
TIE_RTOL = 1e-9  # eigenvalues that differ by less share one eigenspace
PIVOT_RTOL = 1e-3  # entries of P that differ by less are equally large
MIN_PIVOT = 1e-6  # a smaller entry of P is a rounding error
ROUNDING = 12 * sys.float_info.epsilon  # of an eigenvalue, over the largest diagonal entry


class WeightStatus(IntEnum):
    POSITIVE = 0
    ZERO = 1  # some weights are 0
    UNSUPPORTED = 2  # an invalid index, an unsorted `batch`, or a weight outside `SAFE_WEIGHTS`
