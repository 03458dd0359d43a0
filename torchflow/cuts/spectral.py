"""The primal-dual method of Orecchia, Sachdeva and Vishnoi (arXiv 1111.1491), and its sweep cuts.

The primal step embeds the graph by regularising the second eigenvector of L + diag(β μ), where μ is
the node weights. The dual step increases the penalty β on nodes whose embedding norm no balanced
cut attains. So small, weakly connected sets no longer dominate the embedding, and β becomes a
certificate.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.online import Entropy, PNorm, Simplex, Spectral, SquareRoot

Walk = Literal["heat", "lazy", "pagerank"]
LAZY_STEPS = 8
TEMPERATURE, STEP_SIZE = 0.5, 0.5
CUTS_PER_ROUND = 4
MAX_BATCH_SIZE = 1024  # graphs
MIN_RELATIVE_WEIGHT = 1e-6  # of the mean node weight; the pencil needs positive node weights

# Each regulariser, and the η at which its weights decay to about 1/e over a unit of eigenvalue.
REGULARIZERS = {
    "heat": (Entropy, 1.0),
    "lazy": (lambda simplex: PNorm(simplex, 1 + 1 / LAZY_STEPS), float(LAZY_STEPS)),
    "pagerank": (SquareRoot, 2.0),
}


@dataclass(frozen=True, eq=False)
class SubspacePencil:
    """The pencil (L, diag(μ)) on a subspace of vectors of mean zero, for each of b graphs.

    Attributes:
        node_weight: (b, n) μ, which is 0 on the nodes that pad a graph to n.
        basis: (b, n, r) orthonormal columns √μ x.
        laplacian: (b, r, r) the form xᵀ L x in that basis.
    """

    node_weight: Tensor
    basis: Tensor
    laplacian: Tensor

    @classmethod
    def from_problem(cls, problem: BisectionProblem) -> Self:
        """Return the pencil on each graph's whole space. Padding gets the largest eigenvalues."""
        matrix, index, graphs = problem.adjacency, problem.local_index, problem.graphs
        width = max(2, int(problem.node_counts.max()))
        node_weight = problem.node_weight.new_zeros(graphs.size, width)
        node_weight.index_put_((graphs.label, index), problem.node_weight)
        ratio, scale = problem.degree / problem.node_weight, problem.node_weight.rsqrt()
        padding = graphs.max(ratio).mul_(8).clamp_min_(torch.finfo(ratio.dtype).tiny)
        diagonal = padding[:, None].repeat(1, width).index_put_((graphs.label, index), ratio)
        rows, columns = matrix.rows, matrix.indices
        values = -matrix.values * scale[rows] * scale[columns]
        entries = graphs.label[rows], index[rows], index[columns]
        laplacian = diagonal.diag_embed().index_put_(entries, values, accumulate=True)
        # The Householder reflection of √μ to the first axis maps the others to its complement.
        normal = torch.nn.functional.normalize(node_weight.sqrt(), eps=0.0)
        normal[:, 0] += 1
        basis = normal[:, :, None] * (normal[:, None, 1:] / -normal[:, None, :1])
        basis.diagonal(-1, 1, 2).add_(1)
        return cls(node_weight, basis, basis.mT @ laplacian @ basis)

    @classmethod
    def from_span(cls, problem: BisectionProblem, block: Tensor) -> Self:
        """Return the pencil of one graph on the span of the centred (n, r) columns √μ x."""
        scale = problem.node_weight.sqrt()[:, None]
        basis = torch.linalg.qr(torch.cat([scale, block], 1)).Q[:, 1:]
        x = basis / scale
        laplacian = x.T @ (problem.degree[:, None] * x - problem.multiply_block(x))
        return cls(problem.node_weight[None], basis[None], laplacian[None])


