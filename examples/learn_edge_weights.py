"""Learn edge weights by differentiating through a harmonic solve.

Two classes are joined by many inter-class edges. A small network turns each edge's features into a
conductance, and is trained only on how well labels then propagate from a few nodes to others.
"""

import torch

import torchflow as tf

torch.manual_seed(0)
n, m = 300, 1500
label = torch.arange(n) % 2
u, v = torch.randint(n, (2, m))  # half of the edges join the two classes
features = torch.randn(m, 4)
features[:, 0] += 4 * (label[u] == label[v])  # one feature indicates intra-class edges, with noise
g = tf.Graph.from_edges(u, v, num_nodes=n)
labelled, train, test = torch.arange(n).split([30, 120, 150])

score = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(score.parameters(), lr=0.2)


def predict_labels(weight: torch.Tensor | None) -> torch.Tensor:
    return tf.harmonic(g, labelled, label[labelled].float(), weight=weight)


def compute_conductances() -> torch.Tensor:
    return 1e-4 + score(features)[:, 0].sub(2).sigmoid()


def compute_accuracy(weight: torch.Tensor | None) -> float:
    return float((predict_labels(weight)[test].round() == label[test]).float().mean())


for _ in range(40):
    optimizer.zero_grad()
    (predict_labels(compute_conductances())[train] - label[train]).square().mean().backward()
    optimizer.step()

before, after = compute_accuracy(None), compute_accuracy(compute_conductances())
print(f"test accuracy: {before:.0%} with equal weights, {after:.0%} with learned ones")
assert after > 0.9 > before
