"""The `info` command."""

from functools import partial
from pathlib import Path
from typing import Any

from torchflow import plot
from torchflow.cli.inputs import load_file
from torchflow.cli.options import Options
from torchflow.cli.report import Report
from torchflow.errors import InputError
from torchflow.io import GraphFile, write
from torchflow.io.files import get_format_suffix
from torchflow.io.format_detection import SUFFIXES


def create_report(options: Options) -> Report:
    file = load_file(options)
    g = file.graph
    is_non_loop = g.edges[0] != g.edges[1]
    degree = g.edges[:, is_non_loop & (g.weight != 0)].flatten().bincount(minlength=g.num_nodes)
    summary: dict[str, Any] = {
        "format": file.format,
        "nodes": g.num_nodes,
        "edges": int(is_non_loop.sum()),
        "loops": int((~is_non_loop).sum()),
        "components": len(g.components().unique()),
        "isolated": int((degree == 0).sum()),
    }
    if g.num_edges:
        summary["max_degree"] = int(degree.max())
        summary |= {"min_weight": g.weight.min().item(), "max_weight": g.weight.max().item()}
        summary["total_weight"] = g.weight.double().sum().item()
    if file.shift is not None:
        summary |= {"min_shift": file.shift.min().item(), "max_shift": file.shift.max().item()}
    if file.node_weight is not None:
        summary["node_weight_columns"] = file.node_weight.shape[1]
    if file.num_zones:
        summary["zones"] = file.num_zones
    if file.directed:
        summary["directed"] = True
    for role, nodes in zip(("source", "sink"), file.terminals or (), strict=False):
        summary[role] = [g.labels[node] for node in sorted(nodes)]
    return Report(
        summary,
        files={"out": partial(_convert_file, file, bool(options.symmetrize))},
        draw=lambda: plot.partition(g, g.components()),
    )


def _convert_file(file: GraphFile, is_symmetrized: bool, path: Path) -> None:
    """Write `file` in the format of `path`, or raise if that would lose data."""
    if file.shift is not None and file.shift.any():
        raise InputError("--out would lose the row sums of this matrix, which no graph file stores")
    if file.min_cost_problem is not None:
        write(file.min_cost_problem, path)
        return
    suffix = get_format_suffix(path)
    stores_problem = SUFFIXES.get(suffix) in ("npz", "dimacs") and suffix not in (".gr", ".sp")
    has_terminals = file.terminals is not None and all(file.terminals)
    if has_terminals and stores_problem:
        write(file.flow_problem(), path, node_weight=file.node_weight)
    elif is_symmetrized or file.is_undirected():
        write(file.graph, path, node_weight=file.node_weight)
    else:
        hint = "write .max or .npz, or " if has_terminals else ""
        raise InputError(
            f"--out would lose the directions of the arcs; {hint}pass --symmetrize sum, mean or "
            "max to write an undirected graph"
        )
