"""Boost decision stumps on noisy labels, with and without a cap on each example's weight.

Plain multiplicative weights concentrates on the mislabelled examples. On the capped simplex no
weight exceeds 1/DENSITY times the average, and the majority vote has a lower test error.
"""

import torch

from torchflow import online

EXAMPLES, NOISE, DENSITY, ROUNDS = 600, 0.1, 0.4, 400
generator = torch.Generator().manual_seed(0)
train, test = (2 * torch.rand(size, 2, generator=generator) - 1 for size in (EXAMPLES, 5000))


def compute_true_labels(points: torch.Tensor) -> torch.Tensor:
    return (0.6 - points.square().sum(1)).sign()


def evaluate_stumps(points: torch.Tensor) -> torch.Tensor:
    """Return the ±1 vote of every stump on every point."""
    votes = (points[:, :, None] - torch.linspace(-1.1, 1.1, 45)).sign().flatten(1)
    return torch.cat((votes, -votes), 1)


flipped = torch.rand(EXAMPLES, generator=generator) < NOISE
margins = torch.where(flipped, -compute_true_labels(train), compute_true_labels(train))[
    :, None
] * evaluate_stumps(train)

for name, domain in {
    "plain": online.Simplex(EXAMPLES),
    "smooth": online.CappedSimplex(EXAMPLES, cap=1 / (DENSITY * EXAMPLES)),
}.items():
    booster = online.FollowTheRegularizedLeader(online.Entropy(domain), eta=4.0)
    stump_counts = torch.zeros(margins.shape[1])
    for _ in range(ROUNDS):
        best = (booster.play() @ margins).argmax()
        stump_counts[best] += 1
        booster.update(margins[:, best])  # an example that is classified well loses weight
    error = (
        ((evaluate_stumps(test) @ stump_counts).sign() != compute_true_labels(test)).float().mean()
    )
    noisy_weight = booster.play()[flipped].sum()
    print(f"{name:7} test error {error:.1%}, weight on wrong labels {noisy_weight:.0%}")
