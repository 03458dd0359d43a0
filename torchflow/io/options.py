"""The validated options of `read`, `load` and `read_flow_problem`."""

from dataclasses import dataclass

from torchflow.errors import InputError
from torchflow.graph.arcs import Symmetrize
from torchflow.io.format_detection import SUFFIXES
from torchflow.io.parsed_graph import Weights
from torchflow.io.table import DELIMITERS
from torchflow.validation import check_choice


@dataclass
class ReadOptions:
    format: str | None = None
    weights: Weights | None = None
    symmetrize: Symmetrize | None = None
    weight_column: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    comments: bool | None = None
    as_network: bool = False
    keep_arcs: bool = False
    directed: bool | None = None

    def __post_init__(self) -> None:
        check_format(self.format)
        check_choice(self.weights, "weights", Weights, optional=True)
        for name in ("header", "comments", "directed"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise InputError(f"{name} must be True, False or None, got {value!r}")
        if (delimiter := self.delimiter) not in (None, *DELIMITERS, *DELIMITERS.values()):
            raise InputError(f"delimiter must be one of {', '.join(DELIMITERS)}, got {delimiter!r}")
        if self.directed and self.symmetrize:
            raise InputError("pass symmetrize= or directed=True, not both")
        self.delimiter = delimiter and DELIMITERS.get(delimiter, delimiter)
        self.as_network |= self.directed is not None and not self.keep_arcs
        self.keep_arcs |= self.as_network

    @property
    def explicit_format(self) -> str | None:
        """`format`, or "edgelist" if an option is set that applies only to edge lists."""
        is_table = any(getattr(self, name) is not None for name in _TABLE_OPTIONS)
        return self.format or ("edgelist" if is_table else None)


_TABLE_OPTIONS = "weight_column", "header", "delimiter", "comments"


def check_format(format: str | None) -> None:
    formats = dict.fromkeys(SUFFIXES.values())
    if format not in (None, *formats):
        raise InputError(f"format must be one of {', '.join(formats)}, got {format!r}")
