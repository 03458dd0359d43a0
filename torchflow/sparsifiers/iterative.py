"""Large components, measured by the Lanczos process through the Laplacian solver."""

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import sample_signed_currents
from torchflow.errors import ConvergenceError
from torchflow.kernels import BoundKernel, Laplacian, chain_kernels
from torchflow.kernels.incidence import multiply_differences
from torchflow.kernels.matrix_polynomial import apply_laplacian
from torchflow.linalg.pencil_lanczos import PencilLanczos
from torchflow.linalg.single_pass_solver import SinglePassSolver
from torchflow.sparsifiers.forest import count_components, find_bottleneck, select_edges
from torchflow.sparsifiers.pencil import NUM_PROBES, Pencil, ProbeSolver, create_laplacian

FAILURE_PROBABILITY = 4e-8  # that one run of Lanczos gives a wrong bound
NUM_STARTS = 4  # all of them would have to miss an eigenvalue, which halves the steps
LARGE_EDGE_COUNT = 1_000_000  # from which the bounds are looser and faster
# Margins, as fractions of half the spectrum's width. The steps grow as their inverse root.
FINE_MARGIN, COARSE_MARGIN, INVERSE_MARGIN = 0.015, 0.07, 0.2
SOLVE_MARGIN = 3e-3  # for inexact solves, relative to the largest eigenvalue
MAX_STEPS = 200
EXPECTED_SOLVES = 20  # of a solver; with the width, it decides whether to factorize
FIRST_TEST_STEP = 12
GROWTH_FACTOR = 1.5  # a test is due when this times the usual growth would reach the threshold
NUM_SKETCH_BLOCKS = 4  # of projections, for the leverage
MAX_RTOL, MIN_RTOL = 1e-2, 1e-8  # for a bottleneck weight of 1
MAX_MISSED_ENERGY = 0.03  # in all the solver's errors together; one direction has 1
RTOL_SAFETY_FACTOR = 20  # for a start vector that is nearly orthogonal to a critical direction
MIN_WEIGHT_RATIO = 1e-14  # of the bottleneck to the heaviest edge, for the solver to be accurate
MIN_EDGE_RATIO = 3  # if L has this many times the edges of L', the solves are in L',
MAX_CONDITION = 12  # unless the inverses of its smallest eigenvalues dominate the rest
SMALL_EIGENVALUE = 0.1  # the margin would exceed an eigenvalue below this, so L'⁺ L bounds it


