"""The `resistance` and `solve` commands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchflow import plot
from torchflow.cli.inputs import NodeIds, get_terminals, load_file, read_values
from torchflow.cli.options import Options
from torchflow.cli.report import Report, create_node_table, create_pair_table
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.electrical import LaplacianSolver, Solution, effective_resistance, electrical_flow
from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io import GraphFile
from torchflow.io.label_index import LabelIndex
from torchflow.kernels.segments import Segments
from torchflow.validation import check_real

BALANCE_TOLERANCE = 1e-6  # relative to a component's absolute current; allows for rounded input


def create_resistance_request(
    options: Options,
    source: NodeIds,
    sink: NodeIds,
    pairs: Path | None,
    nodes: Path | None,
    edges: bool,
) -> Request:
    if bool(source or sink) + bool(pairs) + bool(nodes) + edges > 1:
        raise InputError("choose one of --source with --sink, --pairs, --nodes and --edges")
    file = load_file(options)
    g = file.graph
    if pairs:
        endpoints = torch.as_tensor(LabelIndex.from_graph(g).read_nodes(pairs, 2), device=g.device)
    elif nodes:
        unique_nodes = dict.fromkeys(LabelIndex.from_graph(g).read_nodes(nodes, 1)[0].tolist())
        endpoints = torch.combinations(g.edges.new_tensor(list(unique_nodes)).long()).T
    elif edges:
        endpoints = g.edges
    else:
        sources, sinks = get_terminals(file, source, sink, ", or --pairs, --nodes or --edges")
        g = _contract_nodes(g, sources, sinks)[0]
        endpoints = torch.tensor([[min(sources)], [min(sinks)]], device=g.device)
    prints_rows = bool(pairs or nodes or edges)

    def create_report(values: Tensor) -> Report:
        summary = {"pairs": len(values)} if prints_rows else {"resistance": values.item()}
        rows = create_pair_table(g, endpoints, resistance=values)
        return Report(summary, rows, prints_rows, draw=None if prints_rows else plot_currents)

    def plot_currents() -> Any:
        demand = torch.zeros(g.num_nodes, dtype=torch.float64, device=g.device)
        demand[endpoints[0]], demand[endpoints[1]] = 1, -1
        return plot.currents(file.graph, electrical_flow(g, demand).flow)

    return Request(g, endpoints, _compute_resistances, {"is_per_edge": edges}, create_report)


def _compute_resistances(batch: RequestBatch, is_per_edge: bool) -> Sequence[Tensor]:
    g = batch.graph
    uses_all_edges = is_per_edge and (not batch.shares_graph or len(batch.requests) == 1)
    pairs = None if uses_all_edges else batch.join_indices(batch.data)
    with show_progress("resistance") as callback:
        values = effective_resistance(g, pairs, weight=g.weight.double(), callback=callback)
    return values.split([endpoints.shape[1] for endpoints in batch.data])


def create_solve_request(
    options: Options,
    source: NodeIds,
    sink: NodeIds,
    rhs: Path | None,
    grounds: Path | None,
    extra_shift: float,
    rtol: float,
    project: bool,
) -> Request:
    if rhs and (source or sink):
        raise InputError("give the currents by --rhs, or by --source and --sink, not both")
    file = load_file(options)
    g, shift = file.graph, _compute_shift(file, grounds, extra_shift)
    current, representative = torch.zeros_like(shift), torch.arange(g.num_nodes, device=g.device)
    if rhs:
        current.index_add_(0, *read_values(g, rhs))
        if not current.isfinite().all():
            raise InputError(f"{rhs}: a current is infinite; they must be finite")
    else:
        sources, sinks = get_terminals(file, source, sink, ", or --rhs")
        g, representative = _contract_nodes(g, sources, sinks)
        current[min(sources)], current[min(sinks)] = 1, -1
        shift = Segments(representative, g.num_nodes).sum(shift)
    current[shift.isinf()] = 0
    g, shift = _eliminate_grounded_nodes(g, shift)
    if not project:
        _check_balance(g, shift, current)

    def create_report(solution: Solution) -> Report:
        summary = {"residual": float(solution.residual), "iterations": int(solution.iterations)}
        rows = create_node_table(file.graph, potential=solution.x[representative])
        return Report(summary, rows, prints_rows=True)

    settings = {"rtol": rtol, "shift_key": (grounds, extra_shift)}  # a batch has one shift
    return Request(g, (current, shift), _compute_solutions, settings, create_report)


def _compute_solutions(batch: RequestBatch, rtol: float, shift_key: object) -> Iterator[Solution]:
    """Yield each request's solution. Different graphs all report their maximum residual."""
    currents, shifts = zip(*batch.data, strict=True)
    shift = batch.join_common(shifts)
    with show_progress("solve") as callback:
        solver = LaplacianSolver(batch.graph, shift=shift if shift.any() else None)
        solution = solver.solve(batch.join_values(currents), rtol=rtol, callback=callback)
    residuals = solution.residual.expand(len(currents))
    for x, residual in zip(batch.split_nodes(solution.x), residuals, strict=True):
        yield Solution(x, residual, solution.iterations)


