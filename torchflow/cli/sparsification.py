"""The `sparsify` command."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torchflow
from torchflow.cli.inputs import load_file
from torchflow.cli.options import Options
from torchflow.cli.report import Report, create_pair_table
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.errors import InputError
from torchflow.graph import Graph


def create_request(options: Options, settings: dict[str, Any]) -> Request:
    if (settings["eps"] is None) == (settings["num_edges"] is None):
        raise InputError("choose one of --eps and --edges")
    file = load_file(options)
    g = file.graph
    if options.out and file.shift is not None and file.shift.any():
        raise InputError("this matrix has row sums, which the graph in --out would not store")

    def create_report(result: tuple[Graph, dict[str, Any]]) -> Report:
        sampled, summary = result
        sparse = replace(g, edges=sampled.edges).with_weight(sampled.weight)
        input_edge_count = int((g.edges[0] != g.edges[1]).sum())
        return Report(
            summary | {"edges": sparse.num_edges, "input_edges": input_edge_count},
            create_pair_table(g, sparse.edges, weight=sparse.weight),
            files={"out": partial(torchflow.write, sparse)},
        )

    return Request(g, None, _execute_batch, settings, create_report, supports_columns=False)


def _execute_batch(batch: RequestBatch, **settings: Any) -> Iterable[Any]:
    with show_progress("sparsify") as callback:
        result = torchflow.sparsify(batch.graph, callback=callback, **settings)
    return zip(result.graph.to_graphs(), batch.split_scalars(result, "eps"), strict=True)
