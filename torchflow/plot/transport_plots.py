"""The plot of a minimum-cost flow."""

from typing import Any, Unpack

import numpy as np

from torchflow.errors import InputError
from torchflow.plot.canvas import TEXT_COLOR, Canvas, PlotOptions, as_array
from torchflow.plot.plots import FLOW_COLORS, SOURCE_SIDE_COLOR, _create_colormap

MAX_MARKER_AREA = 120.0  # in points²


def transport(g: Any, result: Any, *, supply: Any = None, **options: Unpack[PlotOptions]) -> Any:
    """Plot the flow of `solve_min_cost_flow`, and return the `Figure`.

    Args:
        g: the arcs that were passed to `solve_min_cost_flow`, or a `MinCostProblem`'s graph.
        result: its result, for one problem.
        supply: the (n,) supplies, to mark with areas in proportion to them; none by default.
        options: `positions`, `title` and `ax`, as in `flow`.
    """
    if result.value.numel() != 1:
        raise InputError("result contains a batch, but a plot shows one problem")
    canvas = Canvas(g, f"cost {result.value.item():.10g}", options)
    flow = abs(as_array(result.flow, "flow", canvas.graph.num_edges)).astype(float)
    canvas.draw_lines(canvas.edges)
    canvas.draw_weighted_lines(canvas.edges, flow, _create_colormap(*FLOW_COLORS), "flow")
    if supply is not None and (amount := canvas.check_node_values(supply, "supply")).any():
        max_area = np.clip(10_000 / np.count_nonzero(amount), 4, MAX_MARKER_AREA)
        area = max_area * (abs(amount) / abs(amount).max()).clip(0.1)
        kinds = ("supply", amount > 0, SOURCE_SIDE_COLOR), ("demand", amount < 0, TEXT_COLOR)
        for label, mask, color in kinds:
            style = {"color": color, "edgecolors": "white", "linewidths": 0.4, "zorder": 5}
            canvas.ax.scatter(*canvas.points[mask].T, s=area[mask], label=label, **style)
        canvas.ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    if canvas.grid is not None:
        canvas.ax.yaxis.set_inverted(True)
    return canvas.figure
