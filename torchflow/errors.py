"""The exceptions of the library."""

from typing import Any


class InputError(ValueError):
    """Raised for invalid input. The message names the argument and the cause."""


class ConvergenceError(RuntimeError):
    """Raised when the requested accuracy is not reached.

    Attributes:
        best: the best result so far, or None.
    """

    def __init__(self, message: str, best: Any = None) -> None:
        super().__init__(message)
        self.best = best
