"""The semidefinite relaxation of MaxCut: unit vectors v that minimise Σ A_ij v_i·v_j.

Let d be the degrees in absolute weights, and N = A / √(d dᵀ). Whenever N + diag(z) ⪰ -λ I, those
sums are at least -Σ d (z + λ), and so no cut and no relaxed cut exceeds Σ A / 4 + Σ d (z + λ) / 4.
Each method yields improving vectors and multipliers z, until Lanczos certifies a small enough λ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchflow.cuts import sphere_step
from torchflow.cuts.csr_batch import CsrBatch
from torchflow.dispatch import Target
from torchflow.kernels import Csr, chain_kernels
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.eigenvalue_bounds import iterate_eigenvalue_intervals
from torchflow.linalg.linear_operator import Operator
from torchflow.online import SketchedMatrixWeights
from torchflow.progress import Callback, Progress, estimate_progress

FAILURE_PROBABILITY = 1e-9
MIN_RELATIVE_VALUE = 0.01  # of the absolute weight; eps is relative to at least this
RANKS = 32, 64, 128, 256
MIN_STEPS_PER_RANK = 200
STALL_TOLERANCE = 0.02  # times eps; a smaller relative improvement increases the rank
MAX_IMPROVEMENT = 2  # times eps; after a larger relative one, the bound is not worth testing
INITIAL_STD = 0.05  # of the entries in new dimensions
MAX_STEPS, MAX_ROUNDS, MAX_LANCZOS_STEPS = 20_000, 400, 3_000
STEPS_PER_REPLAY, MIN_REPLAYS = 4, 6  # the minimum is between two checks of the bound
SKETCH_RANK = 32
ETA = 0.25  # each round increases the heat kernel's time by its inverse


class SdpIterate(NamedTuple):
    vectors: Tensor  # (n, r) unit rows
    stationary_z: Tensor  # `compute_multipliers(vectors)`
    z: Tensor  # (n,) float64, for the bound


@dataclass(frozen=True, eq=False)
class Relaxation:
    batch: CsrBatch
    generator: torch.Generator

    @cached_property
    def degree(self) -> Tensor:
        return self.batch.with_values(self.batch.adjacency.values.abs()).degree

    @cached_property
    def transition(self) -> Csr:
        """A / d, whose rows float32 represents at any ratio between degrees."""
        matrix = self.batch.adjacency
        return matrix.with_values(matrix.values / self.degree[matrix.rows])

    @cached_property
    def _negated(self) -> Csr:
        """-N."""
        matrix, scale = self.batch.adjacency, self.degree.rsqrt()
        return matrix.with_values(matrix.values * scale.neg()[matrix.rows] * scale[matrix.indices])

    def compute_multipliers(self, vectors: Tensor) -> Tensor:
        """Return the z at which `vectors` are stationary. With λ = 0, its bound is their value."""
        z = torch.zeros_like(self.degree)
        for columns in vectors.split(16, 1):  # all at once in float64 would triple the memory
            block = columns.double().contiguous()
            z -= self.batch.multiply_block(block, self.transition).mul_(block).sum(1)
        return z

    def evaluate_dual(self, z: Tensor) -> Tensor:
        return self.batch.graphs.sum(self.batch.degree + self.degree * z) / 4

    def iterate_low_rank(self, eps: float) -> Iterator[SdpIterate]:
        """Take accelerated projected gradient steps at a low rank (Burer and Monteiro, 2003).

        If the value stalls before the bound is within `eps`, the rank increases.
        """
        dtype = torch.float32 if eps >= 1e-4 else torch.float64
        max_rank = math.isqrt(2 * int(self.batch.node_counts.max())) + 2  # suffices for an optimum
        vectors, step_count = self.degree.new_empty(len(self.degree), 0, dtype=dtype), 0
        for rank in RANKS:
            new = vectors.new_empty(len(vectors), min(rank, max_rank) - vectors.shape[1])
            vectors = torch.cat([vectors, new.normal_(0, INITIAL_STD, generator=self.generator)], 1)
            del new
            is_last = rank >= min(max_rank, RANKS[-1])
            value, min_steps = 0.0, MAX_STEPS if is_last else step_count + MIN_STEPS_PER_RANK
            for num_steps in self._run_descent(normalize(vectors, out=vectors)):
                z = self.compute_multipliers(vectors)
                previous, value = value, float(self.evaluate_dual(z).sum())
                is_exhausted = (step_count := step_count + num_steps) >= MAX_STEPS
                if is_exhausted or value - previous <= MAX_IMPROVEMENT * eps * abs(value):
                    yield SdpIterate(vectors, z, z)
                if is_exhausted:
                    return
                is_stalled = value - previous < STALL_TOLERANCE * eps * abs(value)
                if is_stalled and step_count >= min_steps:
                    break

    def _run_descent(self, vectors: Tensor) -> Iterator[int]:
        """Improve `vectors` in place. Yields the number of steps since the previous yield."""
        matrix = self.transition.with_values(self.transition.values.to(vectors.dtype))
        backend, steps = self.batch.backend, sphere_step
        if backend.target is Target.TRITON:
            from torchflow.cuts._triton import sphere_step as steps  # type: ignore[no-redef]
        extrapolated, gradient = vectors.clone(), torch.empty_like(vectors)
        step = torch.arange(1 - STEPS_PER_REPLAY, 1, dtype=vectors.dtype, device=vectors.device)
        weights = torch.empty_like(step)
        kernels = [backend.bind_elementwise(_advance_momentum, (step,), (step, weights))]
        # The matrix has eigenvalues of at most 1, so without momentum the steps are monotone.
        multiply = backend.bind_spmm(matrix, extrapolated, gradient)
        for weight in weights:
            kernels += [multiply, steps.bind_sphere_step(vectors, extrapolated, gradient, weight)]
        replay, done_count = backend.capture_graph(chain_kernels(kernels), vectors.device), 0
        while True:
            for _ in range(replay_count := max(MIN_REPLAYS, done_count // 4)):
                replay()
            done_count += replay_count
            yield replay_count * STEPS_PER_REPLAY

    def iterate_mwu(self) -> Iterator[SdpIterate]:
        """Run sketched matrix multiplicative weights on N + diag(z) (Arora and Kale, 2007).

        The learner's X should have the diagonal d / Σ d. Each round's z is the running mean,
        increased where X's diagonal is too large and decreased where it is too small.
        """
        degree = self.degree.masked_fill(self.degree == 0, 1)
        target, mean = degree / degree.sum(), torch.zeros_like(degree)
        learner = SketchedMatrixWeights(
            len(degree),
            width=2.0,
            eta=ETA,
            rank=SKETCH_RANK,
            operator=lambda loss: self._create_operator(loss[0], loss[1:]),
            rtol=1e-2,
            seed=self.generator.initial_seed(),
            device=degree.device,
            dtype=degree.dtype,
        )
        while learner.steps < MAX_ROUNDS:
            for _ in range(max(16, learner.steps // 4)):
                z = mean + ETA * (learner.play().square().sum(1) / target).log_().clamp_(-1, 1)
                learner.update(torch.nn.functional.pad(z, (1, 0), value=1.0))
                mean += (z - mean) / learner.steps
            vectors = normalize(learner.play(), eps=1e-300)
            yield SdpIterate(vectors, self.compute_multipliers(vectors), mean)

    def maximize_objective(
        self, iterates: Iterator[SdpIterate], eps: float, callback: Callback | None
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        """Return the vectors, each graph's value and bound, and whether those are within `eps`."""
        volume = self.batch.graphs.sum(self.degree) / 4
        positive_weight = self.evaluate_dual(torch.ones_like(self.degree))  # bounds every cut
        for index, iterate in enumerate(iterates, 1):
            value, dual = self.evaluate_dual(iterate.stationary_z), self.evaluate_dual(iterate.z)
            atol = eps * value.maximum(2 * MIN_RELATIVE_VALUE * volume)
            is_solved = positive_weight <= value + atol
            slack = torch.stack((value + atol - dual, atol)) / volume
            limit, margin = slack.masked_fill_(is_solved, math.inf).amin(1).tolist()
            # Near the limit on λ, more iterations cost less than a narrow enough interval.
            for low, high in self._iterate_intervals(iterate.z, index):
                if high <= limit or low > limit - margin / 8:
                    break
            if high <= limit:
                break
            if callback:
                error = eps * (1 + (low - limit) / margin)
                callback(Progress(index, estimate_progress(error, eps)))
        else:
            for low, high in self._iterate_intervals(iterate.z, index + 1):
                if high - low <= max(margin, low - limit) / 8:
                    break
        bound = (dual + (high + 1e-14) * volume).fmin(positive_weight)
        return iterate.vectors, value, bound, high <= limit

    def _iterate_intervals(self, z: Tensor, index: int) -> Iterator[tuple[float, float]]:
        """Yield intervals around λ. Over all `index`, one fails with `FAILURE_PROBABILITY`."""
        start = torch.empty_like(z).normal_(generator=self.generator)[:, None]
        failure = FAILURE_PROBABILITY / (index * (index + 1))
        matrix = SquareMatrix(self._negated, -z)
        return iterate_eigenvalue_intervals(
            matrix, start, failure=failure, max_steps=MAX_LANCZOS_STEPS
        )

    def _create_operator(self, factor: Tensor, shift: Tensor) -> Operator:
        """Return x ↦ (factor N + diag(shift)) x."""
        multiply = self.batch.multiply_block
        return lambda x: multiply(x, self._negated).mul_(-factor).addcmul_(shift[:, None], x)


def _advance_momentum(step: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step numbers of the next replay, and 1 plus Nesterov's momentum for each."""
    step = step + STEPS_PER_REPLAY
    return step, 1 + step / (step + 3)
