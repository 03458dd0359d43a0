"""The header line in which a text format declares its numbers of nodes and rows."""

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.lines import Lines

MAX_ISOLATED_NODES = 2**22  # cheap to allocate, even if a header is wrong


def parse_counts(header: Lines, form: str, *lengths: int, skip: int = 0) -> list[int]:
    """Parse a header line as `skip` words and then counts, whose number must be in `lengths`."""
    words = header.get_first().split()[skip:]
    if not len(header):
        raise InputError(f"the header line, '{form}', is missing")
    if len(words) not in lengths or not all(is_count(word) for word in words):
        raise header.create_error(0, f"expected the header '{form}', not {{}}")
    return [int(word) for word in words]


def is_count(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 100


def check_row_count(header: Lines, body: Lines, num_nodes: int, num_rows: int, unit: str) -> None:
    """Raise unless `body` has the declared `num_rows`, and `num_nodes` is plausible."""
    if len(body) > num_rows:
        raise body.create_error(num_rows, f"there are more {unit} than the header's {num_rows}")
    if len(body) < num_rows:
        cause = f"the header declares {num_rows} {unit}, but the file has {len(body)}"
        raise header.create_error(0, f"{cause}; is it truncated?")
    if not is_plausible_node_count(num_nodes, num_rows):
        cause = f"the header declares {num_nodes} nodes, far more than {num_rows} {unit} can reach"
        raise header.create_error(0, f"{cause}; correct it, or number the nodes from 1")


def is_plausible_node_count(num_nodes: int, num_rows: int) -> bool:
    return num_nodes <= MAX_ISOLATED_NODES + 16 * num_rows


def check_isolated_nodes(g: Graph, num_rows: int) -> None:
    if not is_plausible_node_count(g.num_nodes, num_rows):
        raise InputError("the graph has too many isolated nodes for a text format; write .npz")
