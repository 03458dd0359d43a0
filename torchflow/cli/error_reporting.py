"""Conversion of exceptions to error messages and exit statuses."""

import re

from torchflow.errors import ConvergenceError, InputError

BAD_INPUT, BAD_USAGE, NOT_CONVERGED = 1, 2, 3

_KEYWORDS = [
    *("format", "weights", "symmetrize", "weight_column", "header", "delimiter", "comments"),
    *("directed", "eps", "rtol", "method", "balance", "imbalance", "effort", "shift", "seed"),
]


def classify_error(error: Exception) -> tuple[str, int] | None:
    """Return the message and the exit status, or None for an internal error."""
    if isinstance(error, InputError):
        return _convert_keywords_to_flags(str(error)), BAD_INPUT
    if isinstance(error, ConvergenceError):
        return _convert_keywords_to_flags(str(error)), NOT_CONVERGED
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error), BAD_INPUT
    if hasattr(error, "format_message"):  # Click's, or in later versions Typer's own
        return f"{error.format_message()} (see --help)", BAD_USAGE
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
        return "out of memory; try another --device, or a smaller graph", BAD_INPUT
    return None


def _convert_keywords_to_flags(message: str) -> str:
    """Rewrite keyword arguments as command-line options: `rtol=1e-08` as `--rtol 1e-08`."""

    def format_option(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2].replace('"', "")
        if value in ("True", "False"):
            return f"--{'no-' * (value == 'False')}{name}"
        return f"--{name} {value}".strip()

    value = r'True|False|[-+.]?\d|(?:"[^"]+"|, (?=")| or (?="))*'
    return re.sub(rf"(?<![^ (])({'|'.join(_KEYWORDS)})=({value})", format_option, message)
