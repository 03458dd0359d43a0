"""The graph of the cells of an image, or of a batch of images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import select_target
from torchflow.errors import InputError
from torchflow.graph.derived import DerivedWeight
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import (
    allocate_tensor,
    as_tensor,
    as_weight,
    convert_weight,
    infer_device,
)
from torchflow.kernels import Segments
from torchflow.validation import check_choice, check_count

CellValues = Literal["intensity", "conductance", "resistance"] | Callable[[Tensor, Tensor], Tensor]
Average = Literal["resistance", "conductance"]

_NEIGHBOR_OFFSETS: dict[tuple[int, int], list[tuple[int, ...]]] = {
    (2, 4): [(0, 1), (1, 0)],
    (2, 8): [(0, 1), (1, -1), (1, 0), (1, 1)],
    (3, 6): [(0, 0, 1), (0, 1, 0), (1, 0, 0)],
}
_MIN_INTENSITY_WEIGHT = 1e-6  # keeps the graph connected
_CHUNK_CELLS = 2**16


def convert_grid_to_edges(
    image: Any,
    mask: Any,
    neighbors: int | None,
    values: CellValues,
    average: Average | None,
    channel_axis: int | None,
    batch_axis: int | None,
) -> EdgeList:
    """See `Graph.from_grid`."""
    _check_weight_rule(values, average)
    device = infer_device(image, mask)
    default_dtype = None if isinstance(image, Tensor) else torch.float64
    cells = is_masked = None
    if isinstance(image, tuple) and all(hasattr(size, "__index__") for size in image):
        image_shape = tuple(check_count(int(size), "a grid size") for size in image)
        check_count(math.prod(image_shape), "the number of cells")
        channel_axis = None
    else:
        if np.ma.isMaskedArray(image):
            is_masked = as_tensor(np.ma.getmaskarray(image), "image.mask", device)
            image = image.data
        cells = as_tensor(image, "image", device)
        image_shape = tuple(cells.shape)
    layout = _Layout.from_axes(image_shape, channel_axis, batch_axis)
    offsets = _get_neighbor_offsets(layout.grid_shape, neighbors)
    mask = layout.convert_mask(mask, device)
    if is_masked is not None:
        is_masked = layout.permute_axes(is_masked)
        mask = mask & ~(is_masked if channel_axis is None else is_masked.any(-1))

    template = _Template.from_mask(mask, offsets)
    edge_list = template.repeat_graph(layout, default_dtype)
    if cells is None:
        return edge_list
    combine: Callable[[Tensor], Tensor]
    if callable(values):
        combine = partial(_apply_function, values, template)
    elif values == "intensity":
        combine = partial(_compute_similarity, template)
    else:
        combine = partial(_compute_mean_conductance, values, average or "resistance", template)
    compute = partial(_compute_weight, layout, template, combine, edge_list.float_dtype)
    if not isinstance(image, Tensor) and not callable(values):
        return edge_list.with_weight(compute(cells))
    weight = DerivedWeight(compute, image if isinstance(image, Tensor) else cells.clone())
    weight.compute_value()  # raises now if the image is invalid
    return edge_list.with_fields(weight=weight, weighted=True)


@dataclass(frozen=True)
class _Layout:
    """The `shape` of an image array, and its non-negative channel and batch axes, if any."""

    shape: tuple[int, ...]
    channel_axis: int | None
    batch_axis: int | None

    @classmethod
    def from_axes(cls, shape: tuple[int, ...], channel_axis: Any, batch_axis: Any) -> Self:
        ndim = len(shape)
        channel_axis, batch_axis = (
            None if axis is None else check_count(axis, name, -ndim, ndim - 1) % ndim
            for name, axis in (("channel_axis", channel_axis), ("batch_axis", batch_axis))
        )
        if batch_axis is not None and batch_axis == channel_axis:
            raise InputError(f"batch_axis and channel_axis are both axis {batch_axis}")
        if batch_axis is not None and shape[batch_axis] == 0:
            raise InputError(f"image has shape {shape}, with no images along batch_axis")
        return cls(shape, channel_axis, batch_axis)

    @property
    def image_count(self) -> int:
        return 1 if self.batch_axis is None else self.shape[self.batch_axis]

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return self._get_shape_without(self.channel_axis, self.batch_axis)

    def permute_axes(self, array: Tensor) -> Tensor:
        """Return an `array` of this layout as (images, *grid_shape), with any channels last."""
        first, last = (
            [] if axis is None else [axis] for axis in (self.batch_axis, self.channel_axis)
        )
        middle = [axis for axis in range(array.ndim) if axis not in first + last]
        array = array.permute(first + middle + last)
        return array if first else array[None]

    def convert_mask(self, mask: Any, device: torch.device) -> Tensor:
        """Return the caller's `mask` as (images, *grid_shape), or (1, *grid_shape) if shared."""
        if mask is None:
            return torch.ones(1, *self.grid_shape, dtype=torch.bool, device=device)
        mask = as_tensor(mask.filled(0) if np.ma.isMaskedArray(mask) else mask, "mask", device) != 0
        if mask.shape == self.grid_shape:
            return mask[None]
        batch_shape = self._get_shape_without(self.channel_axis)
        if mask.shape != batch_shape:
            alternative = "" if self.batch_axis is None else f", or the batch's, {batch_shape}"
            raise InputError(
                f"mask has shape {tuple(mask.shape)}; it needs the grid's, {self.grid_shape}"
                + alternative
            )
        mask = mask if self.channel_axis is None else mask.unsqueeze(self.channel_axis)
        return self.permute_axes(mask).reshape(self.image_count, *self.grid_shape)

    def _get_shape_without(self, *axes: int | None) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in axes)


