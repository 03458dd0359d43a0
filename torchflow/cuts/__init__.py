"""Balanced separators, partitions and maximum cuts, with bounds from their relaxations."""

from torchflow.cuts.kway import Parts, partition
from torchflow.cuts.maxcut import MaxCut, max_cut
from torchflow.cuts.separator import Separator, balanced_separator

__all__ = ["MaxCut", "Parts", "Separator", "balanced_separator", "max_cut", "partition"]
