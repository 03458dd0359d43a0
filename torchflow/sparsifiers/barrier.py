"""The deterministic sparsifier of Batson, Spielman and Srivastava, as two online learners.

In whitened coordinates L is the identity, and the sparsifier is a sum A of weighted edges v vᵀ.
One learner follows the leader on the losses A and the other on -A, both regularised by -Tr X^(1/2)
(Allen-Zhu, Liao and Orecchia, arXiv 1506.04838). Their iterates are X = η² (A - l)⁻² and
Y = η² (u - A)⁻², where l and u are the barriers below and above the spectrum. Each step adds an
edge with vᵀXv > vᵀYv.
"""

import torch
from torch import Tensor

from torchflow.dispatch import select_target
from torchflow.errors import ConvergenceError
from torchflow.online import Simplex, SquareRoot
from torchflow.sparsifiers.dense import DensePencil
from torchflow.sparsifiers.pencil import Candidate, Reporter
from torchflow.sparsifiers.sampling import select_by_priority

MAX_NODES = 4096  # of a component
ROUND_COUNTS = (4, 16, 128)  # per n steps; the next is tried if a result violates the theorem
MAX_STEPS_PER_EDGE = 2  # a step may add weight to an edge that is already selected
POOL_SIZE = 1024  # the candidate edges of a round, clamped to between 1/2 and 4 per node
SKETCH_WIDTH = 64  # the columns from which the pool is selected
GOLDEN_RATIO = (5**0.5 - 1) / 2


def sparsify_to_budget(pencil: DensePencil, counts: Tensor, report: Reporter) -> Candidate:
    """Keep at most `counts` = d (n - 1) edges, at a condition number ≤ ((√d+1)/(√d-1))²."""
    density = counts.double() / pencil.rank
    return _run_until_verified(pencil, counts, 2 * density.sqrt() / (density + 1), False, report)


def sparsify_to_eps(pencil: DensePencil, eps: float, report: Reporter) -> Candidate:
    """Return the first sum within `eps`, which has no more edges than the theorem allows."""
    density = ((1 + (1 - eps**2) ** 0.5) / max(eps, 1e-9)) ** 2
    counts = (density * pencil.rank.double()).ceil().minimum(pencil.edge_counts)
    return _run_until_verified(pencil, counts.long(), torch.full_like(counts, eps), True, report)


