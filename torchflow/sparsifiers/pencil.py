"""The pencil (L', L), whose eigenvalues measure how well L' approximates L."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchflow.graph import Graph
from torchflow.kernels import Backend, Laplacian, Segments, select_backend
from torchflow.kernels.incidence import apply_incidence_transpose
from torchflow.sparsifiers.degrees import compute_degrees

NUM_PROBES = 16  # the columns of a block solve
Reporter = Callable[[float], None]  # receives the completed fraction of the work


class Candidate(NamedTuple):
    """A sparsifier: the factor on each edge's weight, and the measured eps of each component."""

    factor: Tensor
    eps: Tensor

    def replace_components(self, other: "Candidate", mask: Tensor, edges: Segments) -> "Candidate":
        """Return this candidate, with `other` on the components in `mask`."""
        factor = torch.where(edges.broadcast(mask), other.factor, self.factor)
        return Candidate(factor, torch.where(mask, other.eps, self.eps))


class ProbeSolver(Protocol):
    """Writes the potentials for the currents `b` to `x`."""

    b: Tensor
    x: Tensor

    def solve(self, *, verify: bool) -> None:
        """Without `verify`, it may assume that the effort of earlier solves suffices."""


class Pencil(ABC):
    """Some components of a graph, with Laplacian L, against which other weights are measured.

    Attributes:
        graph: their float64 weights, up to about 1. It has no self-loops and no parallel edges.
        nodes, edges: the component of each node and of each edge.
        rank: the number of edges in a spanning tree of each component.
        edge_counts: the number of edges of each component.
        is_solvable: whether float64 potentials can resolve all the weights, for the probes.
    """

    is_solvable = True

    def __init__(self, graph: Graph, component: Tensor, rank: Tensor) -> None:
        self.graph, self.rank, self.nodes = graph, rank, Segments(component, len(rank))
        self.edges = self.nodes.select(graph.edges[0])
        self.edge_counts = self.edges.count_items()

    def select_backend(self, num_columns: int = 1) -> Backend:
        """Return the backend for products with blocks of `num_columns`."""
        return select_backend(self.graph.device, self.graph.edges.numel() * (1 + num_columns // 8))

    @cached_property
    def degree(self) -> Tensor:
        return compute_degrees(self.graph.edges, self.graph.weight, self.graph.num_nodes)

    @cached_property
    def root_weight(self) -> Tensor:
        return self.graph.weight.sqrt()

    @abstractmethod
    def bound_spectrum(self, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return (low, high) for each component, with low L ⪯ L(weight) - L ⪯ high L."""

    @abstractmethod
    def compute_leverage(self) -> Tensor:
        """Return each edge's weight times its effective resistance, or an estimate of that."""

    @abstractmethod
    def get_probe_solver(self) -> ProbeSolver:
        """Return a solver of low accuracy for blocks of `NUM_PROBES` columns."""

    def bound_error(self, weight: Tensor, generator: torch.Generator) -> Tensor:
        """Return an upper bound on each component's eps, for L(weight) without rescaling."""
        low, high = self.bound_spectrum(weight, generator)
        return torch.maximum(high, -low.clamp_min(-1))

    def evaluate_factors(self, factor: Tensor, generator: torch.Generator) -> Candidate:
        """Scale each component so that its spectrum is centred on 1, and bound its eps."""
        low, high = self.bound_spectrum(self.graph.weight * factor, generator)
        low = low.clamp_min(-1)
        center = 1 + (low + high) / 2
        return Candidate(factor / self.edges.broadcast(center), (high - low) / 2 / center)

    def sample_currents(self, num_columns: int, generator: torch.Generator) -> Tensor:
        """Return Gaussian currents of covariance L, whose potentials are isotropic in energy."""
        graph, shape = self.graph, (self.graph.num_edges, num_columns)
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=graph.device)
        flow = self.root_weight[:, None] * noise
        return apply_incidence_transpose(graph.edges, flow, graph.num_nodes)


def create_laplacian(graph: Graph, weight: Tensor) -> Laplacian:
    """Return L(weight), for float64 `weight` of any sign on the edges of `graph`."""
    pattern = graph.pattern
    values = select_backend(graph.device, len(pattern.edge)).gather_values(weight, pattern.edge)
    return Laplacian(pattern.with_values(values), values.new_zeros(graph.num_nodes))
