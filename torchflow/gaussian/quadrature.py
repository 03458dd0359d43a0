"""Estimated log-determinants, by stochastic Lanczos quadrature on any device.

For the diagonal D of A and N = D^-½ A D^-½, log det A = Σ log D_ii + tr log N. The trace of N - I
is known, so only that of log N - (N - I) is sampled, by forms zᵀ f(N) z with random signs z.

Each form is an integral, since log λ = ∫ (1 / (1 + t) - 1 / (λ + t)) dt over t > 0. After k Lanczos
steps, zᵀ(N + t)⁻¹z lies between its Gauss and its Gauss-Radau rule (Golub and Meurant), and both
are continued fractions that gain one term in a step. So a form has bounds, with no eigenvalues.
"""

import math
from functools import partial
from itertools import count

import torch
from scipy.special import stdtrit
from torch import Tensor

from torchflow.electrical.component_batches import RTOL
from torchflow.electrical.sketch import (
    BLOCK_WIDTH,
    create_block_solver,
    sample_signed_currents,
    sum_pair_weights,
)
from torchflow.gaussian.components import ComponentSet, Evaluation
from torchflow.kernels import BoundKernel, chain_kernels, select_backend
from torchflow.kernels.incidence import multiply_differences
from torchflow.linalg.pencil_lanczos import PencilLanczos
from torchflow.linalg.scaling import compute_positive_range
from torchflow.progress import Callback, Progress
from torchflow.validation import create_generator

CONFIDENCE = 0.999  # of each test; the stated 0.99 allows for testing after each block
MIN_PROBES, MAX_PROBES = 16, 2**16
# Further probes may take this many steps times nodes at `WORK_EPS`, and more at a smaller eps.
MAX_WORK, WORK_EPS = 2**33, 1e-3
MAX_PROBE_WIDTH, MAX_BLOCK_ENTRIES = 512, 2**23
MIN_GRADIENT_WIDTH = 8
MAX_STEPS = 2000
MIN_EXTRAPOLATION_STEPS = 128  # from here on, a gap that MAX_STEPS will not close is given up
QUADRATURE_FRACTION = 0.5  # of the tolerance; the rest is for sampling
LOG_SHIFTS = range(-23, 19)  # the values of log t; the trapezoidal rule on them is within 1e-7
RADAU_SHIFT = 1e-11  # the fixed node is minus this, which rounding leaves below the spectrum
GRADIENT_RTOL = 1e-3  # of the solves, for equal weights


def evaluate_by_quadrature(
    components: ComponentSet,
    *,
    needs_gradients: bool,
    eps: float,
    projections: int,
    seed: int,
    callback: Callback | None,
) -> Evaluation | None:
    """Return values within `eps` times the sizes, or None if that needs too much work."""
    estimator = _TraceEstimator(components, eps, seed)
    if (estimate := estimator.estimate_values(callback)) is None:
        return None
    diagonal = estimator.diagonal
    del estimator
    gradients = None
    if needs_gradients:
        gradients = _estimate_gradients(components, diagonal, projections, seed)
    return Evaluation(*estimate, gradients)


