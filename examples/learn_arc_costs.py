"""Learn the costs of a road network from the flows that were observed on it.

Each arc's cost is an unknown function of its features. A regularized minimum-cost flow is the last
layer of the model, which is trained only on how well it reproduces the flows of some scenarios.
"""

import torch

import torchflow as tf
from torchflow.graph import generators

torch.manual_seed(0)
g = generators.grid(5, 5)
arcs, _ = g.to_edge_index()
features = torch.rand(arcs.shape[1], 3, dtype=torch.float64)  # such as length, toll and slope
true_coefficients = torch.tensor([3.0, 1.0, 0.2], dtype=torch.float64)
supplies = torch.randn(g.num_nodes, 8, dtype=torch.float64)  # one scenario in each column
train, test = (supplies - supplies.mean(0)).split(4, dim=1)


def predict_flows(coefficients: torch.Tensor, supply: torch.Tensor) -> torch.Tensor:
    cost = features @ coefficients
    return tf.solve_min_cost_flow(arcs, supply, cost, capacity=3, regularization=1).flow


def compute_test_error(coefficients: torch.Tensor) -> float:
    expected = predict_flows(true_coefficients, test)
    return float((predict_flows(coefficients, test) - expected).norm() / expected.norm())


observed = predict_flows(true_coefficients, train)
coefficients = torch.ones(3, dtype=torch.float64, requires_grad=True)
optimizer = torch.optim.LBFGS([coefficients], max_iter=12, line_search_fn="strong_wolfe")


def compute_loss() -> torch.Tensor:
    optimizer.zero_grad()
    loss = (predict_flows(coefficients, train) - observed).square().sum()
    loss.backward()
    return loss


before = compute_test_error(coefficients.detach())
optimizer.step(compute_loss)
after = compute_test_error(coefficients.detach())
print(
    f"learned {coefficients.detach().round(decimals=2).tolist()} for {true_coefficients.tolist()}"
)
print(f"error of the flows in new scenarios: {before:.1%} before training, {after:.1%} after")
assert after < 0.1 * before
