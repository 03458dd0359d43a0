"""The dual certificate: a lower bound on the cost of every balanced cut.

Let μ be the node weights with total V, and let L + diag(β μ) ⪰ λ diag(μ) on vectors of mean zero,
with β ≥ 0. The centred indicator of a side with the fraction s ≤ 1/2 of V has squared entries of at
most (1 - s)², so that cut weighs at least (1 - s) (λ s V - (1 - s) β·μ). With β = 0 this is the
plain λ₂ bound. `PenaltyOptimizer` chooses β.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.spectral import PenaltyOptimizer, SubspacePencil, Walk, clamp_node_weights
from torchflow.kernels import Laplacian, SparsityPattern
from torchflow.linalg.cg import BlockCG
from torchflow.linalg.eigenvalue_bounds import iterate_eigenvalue_intervals
from torchflow.linalg.linear_operator import Operator
from torchflow.linalg.multigrid import DAMPING, build_levels
from torchflow.linalg.refinement import solve_with_refinement
from torchflow.linalg.system import LaplacianSystem

FAILURE_PROBABILITY = 1e-9
MAX_DENSE_NODES = 256  # up to which the bound is deterministic
MAX_DENSE_ENTRIES = 2**21  # of the dense matrices in memory at once
NUM_ROUNDS = 24
BLOCK_SIZE = 15  # vectors that track the embedding of a large graph
SHIFT = 1e-4  # times the cut's Rayleigh quotient; it makes a large graph's matrix definite
EIGENVALUE_RTOL = 1e-7  # of a large graph's λ
EIGENVALUE_FLOOR = 0.05  # times that quotient; step sizes use this in place of a smaller λ
STEP_SIZE, TEMPERATURE, COOLING_RATE = 0.6, 0.35, 0.93  # the first two in units of λ
CG_ITERATIONS = 24  # on an accelerator; 8 lose most of the bound of a graph with many components
NOISE_SCALE = 0.15  # added to the vectors in each round


def compute_lower_bound(
    problem: BisectionProblem, cost: Tensor, walk: Walk, generator: torch.Generator
) -> Tensor:
    """Return the (graphs,) bounds. The `cost` of a balanced cut of each graph sets the scale."""
    problem = clamp_node_weights(problem)
    scale = cost * (2 if problem.is_ratio_cut else 4 / problem.total_weight)  # Rayleigh quotient
    bound, pending = torch.zeros_like(cost), (cost > 0).nonzero()[:, 0]
    node_counts, order = problem.node_counts[pending].sort(descending=True, stable=True)
    widths, start = node_counts.tolist(), 0
    while start < len(widths):
        is_dense = widths[start] <= MAX_DENSE_NODES
        num_similar = int((node_counts[start:] > 0.7 * widths[start]).sum())
        num_graphs = min(num_similar, MAX_DENSE_ENTRIES // widths[start] ** 2) if is_dense else 1
        graphs = pending[order[start : start + num_graphs]]
        subproblem = problem if problem.graphs.size == 1 else problem.select_graphs(graphs)
        if is_dense:
            bound[graphs] = _compute_dense_bound(subproblem, scale[graphs], walk)
        else:
            bound[graphs] = _compute_sparse_bound(subproblem, scale[graphs], walk, generator)
        start += num_graphs
    return bound.clamp_min_(0)


def _evaluate_dual(problem: BisectionProblem, eigenvalue: Tensor, total_penalty: Tensor) -> Tensor:
    """Return the bound from λ and β·μ. The smaller side's fraction is in [balance, 1/2]."""
    total = problem.total_weight
    balance = problem.min_side_weight.amin(1) / total
    fraction = torch.stack([balance, torch.full_like(balance, 0.5)])
    weight = (1 - fraction) * (eigenvalue * fraction * total - (1 - fraction) * total_penalty)
    # The weight increases with the fraction. The ratio is concave, so it is least at an endpoint.
    return (weight / (fraction * total)).amin(0) if problem.is_ratio_cut else weight[0]


def _compute_dense_bound(problem: BisectionProblem, scale: Tensor, walk: Walk) -> Tensor:
    pencil, floor, bound = SubspacePencil.from_problem(problem), EIGENVALUE_FLOOR * scale, 0 * scale
    eigenvalue = torch.linalg.eigvalsh(pencil.laplacian)[:, 0]
    optimizer = PenaltyOptimizer(problem, pencil, STEP_SIZE * eigenvalue.maximum(floor), walk)
    norm, roundoff = pencil.laplacian.abs().sum(2).amax(1), 32 * torch.finfo(scale.dtype).eps
    for iteration in range(NUM_ROUNDS):
        temperature = TEMPERATURE * COOLING_RATE**iteration * eigenvalue.maximum(floor)
        embedding, eigenvalue = optimizer.compute_embedding(pencil, temperature)
        certified = eigenvalue - roundoff * (norm + optimizer.penalty.amax(1))
        total_penalty = (optimizer.penalty * pencil.node_weight).sum(1)
        bound = bound.maximum(_evaluate_dual(problem, certified, total_penalty))
        optimizer.update_penalty(embedding)
    return bound


