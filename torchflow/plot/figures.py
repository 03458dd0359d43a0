"""Creation and saving of figures, without a window or pyplot's global state."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchflow.errors import InputError
from torchflow.io.files import PathLike, open_atomic
from torchflow.validation import check_positive

FORMATS = "png", "svg", "pdf", "jpg", "jpeg", "webp"


def create_figure(width: float, height: float) -> Any:
    _require_matplotlib()
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=150, layout="compressed")


def get_image_format(path: PathLike) -> str:
    """Return the image format of the suffix of `path`."""
    _require_matplotlib()
    if (suffix := Path(path).suffix[1:].lower()) not in FORMATS:
        raise InputError(f"{path} has no image suffix; end it in .png, .svg, .pdf or .jpg")
    return suffix


def save(figure: Any, path: PathLike, *, dpi: float = 150) -> None:
    """Write a figure atomically.

    Args:
        figure: a Matplotlib `Figure`.
        path: the file, whose suffix selects the format: .png, .svg, .pdf, .jpg or .webp.
        dpi: the resolution in dots per inch; 150 by default.
    """
    format, dpi = get_image_format(path), check_positive(dpi, "dpi")
    with open_atomic(path) as stream:
        figure.savefig(stream, format=format, dpi=dpi, bbox_inches="tight")


def _require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise InputError("plots need Matplotlib; install it, or torchflow's extra [plot]")
