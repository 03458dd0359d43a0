"""The flow of least energy that meets a demand."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import (
    LaplacianOperator,
    as_block,
    check_rtol,
    get_column_count,
)
from torchflow.electrical.units import cast_result, normalize_weights
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_data
from torchflow.graph.batch import GraphBatch
from torchflow.graph.tensors import find_first_row
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.refinement import WEIGHT_RATIO_HINT
from torchflow.linalg.scaling import round_to_power_of_two
from torchflow.progress import Callback

MAX_CORRECTIONS = 5


@dataclass(frozen=True, eq=False)
class ElectricalFlow:
    """The result of `electrical_flow`. Each field has a last axis of k if an input has k columns.

    Attributes:
        potential: (n,), with mean zero on each component.
        flow: (m,), each edge's conductance times its potential difference.
        energy: Σ flow² / conductance: a scalar, or one for each graph of a batch.
    """

    potential: Tensor
    flow: Tensor
    energy: Tensor

    def __repr__(self) -> str:
        energy = f"{self.energy.item():.6g}" if self.energy.ndim == 0 else tuple(self.energy.shape)
        return f"ElectricalFlow(energy={energy}, flow={tuple(self.flow.shape)})"


@entry_point
def electrical_flow(
    g: Any, demand: Any, *, weight: Any = None, rtol: float = 1e-8, callback: Callback | None = None
) -> ElectricalFlow:
    """Return the flow of minimum energy that meets `demand`.

    Args:
        g: a `Graph`, or any input that converts to one.
        demand: the current that enters at each node, or leaves if negative: (n,) or (n, k).
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        rtol: the relative tolerance, as in `solve`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        An `ElectricalFlow` with `potential`, `flow` and `energy`.

    Raises:
        InputError: if `demand` does not sum to 0 on each component.

    >>> electrical_flow(Graph.from_edges([0, 0], [1, 1], [1.0, 3.0]), [1, -1]).flow
    tensor([0.2500, 0.7500], dtype=torch.float64)
    """
    graph_input = GraphInput.from_input(g, weight)
    result = compute_currents(graph_input, demand, rtol, callback)
    dtype = graph_input.get_result_dtype(demand)
    flow = graph_input.restore_edge_flows(result.flow)
    return ElectricalFlow(
        cast_result(result.potential, dtype, "the potential"),
        cast_result(flow, dtype, "the flow"),
        cast_result(result.energy, dtype, "the energy"),
    )


def compute_currents(
    graph_input: GraphInput,
    demand: Any,
    rtol: float,
    callback: Callback | None,
    operator: LaplacianOperator | None = None,
) -> ElectricalFlow:
    """Return the float64 flow on the edges of `graph_input.graph`, reusing `operator` if given."""
    graph, checked_demand = graph_input.graph, check_node_data(graph_input, demand, "demand")
    num_columns = get_column_count(weight=graph_input.weight, demand=checked_demand)
    if operator is None:
        graph_input, weight_unit = normalize_weights(graph_input)
        operator = LaplacianOperator(graph, graph_input.weight)
    else:
        weight_unit = operator.weight.new_ones(1)
    b = as_block(checked_demand.double()).expand(-1, 1 if num_columns is None else num_columns)
    # In these units, no potential underflows or overflows while the currents do not.
    unit = _check_demand(graph_input, operator, b.detach(), checked_demand.dtype)
    potential, flow = _solve_currents(graph_input, operator, b / unit, check_rtol(rtol), callback)
    potential, flow = potential * (unit / as_block(weight_unit)), flow * unit[graph.edges[0]]

    batch = GraphBatch(graph)
    energy = batch.unstack_problems(batch.node_problems.sum(b * potential))
    if num_columns is None:
        potential, flow, energy = potential[:, 0], flow[:, 0], energy[..., 0]
    return ElectricalFlow(potential, flow, energy)


def _solve_currents(
    graph_input: GraphInput,
    operator: LaplacianOperator,
    b: Tensor,
    rtol: float,
    callback: Callback | None,
) -> tuple[Tensor, Tensor]:
    """Return the potentials for the (n, k) demand `b`, and currents whose residual meets `rtol`."""
    edges, conductance = graph_input.graph.edges, as_block(graph_input.weight.double())
    solution = operator.solve(b, rtol, callback)
    flow = conductance * apply_incidence(edges, solution.x)
    if (solution.residual <= rtol).all():
        return solution.x, flow
    # Rounded potentials do not resolve the differences across very large weights; corrections do.
    tolerance, rounding = max(rtol, 4 * EPSILON * max(len(b), 25)), 0.0
    for _ in range(MAX_CORRECTIONS):
        routed = apply_incidence_transpose(edges, flow, len(b))
        blocks = operator.to_block(b.detach()), operator.to_block(routed.detach())
        residual = float(operator.compute_relative_residuals(*blocks).max())
        rounding += EPSILON * residual  # wrong currents cancel only to this precision
        if residual + rounding <= tolerance:
            return solution.x, flow
        correction = operator.solve(b - routed, rtol, check_rounding=False).x
        flow = flow + conductance * apply_incidence(edges, correction)
    raise ConvergenceError(
        f"the currents did not reach a relative error of {tolerance:g}. {WEIGHT_RATIO_HINT}",
        solution,
    )


def _check_demand(
    graph_input: GraphInput, operator: LaplacianOperator, demand: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return a power of two near the 1-norm of the (n, k) `demand` on each node's component.

    Raises:
        InputError: if `demand` does not sum to 0 there, within the rounding error of `dtype`.
    """
    rounding = 8 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
    block, components = operator.to_block(demand), operator.system.components
    unit = round_to_power_of_two(components.sum(block.abs()))
    node_unit = components.broadcast(unit)
    block = block / node_unit
    total, norm = components.sum(block), components.sum(block.abs())
    is_unbalanced = total.abs() > max(rounding, 1e-10) * norm
    if is_unbalanced.any():
        row = find_first_row(components.label == find_first_row(is_unbalanced))
        label = graph_input.graph.labels[row % graph_input.graph.num_nodes]
        imbalance = float((total * unit)[is_unbalanced][0])
        raise InputError(
            f"the demand sums to {imbalance:.6g} on the component of node {label!r}; it must sum "
            "to 0 on each component"
        )
    return operator.from_block(node_unit)
