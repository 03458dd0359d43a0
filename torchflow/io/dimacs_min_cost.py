"""The lines of DIMACS minimum-cost flow files (`p min`) and assignment files (`p asn`)."""

from typing import IO

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.graph.tensors import CPU
from torchflow.io.lines import Column, Lines
from torchflow.io.parsed_graph import ParsedGraph, create_edge_list
from torchflow.io.size_header import check_isolated_nodes
from torchflow.io.table import write_rows

INFINITE_CAPACITY = -1  # as LEMON reads it, if it is below the lower bound


def parse_problem(
    rows: Lines, node_lines: Lines, num_nodes: int, *, is_assignment: bool
) -> ParsedGraph:
    """Parse `a tail head lower upper cost` and `n node supply` lines.

    An assignment has `a tail head cost` lines, and an `n node` line for each node that supplies 1.
    """
    _, tail, head, *bounds, cost_column = rows.split_columns(" ", 4 if is_assignment else 6)
    _, ids, *amounts = node_lines.split_columns(" ", 2 if is_assignment else 3)
    nodes = ids.parse_nodes(num_nodes)
    is_repeated = np.ones(len(nodes), bool)
    is_repeated[np.unique(nodes, return_index=True)[1]] = False
    ids.raise_if_any(is_repeated, "the node {} already has an 'n' line")
    if is_assignment:
        lower_bound, capacity = np.zeros(len(rows), np.int64), np.ones(len(rows), np.int64)
        supply = np.full(num_nodes, -1)
        supply[nodes] = 1
    else:
        lower_bound, capacity = _parse_bounds(*bounds)
        amount = _parse_finite(amounts[0], "supply")
        supply = np.zeros(num_nodes, amount.dtype)
        supply[nodes] = amount
    cost = _parse_finite(cost_column, "cost")
    endpoints = [tail.parse_nodes(num_nodes), head.parse_nodes(num_nodes)]
    arcs = create_edge_list(endpoints, capacity, range(1, num_nodes + 1))
    data = (torch.tensor(each, device=CPU) for each in (supply, cost, lower_bound))
    return ParsedGraph(
        arcs,
        rows.line_numbers,
        "edges",
        reverse=torch.zeros_like(arcs.weight),
        min_cost_problem=MinCostProblem(Graph.from_edge_list(arcs), *data),
    )


def _parse_bounds(lower: Column, upper: Column) -> tuple[np.ndarray, np.ndarray]:
    lower_bound, capacity = lower.parse_numbers("lower bound"), upper.parse_numbers("capacity")
    is_infinite = (capacity == INFINITE_CAPACITY) & (capacity < lower_bound)
    if is_infinite.any():
        capacity = np.where(is_infinite, np.inf, capacity)
    upper.raise_if_any(capacity < lower_bound, "the capacity {} is below the arc's lower bound")
    return lower_bound, capacity


def _parse_finite(column: Column, name: str) -> np.ndarray:
    values = column.parse_numbers(name)
    column.raise_if_any(np.isinf(values), f"the {name} {{}} is not finite")
    return values


def write_problem(problem: MinCostProblem, stream: IO[bytes]) -> None:
    g = problem.graph
    check_isolated_nodes(g, g.num_edges)
    lower_bound = (
        torch.zeros_like(g.edges[0]) if problem.lower_bound is None else problem.lower_bound
    )
    capacity = g.weight if g.weighted else torch.full_like(g.weight, torch.inf)
    supply = _to_array(problem.supply, "supply", g.num_nodes)
    named = {"lower_bound": lower_bound, "capacity": capacity, "cost": problem.cost}
    columns = [_to_array(values, name, g.num_edges) for name, values in named.items()]
    stream.write(f"p min {g.num_nodes} {g.num_edges}\n".encode())
    nodes = supply.nonzero()[0]
    write_rows(stream, [pa.repeat("n", len(nodes)), nodes + 1, supply[nodes]], quote=False)
    endpoints = g.edges.numpy(force=True) + 1
    write_rows(stream, [pa.repeat("a", g.num_edges), *endpoints, *columns], quote=False)


def _to_array(values: Tensor, name: str, row_count: int) -> np.ndarray:
    if not isinstance(values, Tensor) or values.shape != (row_count,):
        raise InputError(f"a file stores one problem, so {name} must be a ({row_count},) tensor")
    return (values.double() if values.is_floating_point() else values.long()).numpy(force=True)
