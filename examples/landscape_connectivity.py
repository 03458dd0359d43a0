"""Map the corridors between habitat patches: the current summed over all pairs of patches.

`python examples/landscape_connectivity.py docs/images/landscape.png` writes the manual's figure.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage

import torchflow
from torchflow import plot

noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(100, 140)), 3)
resistance = np.exp(1.5 * noise / noise.std())
row, column = np.indices(resistance.shape)
is_river = (abs(column - 70 - 12 * np.sin(row / 14)) < 2) & (abs(row % 50 - 25) > 2)
patches = np.zeros(resistance.shape, int)
for label, (y, x) in enumerate([(15, 15), (80, 25), (50, 45), (20, 120), (85, 110)], 1):
    patches[np.hypot(row - y, column - x) < 5] = label

raster = torchflow.Graph.from_grid(resistance, mask=~is_river, neighbors=8, values="resistance")
circuit, node_map = raster.contract_nodes(patches)  # the patches become nodes 0 to 4
current = torchflow.current_map(circuit, focal_nodes=range(5), reduce="sum")
print(f"the largest current outside the patches is {current[5:].max():.3f}")

if sys.argv[-1].endswith(".png"):
    figure = Figure(figsize=(10, 3.4), layout="compressed")
    left, right = figure.subplots(1, 2)
    plot.potentials(raster, np.log10(resistance)[~is_river], title="log₁₀ resistance", ax=left)
    current[:5] = np.nan  # leaves the patches blank
    plot.potentials(raster, current[node_map], title="current, summed over 10 pairs", ax=right)
    plot.save(figure, path := sys.argv[-1], dpi=90)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(path)  # smaller
