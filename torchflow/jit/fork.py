"""Stops torch's OpenMP threads before a `fork`, so that the child starts threads of its own.

GCC's runtime otherwise waits forever, in the child, for threads that exist only in the parent.
Torch uses them even for a 5 x 5 factorisation, so every job size is affected.
"""

import os
import sys
from functools import partial

from torchflow.torch_compat import load_torch_library

PAUSE_SOFT = 1  # omp_pause_soft of OpenMP 5.0, which keeps settings such as the thread count


def register_fork_handler() -> None:
    """Release the forking thread's OpenMP pool before each `fork`. It restarts on demand."""
    if sys.platform != "linux":
        return
    if pause := getattr(load_torch_library(), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, PAUSE_SOFT))
