"""Refinement on an accelerator: annealing by synchronous moves, in a band around the cuts."""

import torch
from torch import Tensor

from torchflow.cuts import move_step
from torchflow.cuts.bisection_problem import BisectionProblem, Cuts
from torchflow.cuts.move_step import NOISE_STRIDE, VIOLATION_PERIOD, MoveState
from torchflow.dispatch import Target
from torchflow.kernels import BoundKernel, chain_kernels

STEPS_PER_ROUND = 2 * VIOLATION_PERIOD  # a round is replayed
MIN_ROUNDS, MAX_ROUNDS, NODES_PER_ROUND = 4, 24, 16  # by the mean size of a graph
# Temperatures are in units of the 2-norm of a node's edge weights.
START_TEMPERATURE, END_TEMPERATURE = 0.35, 0.03
BAND_HOPS = 5
MIN_BAND_NODES = 4096  # per graph; the band of smaller graphs is all of their nodes
MIN_RELATIVE_WEIGHT = 1e-3  # of the mean node weight, as the divisor of a gain


def refine_synchronously(
    problem: BisectionProblem, side: Tensor, generator: torch.Generator
) -> Cuts:
    """Return the cheapest cuts that annealing visits from each column of the (n, k) `side`."""
    mean_size = problem.num_nodes // problem.graphs.size
    num_rounds = min(MAX_ROUNDS, MIN_ROUNDS + mean_size // NODES_PER_ROUND)
    state = create_move_state(problem, side, num_rounds * STEPS_PER_ROUND, generator)
    run_round = _bind_round(problem, state)
    for _ in range(num_rounds):
        run_round()
    return Cuts(side.index_copy(0, state.nodes, state.best_side), state.best_cost)


def create_move_state(
    problem: BisectionProblem, side: Tensor, num_steps: int, generator: torch.Generator
) -> MoveState:
    """Return the state before the first of `num_steps` steps from the (n, k) `side`."""
    matrix, graphs, k = problem.adjacency, problem.graphs, side.shape[1]
    current = side.to(torch.float64, memory_format=torch.contiguous_format)
    outside_weight = current.new_zeros(2, graphs.size, k)
    if problem.num_nodes < MIN_BAND_NODES * graphs.size:
        nodes = torch.arange(problem.num_nodes, device=side.device)
        is_movable = torch.ones_like(nodes, dtype=torch.bool)
    else:
        true_weight = problem.get_side_weight(side)
        nodes, is_movable = _select_band(problem, current, true_weight)
        band_graphs, weight = graphs.select(nodes), problem.node_weight[nodes, None]
        outside_weight[1] = true_weight - band_graphs.sum(weight * side[nodes])
        outside_total = problem.total_weight[:, None] - band_graphs.sum(weight)
        outside_weight[0] = outside_total - outside_weight[1]

    graph, node_weight = graphs.label[nodes], problem.node_weight[nodes]
    padding = MIN_RELATIVE_WEIGHT * problem.total_weight / problem.node_counts + 1e-100
    unit = (problem.total_weight / graphs.sum(problem.degree)).nan_to_num_(1.0, 1.0)
    squares = problem.backend.sum_rows(matrix.with_values(matrix.values.square()))
    shape = 2, len(nodes) + NOISE_STRIDE * num_steps, k
    random = current.new_empty(shape, dtype=torch.float32).uniform_(generator=generator)
    schedule = START_TEMPERATURE, END_TEMPERATURE, num_steps
    return MoveState(
        nodes=nodes,
        graph=graph,
        is_movable=is_movable,
        node_weight=node_weight,
        degree=problem.degree[nodes],
        noise_scale=squares[nodes].sqrt_(),
        gain_scale=unit[graph] / (node_weight + padding[graph]),
        outside_weight=outside_weight,
        temperatures=torch.linspace(*schedule, dtype=torch.float64, device=side.device),
        logistic=random[0].logit_(1e-7),
        uniform=random[1],
        side=current,
        best_side=side[nodes].contiguous(),
        best_cost=current.new_full((graphs.size, k), torch.inf),
    )


def _select_band(
    problem: BisectionProblem, side: Tensor, true_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the nodes within `BAND_HOPS` of any cut, and the mask of those nearer than that.

    Isolated nodes are in the band. So is all of a graph whose boundary is lighter than a deficit.
    """
    graphs, backend = problem.graphs, problem.backend
    is_boundary = (problem.multiply_block(side) > 0).logical_and_(side == 0).any(1)
    deficit = torch.maximum(*problem.get_weight_deficits(true_weight)).amax(1)
    needs_interior = deficit > graphs.sum(problem.node_weight * is_boundary)
    is_seed = is_boundary | (problem.degree == 0) | graphs.broadcast(needs_interior)
    reached, previous, product = is_seed.double()[:, None].repeat(3, 1).chunk(3)
    multiply = backend.bind_spmm(problem.adjacency, reached, product)
    dilate = backend.bind_elementwise(_dilate_mask, [reached, product], [previous, reached])
    chain_kernels([multiply, dilate] * BAND_HOPS)()
    nodes = reached[:, 0].nonzero()[:, 0]
    return nodes, previous[nodes, 0] > 0


def _dilate_mask(mask: Tensor, neighbor_sum: Tensor) -> tuple[Tensor, Tensor]:
    return mask, (mask + neighbor_sum > 0).double()


def _bind_round(problem: BisectionProblem, state: MoveState) -> BoundKernel:
    # The kernels' sums of non-integer weights depend on the order of their atomic additions.
    if problem.target is not Target.TRITON or torch.are_deterministic_algorithms_enabled():
        return chain_kernels([move_step.bind_move_step(problem, state)] * STEPS_PER_ROUND)
    from torchflow.cuts._triton import moves

    run_round = chain_kernels([moves.bind_move_step(problem, state)] * STEPS_PER_ROUND)
    return problem.backend.capture_graph(run_round, state.side.device)