class IterativePencil(Pencil):
    """A pencil whose memory is linear in the number of edges."""

    def bound_spectrum(self, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        graph = self.graph
        margin = FINE_MARGIN if graph.num_edges < LARGE_EDGE_COUNT else COARSE_MARGIN
        min_edges = max(LARGE_EDGE_COUNT, MIN_EDGE_RATIO * int(weight.count_nonzero()))
        other = self._create_reversed(weight) if graph.num_edges >= min_edges else None
        if other and (
            bounds := other._run_lanczos(self._subtract_laplacian(weight), margin, generator, True)
        ):
            return bounds
        change = create_laplacian(graph, weight - graph.weight)
        bounds = self._run_lanczos(change, margin, generator)
        if not bounds:
            raise ConvergenceError(
                f"the eigenvalue bounds did not converge in {MAX_STEPS} steps; the range of the "
                "weights may be too large for float64"
            )
        low, high = bounds
        if low.min() < SMALL_EIGENVALUE - 1 and (other := self._create_reversed(weight)):
            bounds = other._run_lanczos(self._subtract_laplacian(weight), INVERSE_MARGIN, generator)
            low = low.maximum(1 / (1 + bounds[1]) - 1) if bounds else low
        return low, high

    def compute_leverage(self) -> Tensor:
        """Estimate it from L⁺ = 2S - SLS + (I - SL) L⁺ (I - LS), for S the inverse of the degrees.

        The first two terms are local and exact, and they dominate on a dense graph. So a few random
        projections suffice for the last.
        """
        edges, weight, inverse = self.graph.edges, self.graph.weight, 1 / self.degree
        first, second = (inverse.index_select(0, endpoint).mul_(weight) for endpoint in edges)
        leverage = first.addcmul_(first, second, value=-2).add_(second)
        num_blocks = NUM_SKETCH_BLOCKS if len(weight) < LARGE_EDGE_COUNT else 1
        for block in range(num_blocks):
            z = (
                self._probe_solver.solve_block(self._sample_block(block))
                if block
                else self._reference
            )
            z = torch.addcmul(z, inverse[:, None], self._apply_laplacian(z), value=-1)
            squares = multiply_differences(edges, z, z)
            leverage.addcmul_(squares, weight, value=1 / num_blocks / NUM_PROBES)
        return leverage

    def get_probe_solver(self) -> ProbeSolver:
        return self._probe_solver

    @cached_property
    def _probe_solver(self) -> SinglePassSolver:
        return self._create_solver(NUM_PROBES, self._rtol)

    @cached_property
    def _lanczos_solver(self) -> SinglePassSolver:
        return self._create_solver(NUM_STARTS, self._rtol / RTOL_SAFETY_FACTOR)

    def _create_solver(self, width: int, rtol: float) -> SinglePassSolver:
        system = self._operator.system
        system.record_solves(EXPECTED_SOLVES * width, rtol)
        return SinglePassSolver(system, width, rtol, self.select_backend(width))

    @cached_property
    def _operator(self) -> LaplacianOperator:
        return LaplacianOperator(self.graph, self.graph.weight)

    @cached_property
    def _bottleneck(self) -> float:
        return min(1.0, find_bottleneck(self.graph, self.nodes.size))

    @cached_property
    def _reference(self) -> Tensor:
        """The first block of projections, at full accuracy."""
        return self._solve_first_block(MIN_RTOL * math.sqrt(self._bottleneck))

    @cached_property
    def _rtol(self) -> float:
        """A tolerance at which the solver misses no direction.

        A small residual can omit a whole one, such as the potential difference across the bridge of
        a large barbell. Every direction has an energy of 1 in a projection. So the products of
        different columns' errors have a mean square of about 1 for each direction that is missed.
        """
        rtol = MAX_RTOL * min(1, 10 * math.sqrt(self._bottleneck))
        while rtol > MIN_RTOL * math.sqrt(self._bottleneck):
            error = self._solve_first_block(rtol) - self._reference
            products = (error.T @ self._apply_laplacian(error)).fill_diagonal_(0)
            if products.square().mean() < MAX_MISSED_ENERGY:
                break
            rtol /= 5
        return rtol

    def _apply_laplacian(self, x: Tensor) -> Tensor:
        return apply_laplacian(self._operator.matrix, x)

    def _solve_first_block(self, rtol: float) -> Tensor:
        return self._operator.solve_block(self._first_block, rtol).x

    @cached_property
    def _first_block(self) -> Tensor:
        return self._sample_block(0)

    def _sample_block(self, block: int) -> Tensor:
        """Return the currents of a block of projections."""
        columns, edges = range(block * NUM_PROBES, (block + 1) * NUM_PROBES), self.graph.edges
        return sample_signed_currents(edges, self.root_weight, self.graph.num_nodes, columns, 0)

    def _create_reversed(self, weight: Tensor) -> "IterativePencil | None":
        """Return the pencil of L(weight), if it has the same components and can be solved."""
        sparse = select_edges(self.graph, weight.nonzero()[:, 0], weight)
        if count_components(sparse) > self.nodes.size:
            return None
        other = IterativePencil(sparse, self.nodes.label, self.rank)
        return other if other._bottleneck >= MIN_WEIGHT_RATIO * float(sparse.weight.max()) else None

    def _subtract_laplacian(self, weight: Tensor) -> Laplacian:
        """Return L - L(weight)."""
        return create_laplacian(self.graph, self.graph.weight - weight)

    def _run_lanczos(
        self, change: Laplacian, margin: float, generator: torch.Generator, invert: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """Bound the eigenvalues t of A = L⁺ `change`, or with `invert` those of 1 / (1 + t) - 1.

        The bounds are each component's extreme Ritz values, widened by the relative `margin`.
        After k steps p(A) q₁ is a unit vector, for p(t) = Π (t - θ_i) / Π β_i. So an eigenvalue
        has |p(t)| ≤ 1 / γ, where γ is the random start's component in its eigenvector, and γ < δ
        has probability below δ √n. The steps continue until |p| exceeds 1 / δ at both bounds
        (Kuczyński and Woźniakowski, with the actual polynomial in place of the worst case).
        """

        def map_eigenvalues(t: Tensor) -> Tensor:
            return -t / (1 + t) if invert else t

        log_failure = math.log(2 * self.nodes.size / FAILURE_PROBABILITY)
        threshold = log_failure / NUM_STARTS + self.rank.double().log() / 2
        advance, history = self._bind_lanczos(change, generator)
        # With a dense spectrum, log |p| grows by √(2 margin) in a step, and otherwise faster.
        max_growth = GROWTH_FACTOR * math.sqrt(2 * margin)
        max_interval = self.select_backend().get_check_interval(change.adjacency.num_entries)
        step_count, interval = 0, min(max_interval, FIRST_TEST_STEP)
        advance()
        while step_count < MAX_STEPS:
            interval = min(interval, MAX_STEPS - step_count)
            for _ in range(interval):
                advance()
            step_count += interval
            alphas, betas = history[0, ..., :step_count], history[1, ..., 1 : step_count + 1]
            tridiagonal = alphas.diag_embed()
            tridiagonal.diagonal(-1, 2, 3).copy_(betas[..., :-1])
            ritz = torch.linalg.eigvalsh(tridiagonal)
            low, high = map_eigenvalues(ritz).flatten(1).aminmax(dim=1)
            if invert and ((low <= -1) | (1 + high > MAX_CONDITION * (1 + low))).any():
                break
            width = margin * (high - low) / 2 + SOLVE_MARGIN * torch.maximum(high, -low)
            bounds = torch.stack((low - width, high + width))
            log_p = ((map_eigenvalues(bounds)[:, :, None, None] - ritz).abs() / betas).log().sum(3)
            deficit = float((threshold[:, None] - log_p).masked_fill_(betas[..., -1] == 0, 0).max())
            if deficit <= 0:
                return bounds[0], bounds[1]
            interval = math.ceil(min(max_interval, 2 * step_count, deficit / max_growth))
            interval = max(interval, 1 + step_count // 32)
        return None

    def _bind_lanczos(
        self, change: Laplacian, generator: torch.Generator
    ) -> tuple[BoundKernel, Tensor]:
        """Return a step on L⁺ `change`, and its record of (2, components, starts, steps) α, β."""
        backend, solver = self.select_backend(NUM_STARTS), self._lanczos_solver
        residual = solver.b.copy_(self.sample_currents(NUM_STARTS, generator))
        process = PencilLanczos(change, self.nodes, residual, solver.x, backend)
        history = residual.new_empty(*process.coefficients.shape, MAX_STEPS + 1)
        step = self.rank.new_zeros(1)
        kernels = [
            process.advance,
            self._operator.system.null_space.bind_projection(residual, None, residual, backend),
            partial(history.index_copy_, 3, step, process.coefficients[..., None]),
            partial(step.add_, 1),
        ]
        replay = backend.capture_graph(chain_kernels(kernels), residual.device)
        return chain_kernels([solver.solve, replay]), history
