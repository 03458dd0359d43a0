"""Layers with the call signature of PyG's. Gradients reach `edge_weight` too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchflow.diffusion import heat_kernel
from torchflow.diffusion.directed import Arcs
from torchflow.diffusion.normalized_laplacian import DiffusionNormalization, WalkNormalization
from torchflow.diffusion.walks import compute_pagerank
from torchflow.electrical import harmonic
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.batch import GraphBatch
from torchflow.graph.converters import is_sparse
from torchflow.graph.tensors import as_nodes, as_tensor
from torchflow.validation import check_choice, check_count, check_positive, check_tolerance


class _Diffusion(nn.Module):
    """A diffusion with one parameter, which is stored in an unconstrained encoding."""

    def __init__(self, normalization: DiffusionNormalization, rtol: float) -> None:
        super().__init__()
        check_choice(normalization, "normalization", WalkNormalization, optional=True)
        self.normalization, self.rtol = normalization, check_tolerance(rtol, "rtol")

    def _register_encoded(
        self, name: str, encoded: Tensor, channels: int | None, learn: bool
    ) -> None:
        if channels is not None:
            encoded = encoded[:, None].repeat(1, check_count(channels, "channels", 1))
        self._encoded_name, self._initial_values = name, encoded.tolist()
        setattr(self, name, (nn.Parameter if learn else nn.Buffer)(encoded))

    def reset_parameters(self) -> None:
        """Restore the values that the layer was constructed with."""
        encoded = getattr(self, self._encoded_name)
        with torch.no_grad():
            encoded.copy_(encoded.new_tensor(self._initial_values))

    def extra_repr(self) -> str:
        shape = tuple(getattr(self, self._encoded_name).shape)
        return f"{self._encoded_name}={shape}, normalization={self.normalization!r}"

    @entry_point
    def _diffuse_heads(
        self,
        diffuse: Callable[[Any, Tensor, Tensor], Tensor],
        parameters: Tensor,
        x: Tensor,
        edge_index: Any,
        edge_weight: Tensor | None,
    ) -> Tensor:
        """Return `diffuse(arcs, x, parameters)` for each head, concatenated by parameter."""
        edge_index, weight = _read_adjacency(edge_index, edge_weight, len(x))
        head_count, channel_count = 1 if weight is None else weight.shape[1], x.shape[1:].numel()
        if channel_count % head_count or (x.ndim > 2 and head_count not in (1, x.shape[1])):
            raise InputError(
                f"edge_weight has {head_count} heads, and x has shape {tuple(x.shape)}; x must be "
                f"(n, {head_count} * c) or (n, {head_count}, c)"
            )
        if parameters.ndim == 2 and parameters.shape[1] != channel_count:
            raise InputError(
                f"x has {channel_count} channels over all heads, not channels={parameters.shape[1]}"
            )
        heads = x.reshape(len(x), head_count, channel_count // head_count)
        if parameters.ndim == 2 and weight is not None and head_count > 1:
            parts = zip(weight.T, heads.unbind(1), parameters.chunk(head_count, 1), strict=True)
            results = [diffuse(Arcs(edge_index, w, len(x)), *rest) for w, *rest in parts]
            result = torch.stack(results, 1)
        else:
            arcs = _copy_arcs(edge_index, weight, len(x))
            result = diffuse(arcs, heads.movedim(1, 0).flatten(0, 1), parameters)
            result = result.unflatten(1, (head_count, len(x)))
        if x.ndim > 2:  # the heads keep their axis
            result = result.permute(2, 1, 3, 0).reshape(*x.shape, len(parameters))
            return result.mT.flatten(-2)
        return result.permute(2, 0, 1, 3).flatten(1)


class HeatDiffusion(_Diffusion):
    """Apply `heat_kernel` to node features.

    Args:
        t: a positive time, or p of them. Default 1.
        channels: the number of features, to give each its own p times. Default None.
        learn: whether the logarithms of the times are a parameter. Default False.
        normalization: as in `heat_kernel`. Default "symmetric".
        rtol: the relative error, as in `heat_kernel`. Default 1e-6.
    """

    log_t: Tensor

    def __init__(
        self,
        t: float | Sequence[float] = 1.0,
        *,
        channels: int | None = None,
        learn: bool = False,
        normalization: DiffusionNormalization = "symmetric",
        rtol: float = 1e-6,
    ) -> None:
        super().__init__(normalization, rtol)
        self._register_encoded(
            "log_t", _encode_parameter(t, "t", check_positive, torch.log), channels, learn
        )

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        """Return the diffused features, concatenated by time along the last axis.

        Args:
            x: (n, c) or (n, heads, c) features.
            edge_index: (2, a) arcs, or a transposed sparse adjacency matrix, such as `adj_t`.
            edge_weight: (a,) weights of the arcs, or (a, heads) for equal groups of the features.
                Opposite arcs must agree. Default None: ones.
        """

        def diffuse_block(arcs: Arcs, x: Tensor, t: Tensor) -> Tensor:
            return heat_kernel(arcs, x, t, normalization=self.normalization, rtol=self.rtol)

        return self._diffuse_heads(diffuse_block, self.log_t.exp(), x, edge_index, edge_weight)


class PageRankDiffusion(_Diffusion):
    """Apply `pagerank` to node features, which is the limit of `APPNP` without added loops.

    As there, arcs have a direction, and a node that no arc enters gets `restart * x`. With
    `normalization=None`, opposite arcs must agree, and an isolated node keeps its value.

    Args:
        restart: a probability in (0, 1), or p of them. Default 0.15.
        channels: the number of features, to give each its own p restarts. Default None.
        learn: whether their logits are a parameter. Default False.
        normalization: as in `pagerank`. Default "symmetric".
        rtol: the relative error, as in `heat_kernel`. Default 1e-6.
    """

    restart_logit: Tensor

    def __init__(
        self,
        restart: float | Sequence[float] = 0.15,
        *,
        channels: int | None = None,
        learn: bool = False,
        normalization: DiffusionNormalization = "symmetric",
        rtol: float = 1e-6,
    ) -> None:
        super().__init__(normalization, rtol)
        logits = _encode_parameter(restart, "restart", check_tolerance, torch.logit)
        self._register_encoded("restart_logit", logits, channels, learn)

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        """Return the diffused features, concatenated by restart along the last axis.

        Args:
            x: (n, c) or (n, heads, c) features.
            edge_index: (2, a) arcs, or a transposed sparse adjacency matrix, such as `adj_t`.
            edge_weight: (a,) weights of the arcs, or (a, heads) for equal groups of the features.
                Default None: ones.
        """

        def diffuse_block(arcs: Arcs, x: Tensor, restart: Tensor) -> Tensor:
            graph_input = GraphInput.from_input(arcs, directed=self.normalization is not None)
            options = self.normalization, self.rtol
            return compute_pagerank(graph_input, x, restart, *options, drops_mass=True)

        restart = self.restart_logit.sigmoid()
        return self._diffuse_heads(diffuse_block, restart, x, edge_index, edge_weight)


class HarmonicPropagation(nn.Module):
    """Propagate labels to convergence with `harmonic`.

    Args:
        num_classes: the number of classes. Default None: up to the highest that `mask` selects.
        rtol: the relative tolerance, as in `solve`. Default 1e-6.
    """

    def __init__(self, num_classes: int | None = None, *, rtol: float = 1e-6) -> None:
        super().__init__()
        if num_classes is not None:
            num_classes = check_count(num_classes, "num_classes", 1)
        self.num_classes, self.rtol = num_classes, check_tolerance(rtol, "rtol")

    def reset_parameters(self) -> None:
        """Do nothing, since the layer has no parameters."""

    @entry_point
    def forward(
        self, y: Tensor, edge_index: Any, mask: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Return (n, classes) probabilities or (n, c) values; 0 on unlabelled components.

        Args:
            y: (n,) class indices or (n, c) floats. Rows outside `mask` are not read.
            edge_index: (2, a) arcs, or a sparse adjacency matrix, such as `adj_t`.
            mask: the fixed nodes, as an (n,) boolean mask or as indices.
            edge_weight: (a,) weights of the arcs, or (a, heads), which makes the result
                (n, heads, ...). Opposite arcs must agree. Default None: ones.
        """
        node_count, values = len(y), y[mask]
        edge_index, weight = _read_adjacency(edge_index, edge_weight, node_count)
        if not y.is_floating_point():
            values = nn.functional.one_hot(values.long().flatten(), self.num_classes or -1)
        arcs = _copy_arcs(edge_index, weight, node_count)
        if weight is None or weight.shape[1] == 1:
            return harmonic(arcs, mask, values, rtol=self.rtol)
        copies = torch.arange(arcs.num_nodes, device=y.device).view(weight.shape[1], node_count)
        values = torch.cat([values] * len(copies))
        result = harmonic(arcs, copies[:, mask].flatten(), values, rtol=self.rtol)
        return result.unflatten(0, copies.shape).movedim(0, 1)


