"""The time to draw an answer."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from torchflow import Graph, plot
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.families import FAMILIES


def check_answer(g: Graph, pixels: np.ndarray) -> None:
    require_condition((pixels[..., :3].min(-1) < 0.9).mean() > 0.01, "the plot is empty")


parts = Task(
    "Lay out a graph, draw it in four parts, and save a PNG.",
    inputs={name: FAMILIES[name] for name in ("mesh", "image")},
    size=lambda g: g.num_edges,
    check=check_answer,
    edges=[10_000, 300_000],
    covers=["plot.layout", "plot.partition", "plot.save"],
)


@parts.register("torchflow")
def draw_partition(g: Graph) -> np.ndarray:
    from matplotlib.image import imread

    with TemporaryDirectory() as directory:
        path = Path(directory, "parts.png")
        plot.save(plot.partition(g, torch.arange(g.num_nodes) * 4 // g.num_nodes), path)
        return imread(path)
