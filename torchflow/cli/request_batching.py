"""Execution of several requests in one library call."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchflow.cli.report import Report
from torchflow.graph import Graph


@dataclass(frozen=True, eq=False)
class Request:
    """A command with its validated input, ready for execution.

    Attributes:
        data: the input of `execute` besides the graph.
        execute: `execute(batch, **settings)` returns one result for each request of `batch`.
        create_report: converts this request's result to a `Report`.
        supports_columns: whether `execute` accepts requests on one graph as columns of node data.
    """

    graph: Graph
    data: Any
    execute: Callable[..., Iterable[Any]]
    settings: dict[str, Any]
    create_report: Callable[[Any], Report]
    supports_columns: bool = True

    @property
    def batch_key(self) -> Hashable:
        """Requests with equal keys can be in one `RequestBatch`."""
        return self.execute, *self.settings.items(), self.graph.weight.dtype


@dataclass(frozen=True, eq=False)
class RequestBatch:
    """Requests with one `batch_key`: columns on their common graph, or else a batch of graphs."""

    requests: Sequence[Request]

    def compute_reports(self) -> list[Report]:
        first = self.requests[0]
        results, reports = first.execute(self, **first.settings), []
        for request, result in zip(self.requests, results, strict=True):
            report, g = request.create_report(result), request.graph
            report.summary.update(nodes=g.num_nodes, device=str(g.device))
            reports.append(report)
        return reports

    @cached_property
    def shares_graph(self) -> bool:
        first = self.requests[0]
        return first.supports_columns and all(each.graph is first.graph for each in self.requests)

    @cached_property
    def graph(self) -> Graph:
        graphs = [request.graph for request in self.requests]
        if len(graphs) > 1 and not self.shares_graph:
            return Graph.from_graphs(graphs)
        g = graphs[0]  # a file is one problem, even if it contains a batch of graphs
        return g if g.batch is None else replace(g, batch=None, num_graphs=1)

    @property
    def data(self) -> list[Any]:
        return [request.data for request in self.requests]

    def join_values(self, values: Sequence[Tensor]) -> Tensor:
        """Combine each request's node data or edge data into that of `graph`."""
        return torch.stack(list(values), 1) if self.shares_graph else torch.cat(list(values))

    def join_common(self, values: Sequence[Tensor]) -> Tensor:
        """Like `join`, for data that needs no columns because it is constant on one graph."""
        return values[0] if self.shares_graph else torch.cat(list(values))

    def join_indices(self, indices: Sequence[Tensor]) -> Tensor:
        """Convert each request's node indices to those of `graph`, and concatenate them."""
        shifted, offset = [], 0
        for request, nodes in zip(self.requests, indices, strict=True):
            shifted.append(nodes + offset)
            offset += 0 if self.shares_graph else request.graph.num_nodes
        return torch.cat(shifted, -1)

    def split_scalars(self, result: Any, *names: str) -> list[dict[str, Any]]:
        """Return each request's entries in the attributes `names` of `result`."""
        rows = zip(*(getattr(result, name).reshape(-1).tolist() for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def split_nodes(self, values: Tensor) -> Sequence[Tensor]:
        return self._split_values(values, [request.graph.num_nodes for request in self.requests])

    def split_edges(self, values: Tensor) -> Sequence[Tensor]:
        return self._split_values(values, [request.graph.num_edges for request in self.requests])

    def _split_values(self, values: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return values.unbind(1) if self.shares_graph else values.split(sizes)


def execute_request(outcome: Request | Report) -> Report:
    """Return the report of a single command."""
    return RequestBatch([outcome]).compute_reports()[0] if isinstance(outcome, Request) else outcome
