"""Linear and semidefinite programs by regularized updates, each answer with its certificate."""

from torchflow.lp.oracles import Feasibility, feasibility, semidefinite_feasibility
from torchflow.lp.packing_covering import LinearSolution, covering_lp, packing_lp
from torchflow.lp.rounding import IntegerCover, round_cover

__all__ = [
    "Feasibility",
    "IntegerCover",
    "LinearSolution",
    "covering_lp",
    "feasibility",
    "packing_lp",
    "round_cover",
    "semidefinite_feasibility",
]
