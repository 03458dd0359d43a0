"""Approximate electrical potentials in a network whose conductances change in every round."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.flow.segment_binder import SegmentBinder
from torchflow.kernels import Backend, Laplacian, Segments
from torchflow.linalg.elimination import EliminationBuffers, eliminate_low_degree_nodes
from torchflow.linalg.reweighted_cg import ReweightedCG

DRIFT_SAMPLE_SIZE = 20_000
MIN_FLOAT32_EDGES = 500_000  # a smaller system stays in the cache, and would gain little
MIN_FLOAT32_CONDUCTANCE = 1e-15  # so that no current underflows
REUSE_ITERATION_FACTOR = 3  # on a solve's limit, so that old aggregates cost time and not accuracy


class ReuseLimits(NamedTuple):
    """Beyond either limit, new aggregates cost less than the iterations that they save."""

    log_drift: float  # the standard deviation of log(new / aggregated conductance)
    extra_iterations: int  # over those of the first solve on the aggregates


CPU_REUSE_LIMITS = ReuseLimits(0.3, 3)
GPU_REUSE_LIMITS = ReuseLimits(2.0, 12)  # iterations are replayed, and a setup is not


class ReweightedSolver:
    """Solves (Bᵀ diag(conductance) B + diag(shift)) x = rhs, for the nodes of `node_problems`.

    Fill `conductance` and `shift` and call `update_matrix`. Then fill `rhs`, call `solve_system`
    and read `x`, any number of times. An endpoint of `edges` beyond the last node is the ground, at
    the potential 0. Every component needs an edge to the ground or a positive shift.
    """

    def __init__(self, edges: Tensor, node_problems: Segments, backend: Backend) -> None:
        self._backend, self._problems, size = backend, node_problems, len(node_problems.label)
        self.conductance = backend.allocate_buffer(edges.shape[1:], torch.float64, edges.device)
        nodes = SegmentBinder(node_problems, backend)
        self.shift, self.rhs, self.x = (
            nodes.allocate_vector().zero_(),
            nodes.allocate_vector(),
            nodes.allocate_vector(),
        )
        is_grounded = (edges[0] >= size) | (edges[1] >= size)
        self.grounded_edges = is_grounded.nonzero()[:, 0]
        self._grounded_nodes = edges[:, self.grounded_edges].amin(0).clamp_(max=size)
        self._pattern = backend.build_pattern(edges.masked_fill(is_grounded, 0), size)
        self._multigrid: ReweightedCG | None = None
        self._elimination: EliminationBuffers | None = None
        self._core_problems, self._can_eliminate = node_problems, True
        self._aggregated_sample = self.conductance[:0]  # empty if new aggregates are due
        self._first_iterations = 0  # of the first solve on the aggregates
        self._iteration_factor = 1
        self._limits = CPU_REUSE_LIMITS if backend.target.is_cpu else GPU_REUSE_LIMITS

    def discard_aggregates(self) -> None:
        """Make the next `update_matrix` compute new aggregates."""
        self._aggregated_sample = self.conductance[:0]

    def update_matrix(self, rounding_tolerance: Tensor | None = None) -> None:
        """Load `conductance` and `shift`, on the last aggregates unless they are out of date.

        The CPU solves a large system in float32, if rounding potentials of 1 to it changes the
        currents by a total of at most each problem's `rounding_tolerance`.
        """
        if not len(self.x):
            return
        backend, pattern = self._backend, self._pattern
        shift = backend.allocate_buffer((len(self.x) + 1,), torch.float64, self.x.device)
        shift[:-1] = self.shift
        shift.index_add_(0, self._grounded_nodes, self.conductance[self.grounded_edges])
        adjacency = pattern.with_values(backend.gather_values(self.conductance, pattern.edge))
        matrix = self._eliminate_nodes(Laplacian(adjacency, shift[:-1]))
        if rounding_tolerance is not None and self._allows_float32(rounding_tolerance):
            values = matrix.adjacency.values
            values = backend.allocate_buffer(values.shape, torch.float32, values.device).copy_(
                values
            )
            matrix = Laplacian(matrix.adjacency.with_values(values), matrix.shift.float())

        sample = self.conductance[:: 1 + len(self.conductance) // DRIFT_SAMPLE_SIZE].log()
        if (
            self._multigrid
            and self._multigrid.cg.x.dtype == matrix.shift.dtype
            and len(self._aggregated_sample) > 1
            and float((sample - self._aggregated_sample).std()) <= self._limits.log_drift
        ):
            self._multigrid.update_matrix(matrix)
            self._iteration_factor = REUSE_ITERATION_FACTOR
        else:
            self._multigrid = None  # release the memory first
            self._multigrid, self._aggregated_sample = ReweightedCG(matrix, 1, backend), sample
            self._first_iterations, self._iteration_factor = 0, 1
            if backend.target is Target.TRITON:  # a later switch would need a second capture
                self._multigrid.cg.bind_iteration(is_reduced=False)

    def solve_system(self, tolerance: Tensor, max_iterations: int) -> tuple[int, bool]:
        """Iterate until each problem's residual has a 1-norm within its `tolerance`.

        Returns the number of iterations, and whether they sufficed. The limit is `max_iterations`
        on new aggregates, and a multiple of it on reused ones.
        """
        if self._multigrid is None:
            return 0, True
        cg, elimination = self._multigrid.cg, self._elimination
        if elimination:
            elimination.b[:, 0] = self.rhs
            elimination.substitute_forward()
        cg.rhs.copy_(elimination.core_b if elimination else self.rhs[:, None])
        tolerance = tolerance.clamp(min=1e-300)
        magnitude = self.x.view(cg.rhs.dtype)[: len(cg.rhs)]  # free until the solve ends

        def measure_goal_ratio() -> float:
            norms = self._core_problems.sum(torch.abs(cg.rhs[:, 0], out=magnitude))
            return float((norms / tolerance).amax())

        cg.start()
        max_iterations *= self._iteration_factor
        iterations, has_converged = cg.run_iterations(
            max_iterations, 1, measure_goal_ratio=measure_goal_ratio
        )
        self._first_iterations = self._first_iterations or iterations
        if not has_converged or iterations > self._first_iterations + self._limits.extra_iterations:
            self.discard_aggregates()
        if elimination:
            elimination.core_x.copy_(cg.x)
            elimination.substitute_backward()
        self.x.copy_((elimination or cg).x[:, 0])
        return iterations, has_converged

    def _allows_float32(self, rounding_tolerance: Tensor) -> bool:
        conductance = self.conductance
        if self._backend.target is not Target.CPU_COMPILED or len(conductance) < MIN_FLOAT32_EDGES:
            return False
        rounding_error = torch.finfo(torch.float32).eps / 2 * conductance.sum()
        is_accurate = rounding_error <= rounding_tolerance.min()
        return bool(is_accurate and conductance.min() >= MIN_FLOAT32_CONDUCTANCE)

    def _eliminate_nodes(self, matrix: Laplacian) -> Laplacian:
        """Return the core of `matrix`. Which nodes it keeps depends on the pattern alone."""
        if not self._can_eliminate:
            return matrix
        elimination = eliminate_low_degree_nodes(matrix, self._backend)
        self._can_eliminate = elimination.kept is not None
        if elimination.kept is not None:
            self._elimination = elimination.bind_buffers(1, self._backend)
            self._core_problems = self._problems.select(elimination.kept)
        return elimination.core
