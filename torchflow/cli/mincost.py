"""The `mincost` command."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchflow import plot
from torchflow.cli.inputs import load_file
from torchflow.cli.options import Options
from torchflow.cli.report import Report, create_node_table, create_pair_table
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.io.files import prefix_errors_with_path
from torchflow.mincost import MinCostFlow, solve_min_cost_flow


def create_request(options: Options, settings: dict[str, Any]) -> Request:
    file = load_file(options)
    with prefix_errors_with_path(options.file):
        problem = file.get_min_cost_problem()
    g = problem.graph

    def create_report(result: MinCostFlow) -> Report:
        summary: dict[str, Any] = {
            name: float(getattr(result, name)) for name in ("value", "bound", "gap")
        }
        if result.exact is not None:
            summary |= {"value": result.exact, "bound": result.exact}
        summary |= {"exact": result.exact is not None, "arcs": g.num_edges, "rounds": result.rounds}
        return Report(
            summary,
            create_pair_table(g, g.edges, flow=result.flow),
            files={"potentials": create_node_table(g, potential=result.potential).write_file},
            draw=lambda: plot.transport(g, result, supply=problem.supply),
        )

    data = problem.supply, problem.cost, problem.lower_bound
    # A batch joins only problems with the same kinds of numbers, so that integers stay exact.
    settings["kinds"] = tuple(_classify_numbers(each) for each in (g.weight, *data))
    return Request(g, data, _execute_batch, settings, create_report, supports_columns=False)


def _classify_numbers(values: Any) -> tuple[torch.dtype, bool]:
    """Return the dtype, and whether a value has a fraction."""
    return values.dtype, values.is_floating_point() and bool(values.frac().nan_to_num().any())


def _execute_batch(batch: RequestBatch, kinds: tuple, **settings: Any) -> Iterator[MinCostFlow]:
    supply, cost, lower_bound = map(batch.join_values, zip(*batch.data, strict=True))
    with show_progress("minimum-cost flow") as callback:
        result = solve_min_cost_flow(
            batch.graph, supply, cost, lower_bound=lower_bound, callback=callback, **settings
        )
    if batch.graph.batch is None:
        yield result
        return
    flows, potentials = batch.split_edges(result.flow), batch.split_nodes(result.potential)
    for i, exact in enumerate(result.exact):
        scalars = {name: getattr(result, name)[i] for name in ("value", "bound", "gap")}
        yield replace(result, flow=flows[i], potential=potentials[i], exact=exact, **scalars)