def _compute_sparse_bound(
    problem: BisectionProblem, scale: Tensor, walk: Walk, generator: torch.Generator
) -> Tensor:
    """Optimise β on a subspace that inverse iteration keeps near the embedding, then certify λ."""
    floor, shift = EIGENVALUE_FLOOR * scale, SHIFT * scale
    system = _PenalizedSystem(problem, floor, generator)
    pencil = system.apply_inverse_iteration(system.sample_noise(BLOCK_SIZE), shift)
    pencil = system.apply_inverse_iteration(pencil.basis[0, :, :BLOCK_SIZE], shift)
    eigenvalue = torch.linalg.eigvalsh(pencil.laplacian)[:, 0]
    max_plain_bound = _evaluate_dual(problem, eigenvalue, 0 * scale)
    optimizer = PenaltyOptimizer(problem, pencil, STEP_SIZE * eigenvalue.maximum(floor), walk)
    # Every minor component needs a penalty, and there may be far more than a block can detect.
    components = problem.backend.label_components(problem.adjacency)
    is_minor = components.label != components.sum(problem.node_weight).argmax()
    for iteration in range(NUM_ROUNDS):
        temperature = TEMPERATURE * COOLING_RATE**iteration * eigenvalue.maximum(floor)
        embedding, eigenvalue = optimizer.compute_embedding(pencil, temperature)
        optimizer.update_penalty(embedding)
        penalty = optimizer.penalty.clamp_min_(is_minor * eigenvalue.maximum(floor))[0]
        block = normalize(embedding[0, :, :BLOCK_SIZE], dim=0, eps=1e-300)
        block += NOISE_SCALE * system.sample_noise(BLOCK_SIZE)
        pencil = system.apply_inverse_iteration(block, penalty + eigenvalue.maximum(floor) / 8)
    eigenvalue = system.bound_min_eigenvalue(penalty + shift, 1e-3) - shift
    bound = _evaluate_dual(problem, eigenvalue, penalty @ problem.node_weight)
    if components.size == 1 and bound < max_plain_bound:
        eigenvalue = system.bound_min_eigenvalue(0 * penalty, EIGENVALUE_RTOL)
        bound = bound.maximum(_evaluate_dual(problem, eigenvalue, 0 * scale))
    return bound


class _PenalizedSystem:
    """Solves in L + diag(β μ) for one graph, in the coordinates √μ x."""

    def __init__(
        self, problem: BisectionProblem, typical_penalty: Tensor, generator: torch.Generator
    ) -> None:
        matrix = problem.adjacency
        entries = torch.arange(matrix.num_entries, dtype=torch.int32, device=matrix.indices.device)
        self._pattern = SparsityPattern(matrix.indptr, matrix.indices, entries, dict(matrix.plans))
        self._problem, self._generator = problem, generator
        self._constant = normalize(problem.node_weight.sqrt()[:, None], dim=0)
        # On the CPU a setup is cheaper than the further iterations of a fixed preconditioner.
        self._cg = None if problem.target.is_cpu else _ShiftedCG(problem, typical_penalty)

    def sample_noise(self, num_columns: int) -> Tensor:
        block = self._constant.new_empty(self._problem.num_nodes, num_columns)
        return block.normal_(std=len(block) ** -0.5, generator=self._generator)

    def apply_inverse_iteration(self, block: Tensor, penalty: Tensor) -> SubspacePencil:
        """Return the pencil on the span of `block` and its approximate inverse image."""
        inverse = (
            partial(self._cg.apply_inverse, penalty)
            if self._cg
            else self._create_inverse(penalty, 0.1)
        )
        image = inverse(torch.cat([self._subtract_mean(block), self._constant], 1))
        return SubspacePencil.from_span(self._problem, torch.cat([image, block], 1))

    def bound_min_eigenvalue(self, penalty: Tensor, rtol: float) -> Tensor:
        """Return a lower bound on λ from Lanczos on the inverse, allowing for inexact solves."""
        inverse, constant = self._create_inverse(penalty, rtol / 100), self._constant
        correction = inverse(constant) if penalty.any() else constant

        def apply_constrained_inverse(x: Tensor) -> Tensor:
            image = inverse(self._subtract_mean(x))
            return image - correction @ (constant.T @ image / (constant.T @ correction))

        start = self.sample_noise(1)
        for low, high in iterate_eigenvalue_intervals(
            apply_constrained_inverse, start, failure=FAILURE_PROBABILITY / 2, max_steps=100
        ):
            if high <= (1 + rtol) * low:
                break
        return penalty.new_full((1,), (1 - rtol) / high)

    def _create_inverse(self, penalty: Tensor, rtol: float) -> Operator:
        weight = self._problem.node_weight
        system = LaplacianSystem(self._pattern, self._problem.adjacency.values, penalty * weight)
        scale = weight.sqrt()[:, None]
        return lambda block: scale * solve_with_refinement(system, scale * block, rtol).x

    def _subtract_mean(self, block: Tensor) -> Tensor:
        return block - self._constant @ (self._constant.T @ block)


class _ShiftedCG:
    """Uncertified solves for any penalty, with one setup, one captured graph and no transfer.

    The finest level gets each penalty in place. The rest of the preconditioner keeps `penalty`.
    """

    def __init__(self, problem: BisectionProblem, penalty: Tensor) -> None:
        matrix = Laplacian(problem.adjacency, penalty * problem.node_weight)
        levels = build_levels(matrix, problem.backend)
        self._problem, self._finest = problem, levels[0]
        self._cg = BlockCG(levels, BLOCK_SIZE + 1, problem.backend)
        self._scale = problem.node_weight.sqrt()[:, None]

    def apply_inverse(self, penalty: Tensor, block: Tensor) -> Tensor:
        """Return an approximate inverse image of the (n, `BLOCK_SIZE` + 1) `block`."""
        problem, cg, shift = self._problem, self._cg, self._finest.matrix.shift
        torch.mul(penalty, problem.node_weight, out=shift)
        torch.add(problem.degree, shift, out=self._finest.damping).reciprocal_().mul_(DAMPING)
        torch.mul(self._scale, block, out=cg.rhs)
        cg.start()
        for _ in range(CG_ITERATIONS):
            cg.iterate()
        return self._scale * cg.x