def _compute_shift(file: GraphFile, grounds: Path | None, extra_shift: float) -> Tensor:
    """Return each node's conductance to the ground."""
    g = file.graph
    extra_shift = check_real(extra_shift, "--shift", 0)
    shift = torch.full((g.num_nodes,), extra_shift, dtype=torch.float64, device=g.device)
    if file.shift is not None:
        shift += file.shift
    if grounds:
        nodes, resistance = read_values(g, grounds)
        if (resistance < 0).any():
            raise InputError(f"{grounds}: a resistance is negative; they must be >= 0")
        shift.index_add_(0, nodes, 1 / resistance.abs())
    if (shift < 0).any():
        raise InputError(
            f"the matrix is not diagonally dominant: {int((shift < 0).sum())} row sums are "
            f"negative, down to {float(shift.min()):g} at node {g.labels[int(shift.argmin())]!r}; "
            "--shift adds to its diagonal"
        )
    return shift


def _contract_nodes(g: Graph, *node_sets: set[int]) -> tuple[Graph, Tensor]:
    """Contract each set into its lowest node. Also return each node's representative."""
    representative = torch.arange(g.num_nodes, device=g.device)
    if all(len(nodes) == 1 for nodes in node_sets):
        return g, representative
    for nodes in node_sets:
        representative[sorted(nodes)] = min(nodes)
    return replace(g, edges=representative[g.edges]), representative


def _eliminate_grounded_nodes(g: Graph, shift: Tensor) -> tuple[Graph, Tensor]:
    """Fix the nodes of infinite `shift` at 0, and add their edges to their neighbours' shift."""
    is_grounded = shift.isinf()
    if not is_grounded.any():
        return g, shift
    is_incident = is_grounded[g.edges].any(0)
    weight = g.weight.double()
    if (weight[is_incident] < 0).any():
        raise InputError("an edge at a grounded node is negative; weights must be >= 0")
    shift = shift.index_add(0, g.edges[:, is_incident].flatten(), weight[is_incident].repeat(2))
    return g.with_weight(weight.masked_fill(is_incident, 0)), shift.masked_fill(is_grounded, 1)


def _check_balance(g: Graph, shift: Tensor, current: Tensor) -> None:
    """Raise unless `current` sums to 0 on each component whose `shift` is 0."""
    components = Segments(g.components(), g.num_nodes)
    columns = torch.stack([current, current.abs(), shift], 1)
    total, magnitude, total_shift = components.broadcast(components.sum(columns)).T
    is_unbalanced = (
        (total_shift == 0) & (total.abs() > BALANCE_TOLERANCE * magnitude) & (current != 0)
    )
    if is_unbalanced.any():
        node = int(is_unbalanced.nonzero()[0])
        raise InputError(
            f"the currents sum to {float(total[node]):g}, not 0, on the component of node "
            f"{g.labels[node]!r}; balance them, add --grounds, or pass --project"
        )
