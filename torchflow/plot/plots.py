"""One plotting function for each kind of result."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from torchflow.errors import InputError
from torchflow.plot.canvas import CUT_COLOR, GAMMA, TEXT_COLOR, Canvas, PlotOptions, as_array
from torchflow.plot.figures import create_figure

SOURCE_SIDE_COLOR, SINK_SIDE_COLOR = "#f2a531", "#7d8aa0"
FLOW_COLORS = "#a9d6f5", "#2f86d4", "#0b2f6b"


def flow(
    g: Any,
    result: Any,
    *,
    source: Any = None,
    sink: Any = None,
    rounds: Sequence[Any] = (),
    **options: Unpack[PlotOptions],
) -> Any:
    """Plot the result of `max_flow`, with the flow in blue and the cut in red.

    Args:
        g: the graph that was passed to `max_flow`.
        result: its result, for one problem.
        source, sink: terminals to mark, in any form that `max_flow` accepts; none by default.
        rounds: the reports that `callback=` received. Two or more add a panel with their `bounds`.
        options: `positions` (n, 2), `image` (shown under a 2D grid graph), `title` and `ax`.

    Returns:
        The Matplotlib `Figure`.
    """
    if result.value.numel() != 1:
        raise InputError("result contains a batch, but a plot shows one problem")
    panels = None
    if len(rounds) and options.get("ax") is not None:
        raise InputError("rounds= needs a second panel; omit ax=, or call plot.bounds separately")
    if len(rounds) > 1:
        panels = create_figure(7, 7.5).subplots(2, height_ratios=[3, 1])
        options["ax"] = panels[0]
    canvas = Canvas(g, f"flow {result.value.item():.6g}, cut {result.bound.item():.6g}", options)
    side = canvas.check_node_values(result.source_side, "source_side")
    if not canvas.draw_background():
        _draw_flow(canvas, result.flow, _create_colormap(*FLOW_COLORS), "flow")
    if canvas.grid is None:
        canvas.draw_nodes(
            _convert_to_rgba([SINK_SIDE_COLOR, SOURCE_SIDE_COLOR])[side.astype(int)], fraction=0.6
        )
    canvas.draw_boundary(side, width=4)
    if source is not None:
        canvas.mark_terminals(source, "source", "s", "#d9820b")
    if sink is not None:
        canvas.mark_terminals(sink, "sink", "t", TEXT_COLOR)
    if panels is not None:
        bounds(rounds, ax=panels[1])
    return canvas.figure


def cut(g: Any, side: Any, **options: Unpack[PlotOptions]) -> Any:
    """Plot the two sides of a cut and the edges between them, and return the `Figure`.

    Args:
        g: the graph.
        side: the (n,) mask of one side.
        options: as in `flow`.
    """
    return partition(g, as_array(side, "side") != 0, **options)


def partition(g: Any, labels: Any, **options: Unpack[PlotOptions]) -> Any:
    """Plot each part in one color and the edges between parts, and return the `Figure`.

    Args:
        g: the graph.
        labels: the (n,) part of each node.
        options: as in `flow`.
    """
    parts, index = np.unique(as_array(labels, "labels"), return_inverse=True)
    canvas = Canvas(g, f"{len(parts)} part{'s' * (len(parts) != 1)}", options)
    index = canvas.check_node_values(index, "labels")
    colors = _create_palette(len(parts))[index]
    if canvas.draw_background():
        colors[:, 3] = 0.25
    canvas.draw_nodes(colors)
    canvas.draw_boundary(index, CUT_COLOR if len(parts) == 2 else TEXT_COLOR)
    return canvas.figure


def potentials(g: Any, x: Any, **options: Unpack[PlotOptions]) -> Any:
    """Plot values on the nodes, and return the `Figure`.

    Args:
        g: the graph.
        x: the (n,) values. If they have both signs, the color scale is centered at 0.
        options: as in `flow`.
    """
    canvas = Canvas(g, "potential", options)
    values = canvas.check_node_values(x, "x").astype(float)
    finite = values[np.isfinite(values)]
    # Outliers at the terminals would dominate the color scale of a large graph.
    low, high = np.quantile(finite, [0.01, 0.99]) if len(finite) > 500 else (0, 0)
    clipped = low < high
    if not clipped and len(finite):
        low, high = finite.min(), finite.max()
    signed = min(-low, high) > 1e-6 * (high - low)
    low, high = (min(low, -high), max(-low, high)) if signed else (low, high)
    canvas.draw_background()
    scale = canvas.draw_nodes(values, cmap="RdYlBu_r" if signed else "viridis", vmin=low, vmax=high)
    canvas.draw_colorbar(scale, extend="both" if clipped else "neither")
    return canvas.figure


def currents(g: Any, flow: Any, **options: Unpack[PlotOptions]) -> Any:
    """Plot the magnitude of a flow on each edge or through each pixel, and return the `Figure`.

    Args:
        g: the graph.
        flow: the (m,) flow on the edges or arcs.
        options: as in `plot.flow`.
    """
    canvas = Canvas(g, "current", options, flow)
    canvas.draw_background()
    _draw_flow(
        canvas, flow, _create_colormap(*FLOW_COLORS) if canvas.grid is None else "inferno", ""
    )
    return canvas.figure


def edge_values(g: Any, values: Any, *, pairs: Any = None, **options: Unpack[PlotOptions]) -> Any:
    """Plot non-negative values on the edges or on pairs of nodes, and return the `Figure`.

    Args:
        g: the graph.
        values: (m,) for the edges or arcs, or (p,) for `pairs`.
        pairs: (2, p) node indices, or labels if `g` is a NetworkX graph; by default the edges.
        options: `positions`, `title` and `ax`, as in `flow`.
    """
    if options.get("image") is not None:
        raise InputError("edge_values draws no image; omit image=")
    canvas = Canvas(g, "", options, values if pairs is None else None)
    edges = canvas.edges
    if pairs is not None:
        edges = as_array(canvas.resolve_nodes(pairs, "pairs"), "pairs", 2, len(values))
    canvas.draw_lines(canvas.edges)
    canvas.draw_weighted_lines(
        edges, as_array(values, "values", edges.shape[1]), _create_colormap(*FLOW_COLORS), ""
    )
    if canvas.grid is not None:
        canvas.ax.yaxis.set_inverted(True)
    return canvas.figure


def bounds(rounds: Sequence[Any], *, ax: Any = None) -> Any:
    """Plot both bounds on the optimum of one problem and their gap, and return the `Figure`.

    Args:
        rounds: the reports that `callback=` received.
        ax: the Matplotlib axes to draw into; by default a new figure.
    """
    if not rounds:
        raise InputError("rounds is empty; collect it with callback=rounds.append")
    steps, (lower, upper) = [each.step for each in rounds], np.sort([*map(_get_bounds, rounds)]).T
    ax = ax or create_figure(6, 3.2).subplots()
    marker_style = {"marker": "o" if len(steps) < 40 else "", "markersize": 3}
    ax.fill_between(steps, lower, upper, color=FLOW_COLORS[0], alpha=0.3, linewidth=0)
    curves = ax.plot(steps, upper, color=CUT_COLOR, label="upper bound", **marker_style)
    curves += ax.plot(steps, lower, color=FLOW_COLORS[1], label="lower bound", **marker_style)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set_xlabel("step", fontsize=9)
    with np.errstate(invalid="ignore"):
        gap = (upper - lower) / np.maximum(abs(lower), abs(upper))
    if (gap > 0).any():
        right = ax.twinx()
        curves += right.semilogy(
            steps, np.where(gap > 0, gap, np.nan), ":", c=TEXT_COLOR, label="gap"
        )
        right.set_ylabel("relative gap", fontsize=9)
        right.tick_params(labelsize=8)
    ax.tick_params(labelsize=8)
    legend_style = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
    ax.legend(handles=curves, frameon=False, fontsize=8, **legend_style)
    return ax.get_figure(root=True)


def _get_bounds(progress: Any) -> list[float]:
    for names in (("lower", "upper"), ("value", "bound")):
        if all(hasattr(progress, name) for name in names):
            values = [as_array(getattr(progress, name), name) for name in names]
            if values[0].size != 1:
                raise InputError("rounds contains a batch, but a plot shows one problem")
            return [side.item() for side in values]
    raise InputError(f"rounds contains a {type(progress).__name__}, which has no bounds")


def _draw_flow(canvas: Canvas, flow: Any, colors: Any, label: str) -> None:
    from matplotlib.colors import PowerNorm

    sizes = abs(as_array(flow, "flow", canvas.graph.num_edges)).astype(float)
    if canvas.grid is None:
        canvas.draw_weighted_lines(canvas.edges, sizes, colors, label)
        return
    throughput = np.bincount(canvas.edges.ravel(), np.tile(sizes, 2), canvas.graph.num_nodes) / 2
    # Outliers at the terminals would dominate the color scale.
    scale = PowerNorm(
        GAMMA, 0, np.quantile(throughput[throughput > 0], 0.99) if throughput.any() else 1
    )
    canvas.draw_colorbar(
        canvas.draw_nodes(throughput, cmap=colors, norm=scale), label, extend="max"
    )


def _convert_to_rgba(names: Any) -> np.ndarray:
    from matplotlib.colors import to_rgba_array

    return to_rgba_array(names)


def _create_colormap(*names: str) -> Any:
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("", names)


def _create_palette(count: int) -> np.ndarray:
    """Return `count` colors whose hues differ by the golden angle, so that adjacent ones differ."""
    from matplotlib.colors import hsv_to_rgb

    i = np.arange(count)
    if count <= 2:
        return _convert_to_rgba([FLOW_COLORS[1], SOURCE_SIDE_COLOR])
    hsv = np.column_stack([(0.58 + 0.382 * i) % 1, 0.7 - 0.2 * (i // 3 % 2), 0.95 - 0.12 * (i % 3)])
    return _convert_to_rgba(hsv_to_rgb(hsv))
