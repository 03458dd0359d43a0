"""Upper bounds on the largest eigenvalue that tighten as fast as Lanczos converges."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from torchflow.errors import InputError
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.lanczos_process import LanczosProcess
from torchflow.linalg.linear_operator import Operator

RELATIVE_MARGINS = np.logspace(-13, 14, 1600)  # 4% apart


def iterate_eigenvalue_intervals(
    operator: Operator | SquareMatrix, start: Tensor, *, failure: float, max_steps: int
) -> Iterator[tuple[float, float]]:
    """Yield narrowing intervals around λ_max of a symmetric A, from a Gaussian (n, 1) `start`.

    Lanczos's polynomial p has ‖p(A) q‖ = 1 for the unit start q, so p(λ_max) ≤ 1 / |γ|, where γ is
    q's overlap with the top eigenvector (van Dorsselaer, Hochstenbach and van der Vorst, 2000).
    γ is too small with probability `failure` at most, and otherwise all the intervals hold at once.
    Each interval costs one transfer, of two numbers for each step.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    process = LanczosProcess(operator, start)
    log_inverse_overlap = math.log(math.sqrt(2 * len(start) / math.pi) / failure)
    entries: list[list[float]] = []
    while len(entries) < max_steps:
        # A transfer costs as much as about 30 replayed steps.
        count = max(32, len(entries) // 2) if process.is_replayed else max(6, len(entries) // 4)
        entries += process.compute_entries(count)[:, :, 0].tolist()
        if not np.isfinite(entries).all():
            raise InputError("the operator returned NaN or infinity; check its entries")
        diagonal, off_diagonal = np.array(entries).T
        values = eigvalsh_tridiagonal(diagonal, off_diagonal[:-1], lapack_driver="sterf")
        # p(t) = Π (t - θ_i) / Π β_i increases beyond the Ritz values θ.
        margins = (np.abs(values).max() + off_diagonal[-1]) * RELATIVE_MARGINS
        with np.errstate(divide="ignore"):
            log_polynomial = np.log(values[-1] - values + margins[:, None]).sum(1)
            is_upper_bound = log_polynomial >= log_inverse_overlap + np.log(off_diagonal).sum()
        margin = margins.min(initial=math.inf, where=is_upper_bound)
        yield float(values[-1]), float(values[-1] + margin)