def _check_weight_rule(values: CellValues, average: Average | None) -> None:
    if not callable(values) and values not in ("intensity", "conductance", "resistance"):
        raise InputError(
            f'values is {values!r}; use "intensity", "conductance", "resistance" or a function'
        )
    check_choice(average, "average", Average, optional=True)
    if average is not None and values not in ("conductance", "resistance"):
        raise InputError('average needs values="conductance" or values="resistance"')


def _get_neighbor_offsets(shape: tuple[int, ...], neighbors: int | None) -> list[tuple[int, ...]]:
    neighbors = 2 * len(shape) if neighbors is None else check_count(neighbors, "neighbors")
    offsets = _NEIGHBOR_OFFSETS.get((len(shape), neighbors))
    if offsets is None:
        raise InputError(
            f"a grid of shape {shape} with neighbors={neighbors} is not supported; use 4 or 8 "
            "neighbors in 2D or 6 in 3D, channel_axis= for colour, and batch_axis= for many images"
        )
    return offsets


@dataclass(frozen=True, eq=False)
class _Template:
    """The graph of the (grids, *shape) `mask`: one grid that all images repeat, or all of theirs.

    Attributes:
        cells: the flat index in `mask` of each node, or None if every cell is one.
        length: each edge's float64 length, or None if all are 1.
    """

    mask: Tensor
    cells: Tensor | None
    edges: Tensor
    length: Tensor | None

    @classmethod
    def from_mask(cls, mask: Tensor, offsets: list[tuple[int, ...]]) -> Self:
        """List the edges by first cell, and then in the order of `offsets`."""
        mask = mask.contiguous()
        shape, padded = mask.shape[1:], torch.nn.functional.pad(mask, [1, 1] * (mask.ndim - 1))
        is_edge = [
            mask & padded[:, *(slice(1 + d, 1 + d + n) for d, n in zip(offset, shape, strict=True))]
            for offset in offsets
        ]
        tail, direction = torch.stack(is_edge, -1).view(-1, len(offsets)).nonzero().T
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        steps = tail.new_tensor([math.sumprod(offset, strides) for offset in offsets])
        edges = torch.stack((tail, steps.index_select(0, direction).add_(tail)))
        cells = length = None
        if mask.count_nonzero() < mask.numel():
            cells, edges = mask.flatten().nonzero()[:, 0], (mask.flatten().cumsum(0) - 1)[edges]
        if max(lengths := [math.hypot(*offset) for offset in offsets]) > 1:
            length = tail.new_tensor(lengths, dtype=torch.float64).index_select(0, direction)
        return cls(mask, cells, edges, length)

    @property
    def num_nodes(self) -> int:
        return self.mask.numel() if self.cells is None else len(self.cells)

    @property
    def node_grids(self) -> Segments:
        """The grid of each node."""
        if len(self.mask) == 1:
            return Segments(self.edges.new_zeros(1).expand(self.num_nodes), 1)
        counts = self.mask.flatten(1).sum(1)
        return Segments(torch.repeat_interleave(counts, output_size=self.num_nodes), len(counts))

    def repeat_graph(self, layout: _Layout, default_dtype: torch.dtype | None) -> EdgeList:
        """Return the graph of all the images, with unit weights."""
        copies, edges, batch = layout.image_count // len(self.mask), self.edges, None
        device, n = edges.device, copies * self.num_nodes
        index = torch.arange(copies, device=device)[:, None]
        if copies > 1:
            repeated = allocate_tensor((2, copies, edges.shape[1]), torch.int64, device)
            edges = torch.add(edges[:, None], index * self.num_nodes, out=repeated).flatten(1)
        if layout.batch_axis is not None:
            batch = allocate_tensor((copies, self.num_nodes), torch.int64, device)
            batch = torch.add(index, self.node_grids.label, out=batch).flatten()
        dtype = default_dtype or torch.get_default_dtype()
        return EdgeList(
            edges=edges,
            weight=allocate_tensor(edges.shape[1:], dtype, device).fill_(1),
            num_nodes=n,
            labels=range(n),
            weighted=False,
            default_dtype=default_dtype,
            batch=batch,
            num_graphs=layout.image_count,
            grid=self.mask[0] if batch is None else torch.cat([self.mask] * copies),
        )

    def gather_endpoints(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (copies, edges, ...) values at each end, of (copies, nodes, ...) `cells`."""
        shape = len(cells), self.edges.shape[1], *cells.shape[2:]
        u, v = (end.view(1, -1, *[1] * (cells.ndim - 2)).expand(shape) for end in self.edges)
        return cells.gather(1, u), cells.gather(1, v)


def _compute_weight(
    layout: _Layout,
    template: _Template,
    combine: Callable[[Tensor], Tensor],
    default_dtype: torch.dtype,
    image: Tensor,
) -> Tensor:
    """Return the edges' weights. `combine` maps (copies, nodes, ...) cells to (copies, edges)."""
    mask = template.mask
    cells = layout.permute_axes(as_tensor(image, "image", mask.device))
    copies, channel_shape = len(cells) // len(mask), cells.shape[mask.ndim :]
    cells = cells.reshape(copies, mask.numel(), *channel_shape)
    cells = cells if template.cells is None else cells.index_select(1, template.cells)
    cells = cells if cells.is_floating_point() else cells.to(default_dtype)
    if cells.numel() and cells.detach().max().isnan():
        raise InputError("the image contains NaN; exclude those cells with mask=")
    weight = combine(cells)
    weight = weight if template.length is None else weight / template.length.to(cells.dtype)
    return as_weight(weight.flatten(), "weight", mask.device, weight.numel())


def _apply_function(
    function: Callable[[Tensor, Tensor], Any], template: _Template, cells: Tensor
) -> Tensor:
    a, b = template.gather_endpoints(cells)
    result = function(a.flatten(0, 1), b.flatten(0, 1))
    weight = convert_weight(result, "the result of values", a.device, a.shape[:2].numel())
    dtype = (
        torch.promote_types(weight.dtype, cells.dtype)
        if getattr(result, "ndim", 0)
        else cells.dtype
    )
    return weight.to(dtype).view(a.shape[:2])


def _compute_similarity(template: _Template, cells: Tensor) -> Tensor:
    """Return the "intensity" weights, with a scale for each image."""
    edge_grids = template.node_grids.select(template.edges[0])
    edge_counts = edge_grids.count_items().clamp(min=1)[:, None]

    def compute_chunk(chunk: Tensor) -> Tensor:
        a, b = template.gather_endpoints(chunk.double())
        squares = a.sub_(b).square()
        squares = squares if squares.ndim == 2 else squares.sum(2)
        scale = 2 * edge_grids.sum(squares.T) / edge_counts
        if not scale.isfinite().all():
            raise InputError("the image contains inf; exclude those cells with mask=")
        similarity = (squares / edge_grids.broadcast(-scale.where(scale > 0, 1)).T).exp_()
        return similarity.clamp(min=_MIN_INTENSITY_WEIGHT).to(cells.dtype)

    # On the CPU, page faults on large temporaries would cost more than the arithmetic.
    is_cpu = select_target(cells.device, cells.numel(), detached=True).is_cpu
    chunk_size = 1 + _CHUNK_CELLS // max(1, cells[0].numel()) if is_cpu else len(cells)
    chunks = [compute_chunk(chunk) for chunk in cells.split(chunk_size)]
    return torch.cat(chunks) if len(chunks) > 1 else chunks[0]


def _compute_mean_conductance(
    values: str, average: Average, template: _Template, cells: Tensor
) -> Tensor:
    """Return the conductances between `cells` that hold the quantity `values`."""
    if cells.ndim > 2 or (cells < 0).any():
        raise InputError(
            f"each cell needs one {values} of 0 or more; exclude the others with mask="
        )
    a, b = template.gather_endpoints(cells.double())  # a + b may overflow in the image's dtype
    if average == "conductance":
        a, b = (1 / a, 1 / b) if values == "resistance" else (a, b)
        weight = ((a + b) / 2).where((a > 0) & (b > 0), 0)  # an insulating cell carries nothing
    elif values == "resistance":
        weight = 2 / (a + b)
    else:
        weight = 2 * a * (b / torch.where(a + b > 0, a + b, 1))
    return weight.to(cells.dtype)
