"""Each random walk solves a regularized form of the second-eigenvector problem.

Among density matrices X orthogonal to the constant vector, the projection on the Fiedler vector
minimizes <L, X>. With eta F(X) added, the minimizer is a diffusion matrix, scaled to trace 1.
Here L is the Laplacian of a regular graph divided by its degree.
"""

import torch

import torchflow as tf
from torchflow import online

n = 12
ring = torch.arange(n)
g = tf.Graph.from_edges(ring.repeat(2), torch.cat((ring.roll(1), ring.roll(3))))
laplacian = g.laplacian().to_dense().double() / 4
basis = torch.linalg.eigh(torch.ones(n, n, dtype=torch.float64)).eigenvectors[:, :-1]
loss, simplex = basis.T @ laplacian @ basis, online.Simplex(n - 1)


def compare_with_argmin(
    name: str, diffused: torch.Tensor, regularizer: online.Regularizer, eta: float
) -> None:
    walk = basis.T @ diffused
    error = (walk / walk.trace() - online.Spectral(regularizer).argmin(loss, eta)).norm()
    print(f"{name:<18} F = {regularizer}, eta = {eta:.4g}: error {error:.0e}")
    assert error < 1e-6


t = 3.0
heat = tf.heat_kernel(g, basis, t, normalization="symmetric")
compare_with_argmin("the heat kernel", heat, online.Entropy(simplex), 1 / t)

steps = 4
lazy = tf.lazy_walk(g, basis, steps)
p, total = 1 + 1 / steps, float((basis.T @ lazy).trace())
compare_with_argmin("the lazy walk", lazy, online.PNorm(simplex, p), 2 / p * total ** (1 / steps))

restart = 0.2
pagerank = tf.pagerank(g, basis, restart=restart)
pagerank_squared = tf.pagerank(g, pagerank, restart=restart)
restart_odds = restart / (1 - restart)
compare_with_argmin(
    "PageRank",
    pagerank,
    online.LogBarrier(simplex),
    restart_odds / float((basis.T @ pagerank).trace()),
)
eta = 2 * restart_odds / float((basis.T @ pagerank_squared).trace()) ** 0.5
compare_with_argmin("PageRank, squared", pagerank_squared, online.SquareRoot(simplex), eta)
