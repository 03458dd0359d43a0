"""The largest entries of a diffusion's matrix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchflow.diffusion.normalized_laplacian import DiffusionNormalization
from torchflow.diffusion.walks import heat_kernel, pagerank
from torchflow.electrical.component_batches import ComponentBatch, create_component_batches
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arguments import require_single_weight_column
from torchflow.progress import Callback
from torchflow.torch_compat import call_with_checkpoint, create_sparse_coo
from torchflow.validation import check_count


@entry_point
def diffusion_matrix(
    g: Any,
    k: int,
    *,
    t: Any = None,
    restart: Any = None,
    weight: Any = None,
    normalization: DiffusionNormalization = "random_walk",
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return a sparse matrix whose column j has the k largest values of a diffusion from node j.

    Components diffuse simultaneously, so this takes as many columns as the largest one has nodes.
    They are computed in blocks, and the dense matrix is never stored.

    Args:
        g: a `Graph`, or any input that converts to one.
        k: the maximum number of entries in a column, >= 1.
        t: the time of `heat_kernel`. Default None: use `pagerank`.
        restart: the restart probability of `pagerank`, instead of `t`. Default None: 0.15.
        weight: (m,) conductances that replace the graph's own. Default None.
        normalization: as in `heat_kernel`. Default "random_walk".
        rtol: the relative error, as in `heat_kernel`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        A coalesced (n, n) COO tensor, differentiable in the weights and in `t` or `restart`. No
        entry joins two components, and none is 0.

    >>> diffusion_matrix(Graph.from_edges([0], [1], num_nodes=3), 1, restart=0.5).values()
    tensor([0.6667, 0.6667, 1.0000], dtype=torch.float64)
    """
    graph_input = require_single_weight_column(GraphInput.from_input(g, weight))
    k = check_count(k, "k", 1)
    if t is not None and restart is not None:
        raise InputError("pass t for the heat kernel or restart for PageRank, not both")
    diffuse = partial(pagerank, restart=0.15 if restart is None else restart)
    diffuse = partial(diffuse if t is None else partial(heat_kernel, t=t), rtol=rtol)
    diffuse = partial(diffuse, normalization=normalization)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight)

    # Isolated nodes keep their mass. Diffusing it checks the options on any graph.
    isolated = (operator.get_component_sizes() == 1).nonzero()[:, 0]
    no_edges = *operator.edges[:, :0], operator.weight[:0]
    edgeless = Graph.from_edges(*no_edges, num_nodes=len(isolated))
    isolated_values = diffuse(edgeless, operator.weight.new_ones(len(isolated)))
    if isolated_values.ndim != 1:
        raise InputError("a diffusion matrix takes one time or one restart, not a list")
    marker = isolated_values.sum() + operator.weight.sum()  # has a gradient if any input does
    indices, values = [isolated.expand(2, -1)], [isolated_values]
    for batch in create_component_batches(operator, callback):
        padded = batch.padded
        graph = batch.operator.graph.with_weight(batch.operator.weight)
        compute_top = partial(_compute_top_entries, partial(diffuse, graph), batch)
        offsets = torch.arange(0, padded.size, padded.width, device=isolated.device)[:, None, None]
        for sources in batch.iterate_column_ranges(padded.width):
            top_values, rows = call_with_checkpoint(compute_top, sources, k, like=marker)
            columns = torch.arange(sources.start, sources.stop, device=rows.device).expand_as(rows)
            is_positive = top_values > 0
            indices.append(
                padded.slot_nodes[(offsets + torch.stack((rows, columns)))[:, is_positive]]
            )
            values.append(top_values[is_positive])
    index = torch.cat(indices, 1)
    entries = torch.cat(values).to(graph_input.get_result_dtype(t, restart))
    order = (index[0] * operator.num_nodes + index[1]).argsort()
    return _SparseFunction.apply(index[:, order], entries[order], operator.num_nodes)


def _compute_top_entries(
    diffuse: Any, batch: ComponentBatch, sources: range, k: int
) -> tuple[Tensor, Tensor]:
    """Return the (count, k, columns) top values and their rows, for a range of source slots."""
    padded = batch.padded
    seeds = batch.parent.weight.new_zeros(padded.count, padded.width, len(sources))
    columns = slice(sources.start, sources.stop)
    seeds[:, columns] = padded.node_mask[:, columns].diag_embed()
    values, rows = diffuse(seeds.flatten(0, 1)).view_as(seeds).topk(min(k, padded.width), 1)
    return values, rows


class _SparseFunction(torch.autograd.Function):
    """`sparse_coo_tensor` of sorted entries. Torch's own has second derivatives of 0."""

    @staticmethod
    def forward(index: Tensor, values: Tensor, size: int) -> Tensor:
        return create_sparse_coo(index, values, (size, size), coalesced=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        if not gradient.is_sparse:
            return None, gradient[index[0], index[1]], None
        gradient = gradient.coalesce()
        keys, gradient_keys = (u * len(gradient) + v for u, v in (index, gradient.indices()))
        entry = torch.searchsorted(keys, gradient_keys).clamp(max=len(keys) - 1)
        values = gradient.values() * (keys[entry] == gradient_keys)
        return None, values.new_zeros(len(keys)).index_add(0, entry, values), None