def _encode_parameter(
    value: Any, name: str, check: Callable[[Any, str], float], encode: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `encode` of one checked number or several, as a vector."""
    device = value.device if isinstance(value, Tensor) else torch.device("cpu")
    for number in as_tensor(value, name, device).flatten().tolist():
        check(number, name)
    encoded = encode(torch.as_tensor(value).detach()).flatten()
    if not encoded.isfinite().all():
        raise InputError(f"{name}={value!r} rounds to an end of its range in {encoded.dtype}")
    return encoded


def _read_adjacency(
    adjacency: Any, edge_weight: Any, node_count: int
) -> tuple[Tensor, Tensor | None]:
    """Return the (2, a) arcs and their (a, heads) weights, if they have any."""
    if is_sparse(adjacency):
        if edge_weight is not None:
            raise InputError("a sparse matrix holds its own weights; pass no edge_weight with it")
        adjacency, edge_weight = _list_transposed_entries(adjacency, node_count)
    device = adjacency.device if isinstance(adjacency, Tensor) else torch.device("cpu")
    edge_index = as_nodes(adjacency, "edge_index", device)
    if edge_weight is None:
        return edge_index, None
    weight = as_tensor(edge_weight, "edge_weight", device)
    weight = weight.expand(edge_index.shape[-1]) if weight.ndim == 0 else weight
    weight = weight[:, None] if weight.ndim == 1 else weight
    if weight.ndim != 2 or len(weight) != edge_index.shape[-1] or not weight.shape[1]:
        raise InputError(
            f"edge_weight has shape {tuple(weight.shape)}; it needs one row per arc, "
            f"({edge_index.shape[-1]},) or ({edge_index.shape[-1]}, heads)"
        )
    return edge_index, weight


def _list_transposed_entries(matrix: Any, node_count: int) -> tuple[Tensor, Tensor | None]:
    """Return the arcs and weights of PyG's `adj_t`, whose row v has the arcs that enter v."""
    if isinstance(matrix, Tensor):
        shape, entries = matrix.shape[:2], matrix.to_sparse_coo().coalesce()
        (heads, tails), weight = entries.indices(), entries.values()
    else:
        shape, (heads, tails, weight) = matrix.sparse_sizes(), matrix.coo()
    if tuple(shape) != (node_count, node_count):
        raise InputError(f"the matrix has shape {tuple(shape)}, but there are {node_count} nodes")
    return torch.stack((tails, heads)), weight


def _copy_arcs(edge_index: Tensor, weight: Tensor | None, node_count: int) -> Arcs:
    """Return one copy of the graph for each head."""
    if weight is None or weight.shape[1] == 1:
        return Arcs(edge_index, None if weight is None else weight[:, 0], node_count)
    graph = GraphInput.from_input(Arcs(edge_index, None, node_count), directed=True).graph
    batch = GraphBatch(graph, weight.shape[1])
    return Arcs(batch.edges, batch.stack(weight), batch.num_nodes)
