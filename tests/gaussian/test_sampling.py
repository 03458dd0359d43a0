import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import torchflow as tf
from tests.graphs import build_dense_laplacian, make_edge_case_graph, make_random_tensor
from torchflow.graph import generators

SAMPLE_COUNT = 4000


@pytest.mark.parametrize("seed", range(3))
def test_whitened_samples_are_standard_normal(device, monkeypatch, seed):
    monkeypatch.setattr("torchflow.gaussian.sampling.MAX_NOISE_ENTRIES", 2**15)
    g = make_edge_case_graph(seed, 12, device)
    shift = seed * make_random_tensor(device, 12, seed=seed).sub(0.5).clamp_min(0)
    x = tf.sample_gaussian_field(g, SAMPLE_COUNT, shift=shift, seed=seed).cpu().numpy()
    values, vectors = np.linalg.eigh(build_dense_laplacian(g, shift))
    is_null, coordinates = values < 1e-10, vectors.T @ x
    np.testing.assert_allclose(coordinates[is_null], 0, atol=1e-9)
    z = coordinates[~is_null] * np.sqrt(values[~is_null, None])
    np.testing.assert_allclose(z @ z.T / SAMPLE_COUNT, np.eye(len(z)), atol=0.09)
    assert abs(z.mean()) < 0.02 and (z**4).mean() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("scale", [1e-14, 1e14])
def test_variance_across_light_bridge(device, scale):
    weight = scale * torch.tensor([1, 1e-14, 1], dtype=torch.float64, device=device)
    x = tf.sample_gaussian_field(generators.path(4, device=device), SAMPLE_COUNT, weight=weight)
    np.testing.assert_allclose((x.diff(dim=0).var(1) * weight).cpu(), 1, rtol=0.09)


def test_gradcheck(device):
    g = generators.grid(2, 3, device=device)
    weight = make_random_tensor(device, g.num_edges, 2).exp().requires_grad_()
    shift = make_random_tensor(device, g.num_nodes).exp().requires_grad_()

    def sample(weight, shift=None):
        return tf.sample_gaussian_field(g, 3, weight=weight, shift=shift, rtol=1e-12)

    assert sample(weight, shift).shape == (6, 3, 2)
    options = {"check_forward_ad": True, "fast_mode": True, "nondet_tol": 1e-9}
    assert gradcheck(sample, (weight, shift), **options) and gradcheck(sample, (weight,), **options)


def test_gradient_is_finite_at_zero(device):
    g = make_edge_case_graph(3, 60, device)
    inputs = g.weight.clone().requires_grad_(), g.weight.new_zeros(60).requires_grad_()
    x = tf.sample_gaussian_field(g, 2, weight=inputs[0], shift=inputs[1])
    assert all(each.isfinite().all() for each in torch.autograd.grad(x.square().sum(), inputs))


def test_seed_is_reproducible_and_local(device):
    g, state = generators.grid(3, 3, device=device), torch.get_rng_state()
    first, repeated, other = (tf.sample_gaussian_field(g, 2, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first, repeated)
    assert not first.allclose(other) and torch.equal(state, torch.get_rng_state())


def test_sample_count(device):
    g = generators.path(3, device=device)
    assert tf.sample_gaussian_field(g, 0).shape == (3, 0)
    assert tf.sample_gaussian_field(tf.Graph.from_edges([], [], device=device), 2).shape == (0, 2)
    with pytest.raises(tf.InputError, match="num_samples"):
        tf.sample_gaussian_field(g, 1.5)
