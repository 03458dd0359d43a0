"""Online learning by regularization, and the optimizers that are built on it.

A `Domain` is a convex set, a `Regularizer` a strongly convex function on it, and a `Learner` plays
the point that minimizes the cumulative loss plus the regularizer. The batch is the last axis.
"""

from torchflow.online.bandit import BanditLearner
from torchflow.online.barriers import BallBarrier, Barrier, BoxBarrier, LogBarrier
from torchflow.online.descent import Minimum, gradient_descent, mirror_descent
from torchflow.online.domains import Ball, Box, CappedSimplex, Domain, Simplex
from torchflow.online.games import Equilibrium, solve_game
from torchflow.online.learners import (
    FollowTheLeader,
    FollowTheRegularizedLeader,
    Learner,
    MatrixMultiplicativeWeights,
    MultiplicativeWeights,
)
from torchflow.online.regularizers import Entropy, Euclidean, PNorm, Regularizer, SquareRoot
from torchflow.online.sketched import SketchedMatrixWeights
from torchflow.online.spectral import DensityMatrices, Spectral

__all__ = [
    "Ball",
    "BallBarrier",
    "BanditLearner",
    "Barrier",
    "Box",
    "BoxBarrier",
    "CappedSimplex",
    "DensityMatrices",
    "Domain",
    "Entropy",
    "Equilibrium",
    "Euclidean",
    "FollowTheLeader",
    "FollowTheRegularizedLeader",
    "Learner",
    "LogBarrier",
    "MatrixMultiplicativeWeights",
    "Minimum",
    "MultiplicativeWeights",
    "PNorm",
    "Regularizer",
    "Simplex",
    "SketchedMatrixWeights",
    "Spectral",
    "SquareRoot",
    "gradient_descent",
    "mirror_descent",
    "solve_game",
]
