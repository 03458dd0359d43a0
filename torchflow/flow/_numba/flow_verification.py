"""The measurements that certify a flow and a cut, and the CPU loop that takes them."""

from typing import Any, NamedTuple

from torchflow.flow._numba.mincut import FREE, SINK, SOURCE, FlowArrays
from torchflow.flow._numba.pseudoflow import Array

CONSERVATION_TOLERANCE = 1e-9  # the sum of |excess| over the nodes, relative to the value


class FlowCheckResult(NamedTuple):
    """The measurements of one problem's flow and cut."""

    bound: float  # the capacity of the cut
    outflow: float  # the net flow out of the sources
    total_excess: float  # the sum of |excess| over the non-terminal nodes
    max_excess: float  # its largest term
    is_valid: float  # whether the capacities hold and the cut separates the terminals
    is_integral: float  # whether the column's capacities are integers

    @property
    def value(self) -> float:
        return min(max(0.0, self.outflow), self.bound)

    @property
    def gap(self) -> float:
        return 0.0 if self.value == self.bound else 1 - self.value / self.bound

    def is_feasible(self, is_rounded: bool) -> bool:
        """Check capacities and conservation.

        If the flow `is_rounded` from an exactly conserved one, its imbalances are those of float64,
        whose sum no method can bound on a large graph. Then each is checked separately.
        """
        imbalance = self.max_excess if is_rounded else self.total_excess
        return bool(self.is_valid) and imbalance <= CONSERVATION_TOLERANCE * self.value

    @property
    def exact(self) -> int | None:
        """The optimum, if it is an integer and no other integer lies between the bounds."""
        is_tight = self.value - self.total_excess > self.bound * (1 + 1e-15) - 1
        return int(self.bound) if self.is_integral and is_tight and self.bound < 2**53 else None


BOUND, OUTFLOW, TOTAL_EXCESS, MAX_EXCESS, IS_VALID, IS_INTEGRAL = map(
    FlowCheckResult._fields.index,
    ("bound", "outflow", "total_excess", "max_excess", "is_valid", "is_integral"),
)


def verify_flow(
    arrays: FlowArrays, graph_index: Array, out: Array, outflow: Array, start: int, stop: int
) -> None:
    """Fill the zeros `out[graph, column, field]`. `graph_index` is empty if there is one graph."""
    u, v, n, m = arrays.u, arrays.v, len(outflow), len(arrays.u)
    is_float = len(arrays.forward) > 0 and isinstance(arrays.forward[0], float)

    def get_column(values: Array, size: int, column: int) -> Array:
        return values[column * size : (column + 1) * size] if len(values) > size else values

    for column in range(start, stop):
        forward = get_column(arrays.forward, m, column)
        backward = get_column(arrays.backward, m, column)
        role, side = get_column(arrays.role, n, column), get_column(arrays.side, n, column)
        flow, is_feasible, is_integral = get_column(arrays.flow, m, column), True, True
        for node in range(n):
            outflow[node] = 0
        for edge in range(m):
            i, j, forward_cap, reverse_cap = u[edge], v[edge], forward[edge], backward[edge]
            amount = flow[edge]
            outflow[i] += amount
            outflow[j] -= amount
            is_feasible &= -reverse_cap <= amount <= forward_cap
            if is_integral and is_float:
                is_integral = is_integer(forward_cap) and is_integer(reverse_cap)
            if side[i] != side[j]:
                out[graph_index[i] if len(graph_index) else 0, column, BOUND] += (
                    forward_cap if side[i] else reverse_cap
                )
        for node in range(n):
            if role[node] == FREE and outflow[node] == 0:
                continue
            graph, excess = graph_index[node] if len(graph_index) else 0, abs(outflow[node])
            is_feasible &= role[node] != (SINK if side[node] else SOURCE)
            if role[node] == SOURCE:
                out[graph, column, OUTFLOW] += outflow[node]
            elif role[node] == FREE:
                out[graph, column, TOTAL_EXCESS] += excess
                out[graph, column, MAX_EXCESS] = max(out[graph, column, MAX_EXCESS], excess)
        for graph in range(out.shape[0]):
            out[graph, column, IS_VALID], out[graph, column, IS_INTEGRAL] = is_feasible, is_integral


def is_integer(capacity: Any) -> bool:
    return capacity >= 2.0**53 or capacity == int(capacity)
