import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf

ARCS = [[0, 0, 1, 1, 2, 3, 2, 2], [1, 2, 2, 3, 3, 0, 2, 3]]
DATA = (
    [4.3, 0.2, -0.4, -4.0],
    [2.1, 2.2, 0.9, 3.3, 1.0, -0.5, -0.7, 4.1],
    [4.9, 1.9, 2.2, 3.1, 5.3, 1.2, 3.0, 2.6],
    [0.1, 0.0, -0.3, 0.2, 0.0, -0.1, 0.3, 0.4],
)


def create_inputs(device):
    return [
        torch.tensor(each, dtype=torch.float64, device=device).requires_grad_() for each in DATA
    ]


def solve_balanced(supply, cost, capacity, lower_bound, **options):
    arcs = torch.tensor(ARCS, device=cost.device)
    bounds = {"capacity": capacity, "lower_bound": lower_bound}
    return tf.solve_min_cost_flow(arcs, supply - supply.mean(0), cost, **bounds, **options)


def test_value(device):
    inputs = create_inputs(device)
    assert gradcheck(
        lambda *data: solve_balanced(*data).value, inputs, check_forward_ad=True, fast_mode=True
    )
    expected = torch.autograd.grad(solve_balanced(*inputs).value, inputs)
    actual = torch.autograd.grad(solve_balanced(*inputs, method="electrical").value, inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_regularized_flow(device):
    def solve(*data):
        result = solve_balanced(*data, regularization=0.3)
        return torch.cat((result.flow, result.value[None]))

    assert gradcheck(solve, create_inputs(device), fast_mode=True, check_forward_ad=True)


def test_second_derivatives(device):
    def compute_value(*data):
        return solve_balanced(*data, regularization=1).value

    assert gradgradcheck(compute_value, create_inputs(device), fast_mode=True)


@pytest.mark.parametrize("regularization", [0, 1])
def test_torch_func_and_columns(regularization, device):
    supply, cost, *bounds = create_inputs(device)
    costs = torch.stack((cost, cost.flip(0)), 1).detach()

    def solve(cost):
        return solve_balanced(supply, cost, *bounds, regularization=regularization)

    gradient = torch.func.grad(lambda cost: solve(cost).value.sum())(costs)
    torch.testing.assert_close(gradient, torch.stack([solve(each).flow for each in costs.T], 1))


def test_infinite_capacity_has_zero_gradient():
    capacity = torch.tensor([1, torch.inf], requires_grad=True)
    tf.solve_min_cost_flow([[0, 0], [1, 1]], [3, -3], [1, 5], capacity=capacity).value.backward()
    assert capacity.grad.tolist() == [-4, 0]
