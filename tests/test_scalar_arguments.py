"""Every scalar argument rejects a value of the wrong type or range with an `InputError`."""

import inspect
import math
from pathlib import Path
from typing import get_args

import pytest
import torch

import torchflow as tf
from torchflow import lp, online, plot
from torchflow.graph import generators
from torchflow.linalg import chebyshev, exponential, lanczos

G, X, A = generators.grid(2, 2), torch.ones(4), torch.eye(2)
SIMPLEX = online.Simplex(2)
ENTROPY = online.Entropy(SIMPLEX)

# A valid call of each function: its positional arguments and its options.
CALLS = {
    tf.balanced_separator: ([G], {}),
    tf.partition: ([G], {"k": 2}),
    tf.max_cut: ([G], {}),
    tf.sparsify: ([G], {"eps": 0.5}),
    tf.spectral_error: ([G, G], {}),
    tf.compute_log_determinant: ([G], {}),
    tf.sample_gaussian_field: ([G], {"num_samples": 1}),
    tf.heat_kernel: ([G, X, 1], {}),
    tf.pagerank: ([G, X], {}),
    tf.lazy_walk: ([G, X], {"steps": 1}),
    tf.diffusion_matrix: ([G], {"k": 1}),
    tf.lowest_eigenpairs: ([G], {"k": 2}),
    lp.covering_lp: ([A, 1, 1], {}),
    lp.packing_lp: ([A, 1, 1], {}),
    lp.feasibility: ([A, torch.ones(2), SIMPLEX], {}),
    lp.semidefinite_feasibility: ([torch.stack([A, A]), A, SIMPLEX], {}),
    online.Ball: ([], {"n": 2}),
    online.Box: ([], {"n": 2}),
    online.Simplex: ([], {"n": 2}),
    online.CappedSimplex: ([], {"n": 2, "cap": 1}),
    online.DensityMatrices: ([], {"n": 2}),
    online.PNorm: ([SIMPLEX], {"p": 2}),
    online.BanditLearner: ([online.LogBarrier(SIMPLEX)], {"horizon": 9}),
    online.FollowTheRegularizedLeader: ([ENTROPY], {"horizon": 9, "width": 1}),
    online.MultiplicativeWeights: ([], {"n": 2}),
    online.MatrixMultiplicativeWeights: ([], {"n": 2}),
    online.SketchedMatrixWeights: ([], {"n": 2, "width": 1, "horizon": 9}),
    online.gradient_descent: ([lambda x: x.square().sum(0), X], {}),
    online.mirror_descent: ([lambda x: x.square().sum(0), ENTROPY], {}),
    online.solve_game: ([A], {}),
    chebyshev.chebyshev_multiply: ([torch.neg, X, torch.exp, (-1, 0)], {}),
    exponential.exp_multiply: ([torch.neg, X], {}),
    lanczos.lanczos_multiply: ([torch.neg, X, torch.exp], {}),
    lanczos.eigenvalue_bounds: ([torch.neg, X], {}),
    plot.layout: ([G], {}),
    plot.save: ([None, Path("unwritten.png")], {}),
}
INVALID_VALUES = {int: ["x", 0.5, -(10**20), 10**400], float: ["x", math.nan, 1j, 10**400]}


def list_invalid_arguments(function):
    for name, parameter in inspect.signature(function).parameters.items():
        for value_type in get_args(parameter.annotation) or [parameter.annotation]:
            if value_type in (int, float) and name not in ("t", "spectrum"):
                yield from ((name, value) for value in INVALID_VALUES[value_type])


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_scalar_arguments_are_checked(function):
    arguments, options = CALLS[function]
    invalid_arguments = list(list_invalid_arguments(function))
    assert invalid_arguments
    for name, value in invalid_arguments:
        keywords = options | {name: value}
        if name == "eta":  # replaces the horizon
            keywords |= {"horizon": None} | ({} if "n" in options else {"width": None})
        if name == "num_edges":
            keywords["eps"] = None
        with pytest.raises(tf.InputError, match=rf"\b{name}\b"):
            function(*arguments, **keywords)