def _run_until_verified(
    pencil: DensePencil, counts: Tensor, eps: Tensor, stop_early: bool, report: Reporter
) -> Candidate:
    best = Candidate(torch.ones_like(pencil.graph.weight), torch.zeros_like(eps))
    may_keep_all = counts >= pencil.edge_counts
    is_pending = torch.ones_like(may_keep_all) if stop_early else ~may_keep_all
    for round_count in ROUND_COUNTS:
        steps = (pencil.rank // round_count).clamp_min(1)
        factor = _run_rounds(pencil, counts, eps, stop_early, steps, report)
        candidate = pencil.evaluate_factors(factor, torch.Generator(eps.device))
        is_accepted = is_pending & (candidate.eps <= eps)
        best = best.replace_components(candidate, is_accepted, pencil.edges)
        is_pending &= ~is_accepted & ~may_keep_all
        if not is_pending.any():
            return best
    raise ConvergenceError(
        f"the barrier method reached eps {float(candidate.eps[is_pending][0]):.6g}, and not its "
        f'theorem\'s {float(eps[is_pending][0]):.6g}; use method="auto"'
    )


def _run_rounds(
    pencil: DensePencil, counts: Tensor, eps: Tensor, stop: bool, steps: Tensor, report: Reporter
) -> Tensor:
    """Return the edge factors from rounds of `steps` steps. With `stop`, end on reaching `eps`."""
    width, rank, edges, weight = pencil.width, pencil.rank, pencil.edges, pencil.graph.weight
    # The choice of edges tolerates float32. The sum A does not tolerate TF32, so it is float64.
    dtype = torch.float32 if select_target(rank.device, width).is_cpu else torch.float64
    regularizer = SquareRoot(Simplex(width))
    speed = ((1 - eps) / (1 + eps)).sqrt().clamp_min(1e-2)  # of the lower barrier over the upper
    eta = torch.stack((torch.ones_like(speed), 1 / speed), 1) / rank.double().sqrt()[:, None]
    matrix = -(~pencil.is_tree_edge).double().diag_embed()  # the padding's eigenvalues come first
    is_padding = torch.arange(width, device=rank.device) < (width - rank)[:, None]
    factor, budget = torch.zeros_like(weight), counts.clone()
    for iteration in range(int((MAX_STEPS_PER_EDGE * counts // steps).max()) + 1):
        values, basis = _compute_eigenpairs(matrix.to(dtype))
        if stop and iteration:
            low, high = values.gather(1, (width - rank)[:, None])[:, 0], values[:, -1]
            budget.masked_fill_(high - low < (1 - 1e-4) * eps * (high + low), 0)
        if not budget.any():
            break
        # This is `Spectral(regularizer)`, with one decomposition for both learners.
        losses = torch.stack((values, -values), 1).double().masked_fill(is_padding[:, None], 1e30)
        iterates = regularizer.argmin(losses.flatten(0, 1).T, 2 * eta.flatten()).T.view_as(losses)

        pool = _select_pool(pencil, basis, iterates[:, 0], (iteration + 1) * GOLDEN_RATIO % 1)
        vectors = pencil.get_edge_vectors(pool)
        leverage = vectors.square().sum(2)
        vectors *= leverage.rsqrt()[..., None]
        resolvents = iterates.sqrt() / eta[..., None]
        iterates[:, 1] *= speed[:, None]
        spectra = torch.stack((resolvents, iterates), 2).to(dtype)
        rotated = (vectors.to(dtype) @ basis)[:, None, None]
        grams = (rotated * spectra[..., None, :]) @ rotated.mT
        index, step_sizes = _take_steps(grams, pool, factor == 0, budget, steps)
        increments = step_sizes / leverage.gather(1, index)
        factor.index_add_(0, pool.gather(1, index).flatten(), increments.flatten())
        budget = (counts - edges.sum(factor.sign()).long()) * (budget > 0)
        selected = vectors.take_along_dim(index[..., None], 1)
        matrix.baddbmm_(selected.mT, selected * step_sizes[..., None])
        report(1 - float(budget.sum() / counts.sum()))

    # With a budget of little more than a tree, a connecting edge may have to replace another.
    kept = select_by_priority(pencil, 1 / factor, counts)
    mean_factor = edges.broadcast(edges.sum(factor * weight) / edges.sum(weight))
    factor = factor.where(factor > 0, mean_factor)
    return torch.zeros_like(factor).index_copy_(0, kept, factor[kept])


def _compute_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    try:
        return torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # in float32, LAPACK can stall on a large null space
        values, vectors = torch.linalg.eigh(matrix.double())
        return values.to(matrix), vectors.to(matrix)


def _select_pool(pencil: DensePencil, basis: Tensor, spectrum: Tensor, offset: float) -> Tensor:
    """Return (components, p) edges by systematic sampling on vᵀXv, for X with that `spectrum`."""
    num_components, width = spectrum.shape
    root = basis.double() * spectrum.sqrt()[:, None]
    if width > SKETCH_WIDTH:
        root = torch.nn.functional.pad(root, (0, -width % SKETCH_WIDTH))
        root = root.view(num_components, width, -1, SKETCH_WIDTH).sum(2)
    score, edges = pencil.compute_squared_norms(root), pencil.edges
    order = edges.label.argsort(stable=True)
    cumulative = (score / edges.broadcast(edges.sum(score)))[order].cumsum(0)
    pool_size = min(4 * width, max(width // 2, POOL_SIZE))
    index = torch.arange(num_components * pool_size, dtype=score.dtype, device=score.device)
    return order[torch.searchsorted(cumulative, (index + offset) / pool_size)].view(-1, pool_size)


def _take_steps(
    grams: Tensor, pool: Tensor, is_absent: Tensor, budget: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices into `pool` and the weights of `steps` steps with fixed barriers.

    `grams` is (components, 2, 2, p, p): for each learner, the pool's inner products under its
    resolvent and under its iterate. With these called a, x and b, y, a weight t increases the lower
    learner's value by tx / (1 + ta) and the upper one's by ty / (1 - tb). A step maximises the
    difference, and the Sherman-Morrison formula updates the products.
    """
    (num_components, pool_size), max_steps = pool.shape, int(steps.max())
    rows, sign = torch.arange(num_components, device=pool.device), grams.new_tensor([1, -1])
    forms, is_absent = grams.diagonal(dim1=3, dim2=4).clone(), is_absent[pool]
    (a, x), (b, y) = (side.unbind(1) for side in forms.unbind(1))
    # Step j subtracts c_j g gᵀ from the first Gram matrix, and c_j (g hᵀ + h gᵀ) from the second.
    history = grams.new_empty(num_components, 2, max_steps, 2, pool_size)
    scales, indices, step_sizes = grams.new_empty(num_components, 2, max_steps, 1), [], []
    for step in range(max_steps):
        lower_term, upper_term = x.sqrt(), y.sqrt()
        gain = lower_term - upper_term
        best = (gain * (a + b).rsqrt()).argmax(1)
        t = (gain / (a * upper_term + b * lower_term))[rows, best].clamp_min(0)
        t *= (budget > 0) & (step < steps)
        is_new = is_absent[rows, best] & (t > 0)
        budget = budget - is_new.long()
        is_absent &= ~((pool == pool[rows, best, None]) & is_new[:, None])
        indices.append(best)
        step_sizes.append(t)

        previous = history[rows, :, :step, :, best] * scales[:, :, :step]
        coefficients = torch.stack((previous * (sign > 0), previous.flip(3)), 2).flatten(3)
        columns = grams[rows, :, :, best] - coefficients @ history[:, :, :step].flatten(2, 3)
        pivot, signed_t = forms[rows, :, :, best], sign * t[:, None]
        c = (signed_t / (1 + signed_t * pivot[..., 0]))[..., None]
        g, h = columns.unbind(2)
        h -= c / 2 * pivot[..., 1:] * g
        history[:, :, step], scales[:, :, step] = columns, c
        forms[:, :, 0] -= c * g * g
        forms[:, :, 1] -= 2 * c * g * h
        forms.clamp_min_(1e-30)
    return torch.stack(indices, 1), torch.stack(step_sizes, 1)
