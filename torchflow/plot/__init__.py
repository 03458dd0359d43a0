"""Plots of flows, cuts, potentials and partitions. They need Matplotlib: the `plot` extra.

Each function returns a Matplotlib `Figure`, and draws into `ax` if that is given. A graph from a
2D image is drawn as that image, and any other at `positions`, which default to its `layout`.
"""

from torchflow.plot.figures import save
from torchflow.plot.node_layout import layout
from torchflow.plot.plots import bounds, currents, cut, edge_values, flow, partition, potentials
from torchflow.plot.transport_plots import transport

__all__ = [
    "bounds",
    "currents",
    "cut",
    "edge_values",
    "flow",
    "layout",
    "partition",
    "potentials",
    "save",
    "transport",
]
