"""Drawing of a graph on Matplotlib axes: as markers and lines, or as the pixels of its image."""

from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.graph.graph_input import as_graph
from torchflow.plot.figures import create_figure
from torchflow.plot.node_layout import check_size, convert_graph, layout

EDGE_COLOR, TEXT_COLOR, CUT_COLOR = "#c5cad3", "#1f2733", "#e5383b"
GAMMA = 0.7  # below 1, so that small flows stay visible
MIN_RASTERIZED_EDGES = 5000  # larger graphs are rasterized in vector formats


class PlotOptions(TypedDict, total=False):
    """The keywords of every plot of a graph.

    Attributes:
        positions: the (n, 2) coordinates of the nodes; by default `layout(g)`.
        image: for a graph from a 2D image, the image to show under a cut.
        title: replaces the default title.
        ax: the Matplotlib axes to draw into.
    """

    positions: Any
    image: Any
    title: str
    ax: Any


def as_array(values: Any, name: str, *shape: int) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = np.ma.asarray(values)
    if np.ma.is_masked(array):
        raise InputError(f"{name} has masked entries; give them values with .filled(value)")
    if shape and array.shape != shape:
        raise InputError(
            f"{name} must have shape {shape}, got {array.shape}; pass one column of a batch"
        )
    return np.asarray(array)