class PenaltyOptimizer:
    """Sign ascent (Rprop) on the regularised dual, for the penalties β of b graphs.

    Each node's step size starts at `step` (b,). It grows while the sign of the node's gradient
    stays the same, and shrinks when it changes.
    """

    def __init__(
        self, problem: BisectionProblem, pencil: SubspacePencil, step: Tensor, walk: Walk
    ) -> None:
        # No node of a balanced cut has a larger fraction of the variance than this.
        minimum, weight = problem.min_side_weight.amin(1), pencil.node_weight
        self._max_variance = weight * ((1 - minimum / problem.total_weight) / minimum)[:, None]
        self.penalty = torch.zeros_like(weight)
        self._step, self._direction = step[:, None].expand_as(weight), torch.zeros_like(weight)
        self._regularizer, self._eta = REGULARIZERS[walk]

    def compute_embedding(
        self, pencil: SubspacePencil, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (b, n, r) embedding R and the (b,) least eigenvalue of M = L + diag(β μ).

        R Rᵀ is the density matrix of follow-the-regularised-leader: for the heat kernel it is
        exp(-M / temperature) at trace 1. `temperature` is (b,).
        """
        basis = pencil.basis
        loss = torch.baddbmm(pencil.laplacian, basis.mT, self.penalty[..., None] * basis)
        regularizer = Spectral(self._regularizer(Simplex(loss.shape[1])))
        weights, vectors = regularizer.factors(loss.permute(1, 2, 0), self._eta * temperature)
        vectors = vectors.permute(2, 0, 1)
        eigenvalue = (vectors[..., :1].mT @ loss @ vectors[..., :1]).flatten()
        return basis @ (vectors * weights.T.sqrt()[:, None]), eigenvalue

    def update_penalty(self, embedding: Tensor) -> None:
        """Increase the penalty of nodes with too much variance, and decrease that of the others."""
        direction = (embedding.square().sum(2) > self._max_variance) * 2.0 - 1
        direction *= (self.penalty > 0) | (direction > 0)
        agreement = direction * self._direction
        self._step = self._step * torch.where(agreement < 0, 0.5, 1 + 0.2 * agreement)
        self.penalty = torch.addcmul(self.penalty, self._step, direction).clamp_min_(0)
        self._direction = direction * (agreement >= 0)


def find_spectral_cuts(
    problem: BisectionProblem, walk: Walk, generator: torch.Generator, num_rounds: int = 2
) -> Tensor:
    """Return the sides of `CUTS_PER_ROUND` sweep cuts from each round, on small graphs."""
    if problem.graphs.size > MAX_BATCH_SIZE:
        index = torch.arange(problem.graphs.size, device=problem.node_weight.device)
        chunks = map(problem.select_graphs, index.split(MAX_BATCH_SIZE))
        return torch.cat([find_spectral_cuts(each, walk, generator, num_rounds) for each in chunks])
    problem = clamp_node_weights(problem)
    pencil = SubspacePencil.from_problem(problem)
    noise = pencil.basis.new_empty(problem.graphs.size, pencil.basis.shape[2], CUTS_PER_ROUND)
    # The third eigenvalue sets the temperature, so that two outliers below it have no effect.
    eigenvalues = torch.linalg.eigvalsh(pencil.laplacian)
    scale = eigenvalues.gather(1, (problem.node_counts[:, None] - 2).clamp_(0, 2))[:, 0]
    scale = scale.maximum(1e-6 * eigenvalues[:, -1]).clamp_min_(1e-200)
    optimizer, sketches = PenaltyOptimizer(problem, pencil, STEP_SIZE * scale, walk), []
    for _ in range(num_rounds):
        embedding = optimizer.compute_embedding(pencil, TEMPERATURE * scale)[0]
        sketches.append(embedding @ noise.normal_(generator=generator))
        optimizer.update_penalty(embedding)
    values = torch.cat(sketches, 2)[problem.graphs.label, problem.local_index]
    return _find_sweep_cuts(problem, values * problem.node_weight.rsqrt()[:, None])


def _find_sweep_cuts(problem: BisectionProblem, values: Tensor) -> Tensor:
    """Return the sides of each graph's cheapest threshold cut of each column of `values`."""
    matrix, graphs, order = problem.adjacency, problem.graphs, problem.sort_nodes(values)
    index = torch.arange(problem.num_nodes, device=values.device)[:, None].expand_as(order)
    rank = torch.empty_like(order).scatter_(0, order, index)
    # An edge enters the cut with its earlier endpoint, and leaves it with the later one.
    sign = (rank.index_select(0, matrix.indices) - rank.index_select(0, matrix.rows)).sign_()
    change = torch.zeros_like(values).index_add_(0, matrix.rows, sign * matrix.values[:, None])
    cut_weight = problem.compute_prefix_sums(change.gather(0, order)).clamp_min_(0)
    side_weight = problem.compute_prefix_sums(problem.node_weight[order])
    cost = problem.compute_cost(cut_weight, side_weight, graphs.label)
    return rank <= problem.broadcast_argmin(cost)


def clamp_node_weights(problem: BisectionProblem) -> BisectionProblem:
    """Return `problem` with node weights of at least `MIN_RELATIVE_WEIGHT` times their mean."""
    floor = MIN_RELATIVE_WEIGHT * problem.total_weight / problem.node_counts + 1e-100
    node_weight = problem.node_weight.maximum(problem.graphs.broadcast(floor))
    return replace(problem, node_weight=node_weight)
