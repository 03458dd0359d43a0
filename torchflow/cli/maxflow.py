"""The `maxflow` command."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchflow import plot
from torchflow.cli.inputs import NodeIds, get_terminals, load_file
from torchflow.cli.options import Options
from torchflow.cli.report import Report, create_node_table, create_pair_table
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.errors import InputError
from torchflow.flow import MaxFlow, Round, max_flow
from torchflow.graph import Graph

Result = tuple[MaxFlow, list[Round]]


def create_request(
    options: Options,
    source: NodeIds,
    sink: NodeIds,
    directed: bool | None,
    undirected: bool,
    settings: dict[str, Any],
) -> Request:
    if directed and undirected:
        raise InputError("choose one of --directed and --undirected")
    file = load_file(options, as_network=True, directed=False if undirected else directed or None)
    source_nodes, sink_nodes = get_terminals(file, source, sink)
    g, _, _, reverse = replace(file, terminals=(source_nodes, sink_nodes)).flow_problem()
    sources, sinks = _create_mask(g, source_nodes), _create_mask(g, sink_nodes)
    directed = reverse is not None

    def create_report(output: Result) -> Report:
        result, rounds = output
        summary: dict[str, Any] = {
            name: float(getattr(result, name)) for name in ("value", "bound", "gap")
        }
        if result.exact is not None:
            summary = {"value": result.exact, "bound": result.exact, "gap": 0.0}
        summary |= {"exact": result.exact is not None, "directed": directed}
        summary |= {"source_side": int(result.source_side.sum()), "rounds": int(result.rounds)}
        return Report(
            summary,
            create_pair_table(g, g.edges, flow=result.flow),
            files={"cut": create_node_table(g, source_side=result.source_side.long()).write_file},
            draw=lambda: plot.flow(g, result, source=sources, sink=sinks, rounds=rounds),
        )

    settings |= {"directed": directed}
    return Request(g, (sources, sinks, reverse), _execute_batch, settings, create_report)


def _execute_batch(batch: RequestBatch, directed: bool, **settings: Any) -> Iterator[Result]:
    sources, sinks, reverse = zip(*batch.data, strict=True)
    rounds: list[Round] = []
    with show_progress("max flow") as update_progress:

        def record_round(progress: Round) -> None:
            rounds.append(Round(progress.step, progress.fraction, progress.lower, progress.upper))
            if update_progress:
                update_progress(progress)

        settings["reverse_capacity"] = batch.join_common(reverse) if directed else None
        terminals = batch.join_values(sources), batch.join_values(sinks)
        result = max_flow(batch.graph, *terminals, callback=record_round, **settings)
    flows, sides = batch.split_edges(result.flow), batch.split_nodes(result.source_side)
    for i, exact in enumerate(result.exact):
        value, bound, gap = result.value[i], result.bound[i], result.gap[i]
        yield MaxFlow(value, bound, gap, flows[i], sides[i], result.rounds, exact), rounds


def _create_mask(g: Graph, nodes: set[int]) -> Tensor:
    mask = torch.zeros(g.num_nodes, dtype=torch.bool, device=g.device)
    mask[sorted(nodes)] = True
    return mask
