"""Draw a maximum flow between lakes, and the minimum cut that proves it.

`python examples/flow_plot.py docs/images/flow.png` writes the plot in the README.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.spatial import KDTree

import torchflow
from torchflow import plot

rng = np.random.default_rng(3)
column, row = np.mgrid[:52, :23].reshape(2, -1)
points = np.column_stack([column + row % 2 / 2, 0.87 * row]) + rng.normal(0, 0.11, (len(row), 2))

land = (np.abs((points - [25.7, 9.6]) / [26, 10]) ** 3).sum(1) < 1
lakes = [(12, 8, 2.6), (19, 15, 2.4), (23, 4, 2.6), (28, 9.8, 2.4), (31, 15.4, 2), (40, 8, 2.6)]
for *centre, radius in lakes:
    land &= np.linalg.norm(points - centre, axis=1) > radius
points = points[land]

u, v = KDTree(points).query_pairs(1.4, output_type="ndarray").T
g = torchflow.Graph.from_edges(u, v, rng.uniform(1, 2, len(u)))
source, sink = points[:, 0] < 1.6, points[:, 0] > 49.9

# The electrical method spreads the flow over all the routes that can carry it.
result = torchflow.max_flow(g, source, sink, method="electrical")
print(result)

if sys.argv[-1].endswith(".png"):
    title = f"A flow of {result.value:.6f}, and a cut of {result.bound:.6f} that proves it maximal"
    figure = Figure(figsize=(9, 3.4), layout="compressed")
    plot.flow(
        g, result, source=source, sink=sink, positions=points, ax=figure.subplots(), title=title
    )
    plot.save(figure, path := sys.argv[-1], dpi=120)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path)  # smaller
