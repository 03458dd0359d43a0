"""Fit a Gaussian field on a grid by maximum likelihood.

The field is smoother along rows than along columns. The two conductances and the shift are
recovered from a few samples. Pass the grid's side, such as 1000 for a million nodes.
"""

import sys

import torch

import torchflow as tf

side = int(sys.argv[1]) if len(sys.argv) > 1 else 16
device = "cuda" if torch.cuda.is_available() else "cpu"
g = tf.Graph.from_grid(torch.ones(side, side, dtype=torch.float64, device=device))
u, v = g.edges
axis = (u // side == v // side).long()  # 1 for an edge within a row

true_values = g.weight.new_tensor([0.5, 4.0, 1.0])  # two conductances and the shift
x = tf.sample_gaussian_field(g, 16, weight=true_values[axis], shift=true_values[2])
edge_squares, node_squares = (x[u] - x[v]).square().mean(1), x.square().mean(1)

log_values = torch.zeros_like(true_values, requires_grad=True)
optimizer = torch.optim.SGD([log_values], lr=4, momentum=0.5)
for step in range(25):
    values = log_values.exp()
    weight, shift = values[axis], values[2]
    energy = weight @ edge_squares + shift * node_squares.sum()
    # Where the gradient is estimated, a new seed in each step lets its noise average out.
    log_determinant = tf.compute_log_determinant(g, weight=weight, shift=shift, seed=step)
    loss = (energy - log_determinant) / (2 * g.num_nodes)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

fitted_values = log_values.detach().exp()
print("true:  ", *(f"{value:.2f}" for value in true_values))
print("fitted:", *(f"{value:.2f}" for value in fitted_values))
assert torch.allclose(fitted_values, true_values, rtol=0.4)
