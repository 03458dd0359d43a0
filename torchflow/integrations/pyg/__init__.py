"""Transforms and layers for PyTorch Geometric. Functions accept `Data` and `Batch` directly."""

from torchflow.graph.pyg_import import import_pyg

import_pyg()

from torchflow.integrations.pyg.encodings import (  # noqa: E402
    AddLaplacianEigenvectorPE,
    AddRandomWalkPE,
    AddResistanceMatrix,
)
from torchflow.integrations.pyg.layers import HarmonicPropagation, HeatDiffusion, PageRankDiffusion  # noqa: E402
from torchflow.integrations.pyg.sparsification import Sparsify  # noqa: E402
from torchflow.integrations.pyg.transforms import (  # noqa: E402
    AddResistanceFeatures,
    DiffusionRewiring,
    ResistanceRewiring,
)

__all__ = [
    "AddLaplacianEigenvectorPE",
    "AddRandomWalkPE",
    "AddResistanceFeatures",
    "AddResistanceMatrix",
    "DiffusionRewiring",
    "HarmonicPropagation",
    "HeatDiffusion",
    "PageRankDiffusion",
    "ResistanceRewiring",
    "Sparsify",
]