class Canvas:
    """Draws on the nodes and edges of one graph. `grid` is its mask, if it is drawn as an image."""

    def __init__(self, g: Any, title: str, options: PlotOptions, edge_data: Any = None) -> None:
        if unknown := options.keys() - PlotOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._input = convert_graph(g)
        self.graph: Graph = self._input.graph
        if edge_data is not None and np.shape(edge_data)[:1] != (self.graph.num_edges,):
            self.graph = as_graph(g)  # the data may have one row for each pair of opposite arcs
        n, mask = self.graph.num_nodes, self.graph.grid
        positions, self.image = options.get("positions"), options.get("image")
        self.grid = None
        if mask is not None and mask.ndim == 2 and positions is None:
            self.grid = mask.numpy(force=True)
            positions = np.argwhere(self.grid)[:, ::-1]
        elif self.image is not None:
            raise InputError("image= needs a graph from a 2D Graph.from_grid, and no positions=")
        else:
            check_size(self._input)
        positions = layout(g) if positions is None else positions
        self.points = as_array(positions, "positions", n, 2).astype(float)
        self.edges = self.graph.edges.numpy(force=True)
        self.ax = options.get("ax") or create_figure(7, 5.5).subplots()
        self.ax.set_title(options.get("title", title), size=10, color=TEXT_COLOR, parse_math=False)
        self.ax.set_aspect("equal")
        self.ax.set_axis_off()
        self.ax.margins(0.03)
        max_area = 400 / max(n, 44) ** 0.5 + 3  # in points²
        self.marker_area = float(np.clip(60_000 / max(n, 1), 1, max_area))
        self.line_width = float(np.clip(30 / max(self.graph.num_edges, 1) ** 0.5, 0.15, 1.2))

    @property
    def figure(self) -> Any:
        return self.ax.get_figure(root=True)

    def check_node_values(self, values: Any, name: str) -> np.ndarray:
        return as_array(values, name, self.graph.num_nodes)

    def resolve_nodes(self, nodes: Any, name: str) -> np.ndarray:
        """Return `nodes` as indices or as a mask. Those of a NetworkX graph are labels."""
        nodes = nodes.to(self.graph.device) if isinstance(nodes, Tensor) else nodes
        index = self._input.resolve_nodes(nodes, name).numpy(force=True)
        return self.check_node_values(index, name) if index.dtype == bool else index

    def draw_lines(
        self, edges: np.ndarray, color: Any = EDGE_COLOR, width: float = 1, z: int = 1
    ) -> None:
        """Draw lines of one color, as paths with NaN breaks, which render many times faster."""
        style = {"color": color, "linewidth": width * self.line_width, "solid_capstyle": "round"}
        for part in np.array_split(edges, 1 + edges.shape[1] // 10_000, axis=1):
            path = np.full((part.shape[1], 3, 2), np.nan)
            path[:, :2] = self.points[part.T]
            self.ax.plot(*path.reshape(-1, 2).T, **style, **self._get_layer_style(z))

    def draw_weighted_lines(
        self, edges: np.ndarray, values: np.ndarray, colors: Any, label: str
    ) -> None:
        """Draw lines whose color and width increase with `values`, the largest on top."""
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import PowerNorm

        max_value = values[np.isfinite(values)].max(initial=0) or 1.0
        scale = ScalarMappable(PowerNorm(GAMMA, 0, max_value), colors)
        level = np.ceil(32 * (values / max_value).clip(0, 1) ** GAMMA) / 32
        for value in np.unique(level[values > 1e-9 * max_value]):
            self.draw_lines(edges[:, level == value], scale.cmap(value), 0.6 + 3 * value, z=2)
        self.draw_colorbar(scale, label)

    def draw_nodes(self, values: np.ndarray, *, fraction: float = 1, **color_options: Any) -> Any:
        """Color each node by its value: a scalar with `cmap=`, or else a row of RGBA."""
        if self.grid is not None:
            fill_value = np.nan if color_options else 0.0
            pixels = np.full((*self.grid.shape, *values.shape[1:]), fill_value)
            pixels[self.grid] = values
            return self.ax.imshow(pixels, interpolation="antialiased", **color_options)
        outline = {"edgecolors": "white", "linewidths": 0.4 if self.marker_area > 15 else 0}
        style = {
            "s": fraction * self.marker_area,
            **outline,
            **self._get_layer_style(4),
            **color_options,
        }
        return self.ax.scatter(*self.points.T, c=values, **style)

    def draw_boundary(self, labels: np.ndarray, color: str = CUT_COLOR, width: float = 2) -> None:
        """Draw the edges between different `labels`; in an image, the shared pixel borders."""
        edges = self.edges[:, labels[self.edges[0]] != labels[self.edges[1]]]
        if self.grid is None:
            is_dense = edges.shape[1] > max(50, 0.2 * self.graph.num_edges)
            self.draw_lines(
                edges, color, 0.5 if is_dense else max(width, 0.8 / self.line_width), z=3
            )
            return
        first, second = self.points[
            edges[:, np.abs(np.diff(self.points[edges], axis=0))[0].sum(1) == 1]
        ]
        middle, half = (first + second) / 2, (second - first)[:, ::-1] / 2
        path = np.stack([middle - half, middle + half, middle * np.nan], 1)
        self.ax.plot(*path.reshape(-1, 2).T, color=color, linewidth=1.5, zorder=3)

    def draw_background(self) -> bool:
        """Draw the edges, or the image under a grid. Return whether an image was drawn."""
        if self.grid is None:
            self.draw_lines(self.edges)
        elif self.image is not None:
            image = as_array(self.image, "image")
            if image.shape[:2] != self.grid.shape or image.shape[2:] not in ((), (3,), (4,)):
                raise InputError(
                    f"image has shape {image.shape}; it needs {self.grid.shape}, with any color "
                    "channels last"
                )
            self.ax.imshow(image, cmap="gray")
        return self.image is not None

    def mark_terminals(self, nodes: Any, name: str, letter: str, color: str) -> None:
        """Mark `nodes`, which is a node, a collection of nodes or a mask."""
        points = self.points[self.resolve_nodes(nodes, name)].reshape(-1, 2)
        area = 190 if len(points) <= 3 else 4 if self.grid is not None else 1.5 * self.marker_area
        outline = {"edgecolors": "white", "linewidths": 0.8 if area > 15 else 0}
        self.ax.scatter(*points.T, s=area, color=color, zorder=5, clip_on=False, **outline)
        for x, y in points if len(points) <= 3 else ():
            alignment = {"ha": "center", "va": "center_baseline", "zorder": 6}
            self.ax.text(x, y, letter, color="white", fontsize=9, weight="bold", **alignment)

    def draw_colorbar(self, scale: Any, label: str = "", **style: Any) -> None:
        bar = self.figure.colorbar(scale, ax=self.ax, shrink=0.6, aspect=30, pad=0.02, **style)
        bar.outline.set_visible(False)
        bar.ax.tick_params(labelsize=8, length=2)
        bar.set_label(label, fontsize=9)

    def _get_layer_style(self, z: int) -> dict[str, Any]:
        return {"zorder": z, "rasterized": self.graph.num_edges > MIN_RASTERIZED_EDGES}
