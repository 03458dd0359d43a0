"""Validation of the results in an output directory of torchflow 0.1.0."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from torchflow.cli.batch.sources import hash_file
from torchflow.io import GraphFile
from torchflow.io.files import read_bytes

VERSION = "0.1.0"
ADDED_OPTIONS = {"delimiter", "comments", "directed", "node_weight_column"}
MAX_WEIGHT_RATIO = 1e8  # beyond which its linear solves could be inaccurate

# It skipped every line with a comment marker, and every NetworkX attribute but the weight. Of a
# capacity column and a weight column, it took the second.
_IGNORED_TEXT = re.compile(
    rb"(?im)^[ \t]*[#%]+([^\s#%]|.*(resistance|cap))|'(capacity|conductance|resistance)': "
)
_BOTH_COLUMNS = re.compile(rb"(?i)cap.*weight|weight.*cap")


def remove_added_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options as in that version's keys. An added one that is set matches no key."""
    return {k: v for k, v in options.items() if v is not None or k not in ADDED_OPTIONS}


def is_valid(
    command: str, options: Mapping[str, Any], path: Path, file: GraphFile, summary: Mapping
) -> bool:
    """Return whether that version solved the problem that `command` now reads from `file`."""
    if summary.get("nodes") != file.graph.num_nodes:
        return False
    if file.format == "edgelist" and _was_misread(
        path, hash_file(path), command, options["header"]
    ):
        return False
    if command == "maxflow":
        return summary.get("directed") == (file.directed is not None) and not file.num_zones
    if command in ("partition", "separate"):
        return file.node_weight is None and not options["node_weights"]
    if command in ("solve", "resistance"):
        weight = file.graph.weight[file.graph.weight > 0]
        return not len(weight) or bool(weight.max() <= MAX_WEIGHT_RATIO * weight.min().double())
    return True


@lru_cache(maxsize=1)  # for the queries on one file, whose `_digest` is part of the cache key
def _was_misread(path: Path, _digest: str, command: str, header: bool | None) -> bool:
    text = read_bytes(path)
    return bool(
        _IGNORED_TEXT.search(text)
        or (command == "maxflow" and _BOTH_COLUMNS.search(text[:10_000]))
        or (header and text[:1] in (b"#", b"%"))
    )
