"""One regularizer of each kind."""

import torch

from torchflow import online as on

N = 5
ON_SIMPLEX = [
    on.Entropy(on.Simplex(N)),
    on.Entropy(on.CappedSimplex(N, 0.3)),
    on.Euclidean(on.Simplex(N)),
    on.PNorm(on.Simplex(N), 1.2),
    on.SquareRoot(on.Simplex(N)),
    on.LogBarrier(on.Simplex(N)),
]
BOX = on.Box(N, -1.0, torch.arange(1.0, N + 1, device="cpu"))
REGULARIZERS = [
    *ON_SIMPLEX,
    on.Euclidean(on.Ball(N, 2.0)),
    on.Euclidean(BOX),
    on.PNorm(on.Ball(N, 3.0, p=1.5), 1.5),
    on.BallBarrier(on.Ball(N, 2.0)),
    on.BoxBarrier(BOX),
    *map(on.Spectral, ON_SIMPLEX),
]


def make_gaussian_tensor(device, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).to(device)


def compute_violation(domain, x):
    """Return the largest constraint violation of the batch `x`, by the definitions."""
    x = x.double()
    if isinstance(domain, on.DensityMatrices):
        spectrum = torch.linalg.eigvalsh(x.permute(2, 0, 1)).T
        return max(
            (x - x.transpose(0, 1)).abs().max(), compute_violation(domain.spectrum, spectrum)
        )
    if isinstance(domain, on.Ball):
        return (x.norm(domain.p, dim=0) - domain.radius).max()
    if isinstance(domain, on.Box):
        upper = torch.as_tensor(domain.upper).to(x).reshape(-1, 1)
        return max((domain.lower - x).max(), (x - upper).max())
    return max(-x.min(), x.max() - getattr(domain, "cap", 1), (x.sum(0) - 1).abs().max())