class _TraceEstimator:
    def __init__(self, components: ComponentSet, eps: float, seed: int) -> None:
        matrix, nodes = components.operator.matrix, components.nodes
        device, adjacency = matrix.shift.device, matrix.adjacency
        self._matrix, self._nodes, self._is_singular = matrix, nodes, ~components.is_grounded
        self._sizes = components.sizes.double()
        self._tolerance, self._generator = eps * self._sizes, create_generator(seed, device)
        self._max_step_count = MAX_WORK * max(1, WORK_EPS / eps) ** 2 / matrix.size
        self._step_count = 0  # of all probes
        self._backend = backend = select_backend(device, adjacency.num_entries * MIN_PROBES)
        backend.prepare_products(adjacency)
        width = min(max(MAX_BLOCK_ENTRIES // matrix.size, MIN_PROBES), MAX_PROBE_WIDTH)
        self._width = backend.get_block_width(adjacency, width)
        self.diagonal = backend.compute_diagonal(matrix)
        self._volume = nodes.sum(self.diagonal)
        self._shifts = torch.arange(LOG_SHIFTS.start, LOG_SHIFTS.stop, device=device).double().exp()
        # The integral below the least shift t is at most this factor times t / (λ + t), since every
        # non-zero λ is at least the least weight over the size and the volume.
        min_weight = compute_positive_range(components.weight, components.shift)[0]
        log_ratio = (self._sizes * self._volume).log() + (LOG_SHIFTS[0] - math.log(min_weight))
        self._tail_factor = 1 + torch.nn.functional.softplus(log_ratio)

    def estimate_values(self, callback: Callback | None) -> tuple[Tensor, Tensor] | None:
        """Return each component's value and error."""
        null_terms = 1 + (self._sizes / self._volume).log()
        exact_terms = self._nodes.sum(self.diagonal.log()) + null_terms * self._is_singular
        samples = self._sizes.new_empty(2, self._nodes.size, 0)
        while (block := self._sample_forms()) is not None:
            midpoints, radii = samples = torch.cat((samples, block), 2)
            if (probe_count := samples.shape[2]) < MIN_PROBES:
                continue
            quantile = float(stdtrit(probe_count - 1, (1 + CONFIDENCE) / 2))
            sampling_error = midpoints.std(1) * (quantile / math.sqrt(probe_count))
            radius = radii.mean(1)
            fraction = float(((self._tolerance - radius) / sampling_error).square().min())
            if callback:
                callback(Progress(probe_count, min(fraction, 1.0)))
            if fraction >= 1:
                return exact_terms + midpoints.mean(1), radius + sampling_error
            # The `fraction` of the required probes is done, so the total work can be predicted.
            is_affordable = self._step_count * (1 - fraction) <= fraction * self._max_step_count
            if not (is_affordable and probe_count <= fraction * MAX_PROBES):
                break
        return None

    def _sample_forms(self) -> Tensor | None:
        """Return the (2, components, width) midpoints and radii of intervals around new forms."""
        backend, nodes, shifts = self._backend, self._nodes, self._shifts
        diagonal, shape = self.diagonal[:, None], (self._matrix.size, self._width)
        residual, solution = (
            backend.allocate_buffer(shape, shifts.dtype, shifts.device) for _ in range(2)
        )
        residual.random_(2, generator=self._generator).sub_(0.5).mul_(2 * diagonal.sqrt())
        null_factor = nodes.sum(residual) * (self._is_singular / self._volume)[:, None]
        residual.addcmul_(diagonal, nodes.broadcast(null_factor), value=-1)

        process = PencilLanczos(self._matrix, nodes, residual, solution, backend)
        state = shifts.new_zeros(5, nodes.size * self._width, len(shifts))
        inputs = *process.coefficients.view(2, -1, 1), shifts[None], *state[:4]
        kernels: list[BoundKernel] = [
            partial(torch.div, residual, diagonal, out=solution),
            process.advance,
            backend.bind_elementwise(_extend_fractions, inputs, state.unbind()),
        ]
        advance = backend.capture_graph(chain_kernels(kernels), shifts.device)
        advance()
        first_alpha, square = process.coefficients[0].clone(), process.coefficients[1].square()
        lower, gap = state[3:].unflatten(1, square.shape)
        interval = backend.get_check_interval(self._matrix.adjacency.num_entries * self._width)
        for step_count in count(interval, interval):
            for _ in range(interval):
                advance()
            tail = (lower[..., 0] + gap[..., 0]) * (shifts[0] * self._tail_factor[:, None])
            radius = (gap @ shifts + tail) * (square / 2)
            ratio = float((radius.mean(1) / self._tolerance).max()) / QUADRATURE_FRACTION
            if ratio <= 1:
                self._step_count += step_count * self._width
                upper_bound = (1 / (1 + shifts) - lower) @ shifts + (1 - first_alpha)
                return torch.stack((upper_bound * square - radius, radius))
            # Without a spectral gap, the radius shrinks at best as the inverse square of the steps.
            if step_count >= MIN_EXTRAPOLATION_STEPS and not ratio <= (MAX_STEPS / step_count) ** 2:
                break
        return None


def _extend_fractions(
    alpha: Tensor,
    beta: Tensor,
    shift: Tensor,
    inverse_pivot: Tensor,
    radau_inverse_pivot: Tensor,
    numerator: Tensor,
    lower: Tensor,
) -> tuple[Tensor, ...]:
    """Add a step to e₁ᵀ(T + shift)⁻¹e₁. Return the last four arguments, and Radau's excess.

    The pivots are those of T + shift and of T + `RADAU_SHIFT`. All four start at 0.
    """
    square = beta * beta
    numerator = torch.where(
        inverse_pivot == 0, 1.0, numerator * square * inverse_pivot * inverse_pivot
    )
    radau_term = numerator / (shift - RADAU_SHIFT + square * (radau_inverse_pivot - inverse_pivot))
    inverse_pivot = 1 / (alpha + shift - square * inverse_pivot)
    radau_inverse_pivot = 1 / (alpha + RADAU_SHIFT - square * radau_inverse_pivot)
    term = numerator * inverse_pivot
    return inverse_pivot, radau_inverse_pivot, numerator, lower + term, (radau_term - term).abs()


def _estimate_gradients(
    components: ComponentSet, diagonal: Tensor, projections: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Return unbiased estimates of the resistance across each edge and from each node to ground.

    With S = D⁻¹, A⁺ = 2S - SAS + (I - SA) A⁺ (I - AS). Only the last term is sampled, from the
    potentials of currents with covariance A.
    """
    operator, weight, size = components.operator, components.weight, len(diagonal)
    edges, inverse = operator.edges, 1 / diagonal
    min_weight, max_weight = compute_positive_range(weight)
    rtol = max(RTOL, GRADIENT_RTOL * math.sqrt(min_weight / max_weight))
    width = min(max(MAX_BLOCK_ENTRIES // size, MIN_GRADIENT_WIDTH), BLOCK_WIDTH, projections)
    solve = create_block_solver(operator, rtol, width)
    # The shifts are edges to one more node, the ground.
    nodes = torch.arange(size, device=edges.device)
    all_edges = torch.cat((edges, torch.stack((nodes, torch.full_like(nodes, size)))), 1)
    root = torch.cat((weight, components.shift)).sqrt_()

    tail, head = inverse[edges]
    edge_gradient = tail + head - 2 * tail * head * sum_pair_weights(edges, weight, size)
    node_gradient = inverse.clone()
    for start in range(0, projections, width):
        columns = range(start, min(start + width, projections))
        b = sample_signed_currents(all_edges, root, size + 1, columns, seed)[:size]
        x = solve(b).addcmul_(b, inverse[:, None], value=-1)
        edge_gradient.add_(multiply_differences(edges, x, x), alpha=1 / projections)
        node_gradient.add_(x.square_().sum(1), alpha=1 / projections)
    return edge_gradient, node_gradient
