"""Average regret on random losses, where an adversary sets the loss of the leading expert to 1.

Follow-the-leader has linear regret. The average regret of each regularized learner stays under its
bound, which decreases as 1/√T.
"""

import torch

from torchflow import online

EXPERTS, ROUNDS = 8, 1024
simplex = online.Simplex(EXPERTS)
learners = {
    "follow the leader": online.FollowTheLeader(simplex),
    "entropy, tuned": online.MultiplicativeWeights(EXPERTS, horizon=ROUNDS, width=1),
    "entropy, adaptive": online.MultiplicativeWeights(EXPERTS),
    "square root": online.FollowTheRegularizedLeader(online.SquareRoot(simplex)),
    "Euclidean": online.FollowTheRegularizedLeader(online.Euclidean(simplex)),
}
random_losses = torch.rand(ROUNDS, EXPERTS, generator=torch.Generator().manual_seed(0)).round()
reported_steps = [4, 16, 64, 256, ROUNDS]

print(
    f"{'regret (bound) per round':26}"
    + "".join(f"{f'T = {reported_step}':>15}" for reported_step in reported_steps)
)
for name, learner in learners.items():
    curve = ""
    for step in range(1, ROUNDS + 1):
        loss = random_losses[step - 1].clone()
        loss[learner.play().argmax()] = 1
        learner.update(loss)
        if step in reported_steps:
            curve += f"{learner.average_regret:.3f} ({learner.average_bound:.3f})".rjust(15)
    print(f"{name:26}{curve}")
