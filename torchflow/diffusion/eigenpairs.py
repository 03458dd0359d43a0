"""The lowest eigenpairs of a Laplacian: of small graphs directly, and otherwise by component."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchflow.diffusion.eigenpair_gradients import compute_differentials, compute_sqrt_mass
from torchflow.diffusion.eigensolver import BlockFunction, EigenOptions, Eigensolver
from torchflow.diffusion.normalized_laplacian import Normalization
from torchflow.diffusion.scaling import rescale_components
from torchflow.electrical.component_batches import create_component_batches
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arguments import require_single_weight_column
from torchflow.kernels import Segments
from torchflow.linalg import single_graph
from torchflow.linalg.dense_batches import PaddedBatch
from torchflow.linalg.small_constants import TIE_RTOL
from torchflow.linalg.small_eigenpairs import DenseLaplacians
from torchflow.linalg.small_graphs import GraphTensors, SmallGraphs, get_graph_tensors, is_certified
from torchflow.linalg.ties import argsort_with_ties
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import call_detached, is_autograd_active
from torchflow.validation import check_choice, check_count, check_seed, check_tolerance

MAX_PADDED_PAIRS = 2**20  # bounds k where graphs with fewer pairs are padded
TIE_ROUNDING_UNITS = 32  # rounding errors of the weights that may split a repeated eigenvalue


@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """The k lowest eigenpairs of a graph, or of each graph of a batch.

    A graph with fewer than k pairs has the values `inf` and the vectors 0 beyond those.

    Attributes:
        values: (k,), or (graphs, k), in ascending order. Each component has one that is 0, unless
            those were skipped.
        vectors: (n, k), orthonormal on each graph. Each lies on one component, and its largest
            entry is positive.
        residual: for each pair, an estimate of |v - λ L⁺v|, which bounds λ's relative error.
    """

    values: Tensor
    vectors: Tensor
    residual: Tensor

    def __repr__(self) -> str:
        max_error = float(self.residual.max()) if self.residual.numel() else 0.0
        return f"Eigenpairs(vectors={tuple(self.vectors.shape)}, residual={max_error:.1e})"


@entry_point
def lowest_eigenpairs(
    g: Any,
    k: int,
    *,
    weight: Any = None,
    normalization: Normalization = None,
    skip_null_space: bool = False,
    rtol: float = 1e-6,
    seed: int = 0,
    callback: Callback | None = None,
) -> Eigenpairs:
    """Return the k lowest eigenvalues of the Laplacian and their vectors.

    Both have first derivatives in the weights. At a repeated eigenvalue those are finite, and exact
    for the sum of its values and the projector on its vectors.

    Args:
        g: a `Graph`, or any input that converts to one.
        k: the number of eigenpairs of each graph, >= 1.
        weight: (m,) conductances that replace the graph's own. Default None.
        normalization: as in `heat_kernel`. For "random_walk" the vectors solve Lv = λDv, and are
            orthonormal under D. Default None.
        skip_null_space: whether to leave out the eigenvalue 0 of each component, isolated nodes
            included. k may then exceed the number of nodes. Default False.
        rtol: the largest `residual`. A vector's error is that over its eigenvalue's relative gap
            to the others, and an eigenvalue's is about the square. Default 1e-6.
        seed: the seed of the initial vectors. Default 0.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        `Eigenpairs` with `values`, `vectors` and `residual`.

    Raises:
        ConvergenceError: if a residual stays above `rtol`.

    >>> path = Graph.from_edges([0, 1], [1, 2])
    >>> lowest_eigenpairs(path, 2, skip_null_space=True).values.round(decimals=6)
    tensor([1., 3.], dtype=torch.float64)
    """
    check_choice(normalization, "normalization", get_args(Normalization)[0], optional=True)
    k, rtol, seed = check_count(k, "k", 1), check_tolerance(rtol, "rtol"), check_seed(seed)

    def create_options(num_nodes: int, is_batch: bool, dtype: torch.dtype) -> EigenOptions:
        if k > num_nodes and (k > MAX_PADDED_PAIRS or not (is_batch or skip_null_space)):
            raise InputError(f"k is {k}, but there are only {num_nodes} nodes and eigenvalues")
        epsilon = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        tie_rtol = max(TIE_RTOL, TIE_ROUNDING_UNITS * epsilon)
        return EigenOptions(k, normalization, bool(skip_null_space), rtol, seed, tie_rtol)

    if tensors := get_graph_tensors(g, weight):
        options = create_options(tensors.num_nodes, tensors.batch is not None, tensors.dtype)
        result = _decompose_single_graph(tensors, options)
        if result := result or _decompose_small_graphs(tensors, options):
            if callback:
                callback(Progress(1, 1.0))
            return result
    graph_input = require_single_weight_column(GraphInput.from_input(g, weight))
    graph, dtype = graph_input.graph, graph_input.get_result_dtype()
    options = create_options(graph.num_nodes, graph.batch is not None, dtype)
    result = _decompose_components(graph_input, options, callback)
    if not (result.residual <= rtol).all():
        raise ConvergenceError(f"the eigenpairs did not reach rtol={rtol:g}: {result}", result)
    return result


def _decompose_single_graph(tensors: GraphTensors, options: EigenOptions) -> Eigenpairs | None:
    """Return the pairs of one small connected graph on the CPU, or None."""
    first, is_normalized = int(options.skip_null_space), options.normalization is not None
    arrays = single_graph.compute_eigenpairs(
        tensors, first + options.k, is_normalized, options.rtol
    )
    if arrays is None:
        return None
    *pairs, sqrt_mass = arrays
    if options.normalization == "random_walk":
        pairs[1] /= sqrt_mass
    values, vectors, residual = (torch.from_numpy(each[..., first:].copy()) for each in pairs)
    return _pad_pairs(values, vectors, residual, options.k, tensors.dtype)


def _pad_pairs(
    values: Tensor, vectors: Tensor, residual: Tensor, k: int, dtype: torch.dtype
) -> Eigenpairs:
    if missing_count := k - vectors.shape[1]:
        values = pad(values, (0, missing_count), value=math.inf)
        vectors, residual = pad(vectors, (0, missing_count)), pad(residual, (0, missing_count))
    return Eigenpairs(values.to(dtype), vectors.to(dtype), residual)


def _decompose_small_graphs(tensors: GraphTensors, options: EigenOptions) -> Eigenpairs | None:
    """Return the pairs from one dense matrix for each graph, or None if that does not suit them."""
    if not (graphs := SmallGraphs.from_tensors(tensors)):
        return None
    edges, _, num_nodes, batch, num_graphs, are_arcs, dtype = tensors
    is_normalized, num_pairs = options.normalization is not None, min(options.k, graphs.width)
    adjacency, asymmetry = graphs.build_adjacency(has_loops=is_normalized)
    label = graphs.label_components(adjacency)
    laplacians = DenseLaplacians(adjacency, label, graphs.sizes, is_normalized, graphs.target)
    pairs = laplacians.compute_eigenpairs(num_pairs, options.skip_null_space)
    if not is_certified(pairs.errors, options.rtol, asymmetry):
        return None
    values, vectors, residual = pairs.values, graphs.unpad(pairs.vectors), pairs.errors

    weight, sqrt_mass = graphs.weight, None
    if is_tracked := is_autograd_active(weight):
        is_cut = graphs.mask_cut_edges(adjacency, label)
        weight = weight if is_cut is None else weight.masked_fill(is_cut, 0)
    if options.normalization == "random_walk" or (is_normalized and is_tracked):
        sqrt_mass = compute_sqrt_mass(edges, weight, num_nodes, are_arcs)
    if is_tracked:

        def apply_resolvents(block: Tensor) -> Tensor:
            padded = laplacians.apply_resolvents(graphs.pad(block), pairs.values, options.tie_rtol)
            return graphs.unpad(padded)

        value_terms, vector_terms = compute_differentials(
            edges, weight / 2 if are_arcs else weight, sqrt_mass, vectors, apply_resolvents
        )
        node_graphs = Segments(graphs.rank if batch is None else batch, num_graphs)
        values, vectors = values + node_graphs.sum(value_terms), vectors + vector_terms
    if sqrt_mass is not None and options.normalization == "random_walk":
        vectors = vectors / sqrt_mass
    if batch is None:
        values, residual = values[0], residual[0]
    return _pad_pairs(values, vectors, residual, options.k, dtype)


class _ComponentPairs:
    """The lowest positive pairs of each component, without gradients.

    Attributes:
        unit: the (n,) divisors of extreme weights, or None.
        graphs: the graph of each component.
        values, residual: (components, columns), and `vectors` (n, columns).
    """

    def __init__(
        self,
        graph: Graph,
        options: EigenOptions,
        callback: Callback | None,
        weight: Tensor,
        edges: Tensor,
        batch: Tensor,
    ) -> None:
        graph = graph if edges is graph.edges else graph.with_fields(edges=edges)  # in `torch.func`
        operator, self.unit = rescale_components(LaplacianOperator(graph, weight))
        self.components = components = operator.components
        self.graphs = Segments(components.max(batch), graph.num_graphs)
        null_count = self.graphs.broadcast(self.graphs.count_items())
        remaining_count = options.k - null_count * (not options.skip_null_space)
        num_columns = options.k - (not options.skip_null_space)
        self.values = operator.weight.new_full((components.size, num_columns), math.inf)
        self.residual = torch.zeros_like(self.values)
        self.vectors = self.values.new_zeros(graph.num_nodes, num_columns)
        self._resolvents: list[tuple[PaddedBatch, int, BlockFunction]] = []
        for component_batch in create_component_batches(operator, callback):
            padded = component_batch.padded
            count = min(int(remaining_count[padded.parts].max()), padded.width - 1)
            if count > 0:
                pairs, resolvents = Eigensolver(component_batch, options, count).compute_pairs()
                self.values[padded.parts, :count] = pairs.values
                self.residual[padded.parts, :count] = pairs.errors
                self.vectors[padded.nodes, :count] = pairs.vectors.flatten(0, 1)[padded.slots]
                self._resolvents.append((padded, count, resolvents))

    def apply_resolvents(self, block: Tensor) -> Tensor:
        """Return (N - λ)⁺ `block`, with the eigenvalue λ of each component and column."""
        result = torch.zeros_like(block)
        for padded, count, resolvents in self._resolvents:
            solution = resolvents(padded.pad(block[:, :count]).unflatten(0, (padded.count, -1)))
            result[padded.nodes, :count] = solution.flatten(0, 1)[padded.slots]
        return result


def _decompose_components(
    graph_input: GraphInput, options: EigenOptions, callback: Callback | None
) -> Eigenpairs:
    graph, weight, k = graph_input.graph, graph_input.weight.double(), options.k
    edges, dtype = graph.edges, graph_input.get_result_dtype()
    batch = edges.new_zeros(graph.num_nodes) if graph.batch is None else graph.batch
    pairs = call_detached(partial(_ComponentPairs, graph, options, callback), weight, edges, batch)
    components, graphs, unit = pairs.components, pairs.graphs, pairs.unit
    values, vectors, residual = pairs.values, pairs.vectors, pairs.residual

    weight, sqrt_mass = weight if unit is None else weight / unit[edges[0]], None
    if is_tracked := is_autograd_active(weight):
        weight = weight.masked_fill(torch.ne(*components.label[edges]), 0)
    if options.normalization is not None:
        sqrt_mass = compute_sqrt_mass(edges, weight, graph.num_nodes, are_arcs=False)
    if is_tracked:
        terms = compute_differentials(edges, weight, sqrt_mass, vectors, pairs.apply_resolvents)
        values, vectors = values + components.sum(terms[0]), vectors + terms[1]
    if not options.skip_null_space:
        null_vector = vectors.new_ones(len(vectors), 1) if sqrt_mass is None else sqrt_mass
        norms = components.broadcast(components.sum(null_vector.square()).sqrt())
        values, residual = pad(values, (1, 0)), pad(residual, (1, 0))
        vectors = torch.cat((null_vector / norms, vectors), 1)
    if sqrt_mass is not None and options.normalization == "random_walk":
        vectors = vectors / (sqrt_mass if unit is None else sqrt_mass * unit.sqrt()[:, None])
    is_finite = values.isfinite()
    if options.normalization is None and unit is not None:
        values = values * components.max(unit)[:, None]

    if components.size != 1 or graph.num_graphs != 1:
        rank = _rank_pairs(values.detach(), graphs)
        values, is_finite, residual = (
            _collect_pairs(each, rank, graphs, fill)
            for each, fill in ((values, math.inf), (is_finite, False), (residual, 0))
        )
        columns = rank.index_select(0, components.label)
        vectors = vectors.new_zeros(len(vectors), k + 1).scatter(1, columns, vectors)[:, :k]
    values = _sort_tied_values(values).to(dtype)
    if (is_finite & values.isinf()).any():
        raise InputError(f"an eigenvalue is too large for {dtype}; rescale the weights")
    if graph.batch is None:
        values, residual = values[0], residual[0]
    return Eigenpairs(values, vectors.to(dtype).contiguous(), residual)


def _rank_pairs(values: Tensor, graphs: Segments) -> Tensor:
    """Return the rank of each of the (components, k) `values` in its graph, or k if it is larger.

    Tied values follow the order of their components, which does not depend on rounding.
    """
    k, order = values.shape[1], argsort_with_ties(values.flatten(), TIE_RTOL)
    rank = torch.empty_like(order).index_copy_(0, order, graphs.select(order // k).rank_items())
    return rank.clamp_(max=k).view_as(values)


def _collect_pairs(table: Tensor, rank: Tensor, graphs: Segments, fill_value: float) -> Tensor:
    """Return the (graphs, k) entries of the (components, k) `table`, by their `rank`."""
    collected = table.new_full((graphs.size, table.shape[1] + 1), fill_value)
    return collected.index_put((graphs.label[:, None], rank), table)[:, :-1]


def _sort_tied_values(values: Tensor) -> Tensor:
    """Return `values`, which descend only by rounding, as ascending. Each keeps its gradient."""
    detached = values.detach()
    return values + (detached.cummax(1).values - detached).nan_to_num(0.0)
