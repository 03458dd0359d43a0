"""Exact maximum flows on any device, by push-relabel, from zero or from an approximate flow.

The edges at the terminals become each free node's supply and demand. The first phase saturates
them and finds the cut. The second returns the imbalances on each side of it to the terminals.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.flow._numba.mincut import MAX_CIRCULATION_RATIO, TOLERANCE
from torchflow.flow.problem import MaxFlowProblem, create_unbounded_error
from torchflow.flow.quantization import Quantizer, sum_by_problem
from torchflow.flow.residual_network import ResidualNetwork
from torchflow.kernels.incidence import apply_incidence_transpose


class _TerminalEdges(NamedTuple):
    """The edges from the sources to free nodes, and from those to the sinks, sorted by `slot`."""

    edge: Tensor
    sign: Tensor  # 1 if the edge points from the source's side to the sink's, and otherwise -1
    slot: Tensor  # the free node, plus n for an edge to a sink
    capacity: Tensor  # in the direction of `sign`


class PushRelabel:
    """All problems of `problem` as one network, in the layout of `GraphBatch`."""

    def __init__(self, problem: MaxFlowProblem) -> None:
        self._batch = batch = problem.batch
        self._network = ResidualNetwork(batch)
        forward = batch.stack(problem.forward)
        backward = batch.stack(problem.backward) if problem.directed else forward
        self._source = batch.stack(problem.source)
        role = self._source.char() - batch.stack(problem.sink).char()
        tail_role, head_role = role[batch.edges]

        # `drop` is positive from a source or to a sink, and 2 from the one to the other.
        drop = tail_role - head_role
        index = drop.nonzero()[:, 0]
        sign = drop[index].sign().long()
        capacity = torch.where(sign > 0, forward[index], backward[index])
        is_direct = drop[index].abs() == 2
        self._direct_edges = index, sign * capacity.masked_fill(~is_direct, 0)
        tail, head = batch.edges[:, index]
        slot = torch.where(role[tail] == 0, tail, head)
        slot, order = (slot + batch.num_nodes * (role[tail] + role[head] < 0)).sort(stable=True)
        capacity = capacity.masked_fill(is_direct, 0)
        self._terminal = _TerminalEdges(index[order], sign[order], slot, capacity[order])
        self._terminal_problems = batch.edge_problems.select(self._terminal.edge)

        touches_terminal = (tail_role | head_role) != 0
        self._forward = forward.masked_fill(touches_terminal, 0)
        self._backward = (
            backward.masked_fill(touches_terminal, 0) if problem.directed else self._forward
        )
        self._max_capacity = self._forward.maximum(self._backward).double()
        self.is_integral = bool(problem.has_integer_capacities.all())

    def is_shallow(self, max_depth: int) -> bool:
        """Return whether each source that reaches a sink does so within `max_depth` arcs."""
        terminal, network = self._terminal, self._network
        network.residual.copy_(torch.stack((self._forward > 0, self._backward > 0), 1))
        supply, demand = self._sum_by_slot((terminal.capacity > 0).long())
        network.excess.copy_(supply.sign() - demand.sign())
        return network.is_shallow(max_depth)

    def compute_flow(
        self, start: tuple[Tensor, Tensor] | None = None, max_steps: float = math.inf
    ) -> tuple[Tensor, Tensor]:
        """Return the (m, k) int64 or float64 flows, and the (n, k) minimum cuts.

        `start` is a nearly maximum flow, and a nearly minimum cut, in the same shapes. Without it,
        each cut is the one with the smallest source side. After `max_steps`, this raises
        `StepLimitError`.
        """
        self._network.remaining_steps = max_steps
        batch, flow_bound = self._batch, self._bound_flow()
        load = self._sum_by_slot(torch.ones_like(self._terminal.slot)).sum(0).double()
        while True:
            quantizer = Quantizer.from_flow_bound(
                batch, flow_bound, self._max_capacity, load, self.is_integral
            )
            flow, side = self._solve_quantized(quantizer, start)
            cut, loss = self._measure_cut(flow, side)
            is_approximate = quantizer.exponent > 0 if self.is_integral else loss > TOLERANCE * cut
            is_loose = quantizer.limit > MAX_CIRCULATION_RATIO * cut
            if not quantizer.is_improvable(is_approximate | is_loose, cut):
                break
            flow_bound = flow_bound.minimum(cut)
        flow *= batch.edge_problems.broadcast(cut > 0)  # else it is a circulation
        index, direct_flow = self._direct_edges
        if cut.isinf().any() | direct_flow.isinf().any():
            raise create_unbounded_error()
        flow.index_add_(0, index, direct_flow.to(flow.dtype))
        graph, copies = batch.graph, batch.num_copies
        return flow.view(copies, graph.num_edges).T, side.view(copies, graph.num_nodes).T

    def _bound_flow(self) -> Tensor:
        """Return for each problem an upper bound on any finite flow through its free nodes."""
        capacity = self._terminal.capacity.double()
        is_demand = self._terminal.slot >= self._batch.num_nodes
        supply, demand, terminal_total = sum_by_problem(
            self._terminal_problems,
            capacity.masked_fill(is_demand, 0),
            capacity.masked_fill(~is_demand, 0),
            capacity.nan_to_num(posinf=0.0),
        )
        finite = self._forward.nan_to_num(posinf=0.0).maximum(self._backward.nan_to_num(posinf=0.0))
        total = terminal_total + sum_by_problem(self._batch.edge_problems, finite)[0]
        return total.minimum(supply).minimum(demand)

    def _solve_quantized(
        self, quantizer: Quantizer, start: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Return the stacked flow, without that of the source-to-sink edges, and cut."""
        batch, network, terminal = self._batch, self._network, self._terminal
        problems = batch.edge_problems
        forward, backward = quantizer.quantize_edges(self._forward, self._backward, problems)
        terminal_capacity = quantizer.quantize_values(terminal.capacity, self._terminal_problems)
        supply, demand = self._sum_by_slot(terminal_capacity)

        torch.sub(supply, demand, out=network.excess)
        if start is None:
            torch.stack((forward, backward), 1, out=network.residual)
        else:
            flow, side = map(batch.stack, start)
            units = (flow / problems.broadcast(quantizer.unit)).nan_to_num_(0.0, 0.0, 0.0)
            units = units.round_().clamp_(-(2.0**62), 2.0**62).long().clamp_(-backward, forward)
            cut, is_leaving = self._find_cut_edges(side)
            units[cut] = torch.where(is_leaving, forward[cut], -backward[cut])
            torch.stack((forward - units, backward + units), 1, out=network.residual)
            network.excess -= apply_incidence_transpose(batch.edges, units, batch.num_nodes)
        if start is None or not self._balance_sides(side, supply, demand):
            side = network.find_min_cut() | self._source
            self._balance_sides(side, supply, demand)

        # What a node has left is unused supply, and what it lacks is unused demand.
        used = torch.cat(
            (supply - network.excess.clamp(min=0), demand + network.excess.clamp(max=0))
        )
        earlier = terminal_capacity.cumsum(0) - terminal_capacity  # its differences cannot overflow
        earlier = earlier - earlier[torch.searchsorted(terminal.slot, terminal.slot)]
        terminal_flow = (used[terminal.slot] - earlier).clamp_(min=0).minimum(terminal_capacity)
        units = forward - network.residual[:, 0]
        units[terminal.edge] = terminal.sign * terminal_flow
        return quantizer.dequantize_values(units, problems, self._forward.dtype), side

    def _balance_sides(self, side: Tensor, supply: Tensor, demand: Tensor) -> bool:
        """Route every imbalance to the terminals on its side of the saturated cut `side`.

        Returns whether that is possible, which proves the cut minimum.
        """
        network, cut = self._network, self._find_cut_edges(side)[0]
        cut_residual = network.residual[cut]
        network.residual.index_fill_(0, cut, 0)
        max_excess, max_deficit = supply * side, demand * ~side
        network.excess -= max_excess
        is_balanced = network.push_excess()
        network.excess += max_excess + max_deficit
        is_balanced = is_balanced and network.pull_excess()
        network.excess -= max_deficit
        network.residual[cut] = cut_residual
        return is_balanced

    def _find_cut_edges(self, side: Tensor) -> tuple[Tensor, Tensor]:
        """Return the edges of the cut, and whether each leaves `side`."""
        tail_side, head_side = side[self._batch.edges]
        cut = (tail_side != head_side).nonzero()[:, 0]
        return cut, tail_side[cut]

    def _measure_cut(self, flow: Tensor, side: Tensor) -> Tensor:
        """Return the cuts' total and unused capacities, without the source-to-sink edges."""
        terminal, (cut, is_leaving) = self._terminal, self._find_cut_edges(side)
        capacity = torch.where(is_leaving, self._forward[cut], self._backward[cut])
        is_demand = terminal.slot >= len(side)
        is_cut = side[terminal.slot % len(side)] == is_demand
        capacity = torch.cat((capacity, terminal.capacity.masked_fill(~is_cut, 0))).double()
        # An edge at a terminal is listed twice, so its flow counts only with its capacity.
        carried = flow[torch.cat((cut, terminal.edge))].abs()
        problems = self._batch.edge_problems.select(torch.cat((cut, terminal.edge)))
        return sum_by_problem(problems, capacity, (capacity - carried).clamp_(min=0))

    def _sum_by_slot(self, values: Tensor) -> Tensor:
        """Return the (2, n) sums of `values` over each node's source edges, and its sink edges."""
        sums = values.new_zeros(2 * self._batch.num_nodes)
        return sums.index_add_(0, self._terminal.slot, values).view(2, -1)
