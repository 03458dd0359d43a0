"""The `diffuse` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchflow import diffusion
from torchflow.cli.inputs import load_file, read_values
from torchflow.cli.options import Options
from torchflow.cli.report import Report, ResultTable
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.diffusion.directed import Arcs
from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.label_index import LabelIndex


def resolve_direction(directed: bool | None, undirected: bool) -> bool | None:
    """Return whether to follow the arcs, or None to do so if the file's format is directed."""
    if directed and undirected:
        raise InputError("choose one of --directed and --undirected")
    return False if undirected else directed or None


def create_request(
    options: Options,
    source: list[str] | None,
    start: Path | None,
    top: int | None,
    normalization: str | None,
    directed: bool | None,
    settings: dict[str, Any],
) -> Request:
    times, restart, steps = settings["times"], settings["restart"], settings["steps"]
    if bool(times) + (restart is not None) + (steps is not None) > 1:
        raise InputError("choose one of --time, --restart and --steps")
    is_walk = not times and normalization != "none"
    if directed and not is_walk:
        raise InputError("--time and --normalization none are undirected; remove --directed")
    file = load_file(options, keep_arcs=is_walk or directed is False, directed=directed)
    g, reverse = (is_walk and file.directed) or (file.graph, None)
    method = "heat kernel" if times else "pagerank" if steps is None else "lazy walk"
    names = [f"t={t:.15g}" for t in times] if len(times) > 1 else ["value"]

    def create_report(values: Tensor) -> Report:
        nodes = torch.arange(g.num_nodes, device=g.device)
        if top is not None:
            nodes = values[:, 0].argsort(descending=True, stable=True)[:top]
        rows = ResultTable(g, {"node": nodes}, dict(zip(names, values[nodes].T, strict=True)))
        total = values[:, 0].sum().item()
        return Report(
            {"method": method, "directed": reverse is not None, "total": total}, rows, True
        )

    if normalization:
        settings["normalization"] = None if normalization == "none" else normalization
    data = _create_initial_values(g, source, start), reverse
    return Request(
        g, data, _execute_batch, settings | {"directed": reverse is not None}, create_report
    )


def _execute_batch(
    batch: RequestBatch,
    times: tuple,
    restart: float | None,
    steps: int | None,
    directed: bool,
    **settings: Any,
) -> Sequence[Tensor]:
    """Return each request's node values, with one column for each of `times`."""
    starts, reverse_weights = zip(*batch.data, strict=True)
    g = _list_arcs(batch.graph, batch.join_common(reverse_weights)) if directed else batch.graph
    x = batch.join_values(starts)
    with show_progress("diffusion") as settings["callback"]:
        if times:
            results = diffusion.heat_kernel(g, x, list(times), **settings)
        elif steps is not None:
            results = diffusion.lazy_walk(g, x, steps, **settings)[None]
        else:
            restart = 0.15 if restart is None else restart
            results = diffusion.pagerank(g, x, restart=[restart], **settings)
    return batch.split_nodes(results.movedim(0, -1))


def _list_arcs(g: Graph, reverse_weight: Tensor) -> Arcs:
    """Return the arcs of positive weight, along the edges of `g` and against them."""
    arcs, weight = torch.cat((g.edges, g.edges.flip(0)), 1), torch.cat((g.weight, reverse_weight))
    return Arcs(arcs[:, weight != 0], weight[weight != 0], g.num_nodes, g.batch)


def _create_initial_values(g: Graph, source: list[str] | None, start: Path | None) -> Tensor:
    """Return the values in `start`, or else the uniform distribution on `source` or all nodes."""
    if source and start:
        raise InputError("give the start by --source or by --start, not both")
    x = torch.zeros(g.num_nodes, dtype=torch.float64, device=g.device)
    if start:
        return x.index_add_(0, *read_values(g, start))
    x[list(map(LabelIndex.from_graph(g).get_index, source)) if source else slice(None)] = 1
    return x / x.sum()
