"""The `concurrent` command."""

from pathlib import Path

import torch
from torch import Tensor

from torchflow import plot
from torchflow.cli.inputs import load_file
from torchflow.cli.options import Options
from torchflow.cli.report import Report, ResultTable, create_pair_table
from torchflow.cli.terminal import show_progress
from torchflow.errors import InputError
from torchflow.flow import ConcurrentFlow, concurrent_flow
from torchflow.graph import Graph
from torchflow.io import read_trips
from torchflow.io.files import prefix_errors_with_path
from torchflow.io.label_index import LabelIndex


def create_report(
    options: Options, trips: Path | None, directed: bool | None, undirected: bool, eps: float
) -> Report:
    if trips is None:
        raise InputError("the demands are missing; pass --trips, or a trips column in --queries")
    if directed and undirected:
        raise InputError("choose one of --directed and --undirected")
    file = load_file(options, as_network=True, directed=False if undirected else directed or None)
    g, reverse = file.directed or (file.graph, None)
    sources, sinks, demands = _read_demands(trips, g)
    with show_progress("concurrent flow") as callback:
        result = concurrent_flow(
            g, sources, sinks, demands, reverse_capacity=reverse, eps=eps, callback=callback
        )
    summary = {name: float(getattr(result, name)) for name in ("value", "bound", "gap")}
    summary |= {"directed": reverse is not None, "pairs": len(demands)}
    summary |= {"sources": len(result.sources), "rounds": result.rounds}
    table = _create_link_table(g, reverse, result)
    links, utilization = torch.stack([*table.nodes.values()]), table.values["utilization"]
    return Report(
        summary,
        table,
        draw=lambda: plot.edge_values(g, utilization, pairs=links, title="utilization"),
    )


def _read_demands(path: Path, g: Graph) -> tuple[Tensor, Tensor, Tensor]:
    """Return the trips in `path`, with each zone as the node of `g` that has its id."""
    trips = read_trips(path, device=g.device)
    zones, index = torch.stack(trips[:2]).unique(return_inverse=True)
    with prefix_errors_with_path(path):
        if not len(zones):
            raise InputError("no demand between two different zones is positive")
        labels = LabelIndex.from_graph(g)
        nodes = zones.new_tensor([labels.get_index(str(zone + 1)) for zone in zones.tolist()])
    return nodes[index[0]], nodes[index[1]], trips.demands


def _create_link_table(g: Graph, reverse: Tensor | None, result: ConcurrentFlow) -> ResultTable:
    """Return a row for each edge, or for each direction of it that has a positive capacity."""
    links, capacity, length = g.edges, g.weight.double(), result.lengths
    load = result.flow.abs().sum(1)
    if reverse is not None and result.reverse_lengths is not None:
        capacity = torch.stack((capacity, reverse.double()), 1)
        edge, direction = (capacity > 0).nonzero().T
        links = torch.stack((links[direction, edge], links[1 - direction, edge]))
        loads = [(sign * result.flow).clamp_(min=0).sum(1).abs_() for sign in (1, -1)]
        load = torch.stack(loads)[direction, edge]
        length = torch.stack((length, result.reverse_lengths))[direction, edge]
        capacity = capacity[edge, direction]
    utilization = (load / capacity).nan_to_num_(0.0)
    return create_pair_table(g, links, load=load, utilization=utilization, length=length)
