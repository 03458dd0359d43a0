"""Small components, as a batch of dense matrices."""

import math

import torch
from torch import Tensor

from torchflow.graph import Graph
from torchflow.sparsifiers.forest import find_min_forest
from torchflow.sparsifiers.pencil import NUM_PROBES, Pencil, ProbeSolver

BAND_RATIO = 1e-9  # weights within this ratio can share one matrix of node potentials
EIGENVALUE_RTOL = 1e-9  # round-off, relative to the largest eigenvalue


class DensePencil(Pencil):
    """Component c has the nodes from c · `width` on, padded to `width` by isolated nodes.

    A vector is given by its potential differences along a maximum spanning tree, each scaled by the
    weight of its fundamental cut. In that basis L is well conditioned at any weight ratio, and no
    entry suffers cancellation. Whitening by its Cholesky factor then turns L into the identity.

    Attributes:
        is_tree_edge: (components, width) the coordinates that are not padding. The others stay 0.
    """

    def __init__(self, graph: Graph, rank: Tensor) -> None:
        self.width = width = graph.num_nodes // len(rank)
        nodes = torch.arange(graph.num_nodes, device=graph.device)
        super().__init__(graph, nodes // width, rank)
        self.is_tree_edge = mask = (nodes[:width] > 0) & (nodes[:width] <= rank[:, None])
        self._local_edges = graph.edges % width

        tree = find_min_forest(graph, -graph.weight).nonzero()[:, 0]
        components, (u, v) = self.edges.select(tree), self._local_edges[:, tree]
        c, index = components.label, components.rank_items() + 1
        padding = (~mask).double().diag_embed()
        incidence = padding.clone()
        incidence[c, index, u], incidence[c, index, v] = 1, -1
        # subtree[c, i, t] is 1 if tree edge t lies between node i and the root.
        self._subtree = torch.linalg.inv(incidence).abs_().mul_(mask[:, None])
        # is_nested[c, s, t] says whether the subtree of s lies within that of t.
        self._is_nested = torch.zeros_like(padding, dtype=torch.bool)
        self._is_nested[c, index] = self._subtree[c, u] + self._subtree[c, v] > 0
        self._tree_weight = padding.new_zeros(mask.shape).index_put_((c, index), graph.weight[tree])
        self.is_solvable = bool(graph.weight[tree].min() > BAND_RATIO**2)

        laplacian = self._build_tree_laplacian(graph.weight)
        scale = laplacian.diagonal(dim1=1, dim2=2).rsqrt().masked_fill(~mask, 0)
        factor = torch.linalg.cholesky(laplacian * scale[:, None] * scale[:, :, None] + padding)
        self._whitener = torch.linalg.solve_triangular(factor, scale.diag_embed(), upper=False)

    def get_edge_vectors(self, edge: Tensor) -> Tensor:
        """Return the whitened v_e = √w_e b_e of (components, p) edges, with a new last axis."""
        (u, v), paths = self.graph.edges[:, edge], self._subtree.flatten(0, 1)
        return (paths[u] - paths[v]).mul_(self.graph.weight[edge, None].sqrt()) @ self._whitener.mT

    def compute_squared_norms(self, block: Tensor) -> Tensor:
        """Return |v_eᵀ Z|² for each edge, given the whitened (components, width, k) `block` Z."""
        weight, tree = self.graph.weight, self._tree_weight
        c, (u, v) = self.edges.label, self._local_edges
        norms, ceiling, differences = torch.zeros_like(weight), math.inf, self._whitener.mT @ block
        while top := float(tree.masked_fill(tree >= ceiling, 0).max()):
            # An edge's tree path has no lighter edge, whose large difference would dominate.
            floor = top * BAND_RATIO
            x = self._subtree @ (differences * (tree >= floor)[:, :, None] * math.sqrt(top))
            gram = x @ x.mT
            square = gram[c, u, u] + gram[c, v, v] - 2 * gram[c, u, v]
            norms, ceiling = torch.where(weight < ceiling, weight / top * square, norms), floor
        return norms.clamp_min_(0)

    def bound_spectrum(self, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        change = self._build_tree_laplacian(weight - self.graph.weight)
        change = self._whitener @ change @ self._whitener.mT
        # A diagonal entry lies within the spectrum, so padding with one adds no extreme.
        padding = (~self.is_tree_edge * change[:, 1, 1:2]).diag_embed()
        values = torch.linalg.eigvalsh(change + padding)
        margin = EIGENVALUE_RTOL * values.abs().amax(1)
        return values[:, 0] - margin, values[:, -1] + margin

    def compute_leverage(self) -> Tensor:
        return self.compute_squared_norms(self.is_tree_edge.double().diag_embed())

    def get_probe_solver(self) -> ProbeSolver:
        return _DenseSolver(self._subtree, self._whitener)

    def _build_tree_laplacian(self, weight: Tensor) -> Tensor:
        """Return at (s, t) the weight that crosses both cuts, negated unless they are nested."""
        subtree, c, (u, v) = self._subtree, self.edges.label, self._local_edges
        adjacency, is_nested = torch.zeros_like(subtree), self._is_nested
        adjacency[c, u, v] = adjacency[c, v, u] = weight
        incident = subtree.mT @ adjacency
        inward, outward = incident @ subtree, incident @ (1 - subtree)
        matrix = torch.where(is_nested, outward, torch.where(is_nested.mT, outward.mT, -inward))
        return matrix * self.is_tree_edge[:, None] * self.is_tree_edge[:, :, None]


class _DenseSolver:
    """Solves in the tree basis of a `DensePencil`."""

    def __init__(self, subtree: Tensor, whitener: Tensor) -> None:
        self._subtree, self._whitener = subtree, whitener
        self.b, self.x = subtree.new_empty(2, subtree.shape[:2].numel(), NUM_PROBES)

    def solve(self, *, verify: bool) -> None:
        b, x = (block.view(len(self._subtree), -1, NUM_PROBES) for block in (self.b, self.x))
        whitened = self._whitener @ (self._subtree.mT @ b)
        torch.bmm(self._subtree, self._whitener.mT @ whitened, out=x)
