"""Matrix multiplicative weights for matrices too large to store."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchflow.dispatch import check_device
from torchflow.errors import InputError
from torchflow.linalg.exponential import scaled_exp_multiply
from torchflow.linalg.lanczos import eigenvalue_bounds
from torchflow.linalg.linear_operator import Operator
from torchflow.linalg.sparse_matrix import SparseMatrix
from torchflow.validation import (
    check_count,
    check_positive,
    check_seed,
    check_tolerance,
    create_generator,
)

STABILITY_FACTOR = 1.5  # per unit of ‖loss‖²/η, against 1/2 for the exact algorithm


class SketchedMatrixWeights:
    """Play X = V Vᵀ, where the (n, rank) embedding V is exp(-L / 2η) G scaled to trace 1.

    G is Gaussian and resampled each round, so X estimates exp(-L/η) / Tr exp(-L/η) and preserves
    the distances between rows to about 1/√rank. A round costs one Lanczos run on `rank` columns.

    `bound` is η log(4 n rank) + 3Tρ² / 2η, after Carmon, Duchi, Sidford and Tian (COLT 2019). It
    holds in expectation for losses that do not depend on the round's G; a loss chosen from V needs
    a rank of order log(n)/ε² for an error of ερ per round.

    Args:
        n: the number of rows of a loss matrix.
        width: an upper bound ρ on the spectral norm of each loss. It is not checked.
        eta, horizon: a fixed η, or the number of rounds T for which to tune it. Pass exactly one.
        rank: the number of columns of V; 16 by default.
        operator: a linear map from a tensor of coefficients, such as edge weights, to a product x ↦
            A x on float64 blocks. By default a loss is a symmetric sparse or dense matrix.
        rtol: the relative tolerance of the matrix exponential; 1e-4 by default.
        seed: the seed of G; 0 by default.
        device, dtype: those of V; torch's defaults if omitted.
    """

    def __init__(
        self,
        n: int,
        *,
        width: float,
        eta: float | None = None,
        horizon: int | None = None,
        rank: int = 16,
        operator: Callable[[Tensor], Operator] | None = None,
        rtol: float = 1e-4,
        seed: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = check_count(n, "n", 1), check_count(rank, "rank", 1)
        self._width, self._range = check_positive(width, "width"), math.log(4 * n * rank)
        if eta is not None and horizon is None:
            self.eta = check_positive(eta, "eta")
        elif eta is None and horizon is not None:
            self.eta = width * math.sqrt(
                STABILITY_FACTOR * check_count(horizon, "horizon", 1) / self._range
            )
        else:
            raise InputError("pass exactly one of eta and horizon")
        self.dtype = dtype or torch.get_default_dtype()
        self.steps = 0
        self.total_loss: Tensor | None = None
        self._operator = operator or self._create_operator
        self._rtol, self._seed = check_tolerance(rtol, "rtol"), check_seed(seed)
        device = check_device(device or torch.get_default_device())
        self._noise = torch.empty(shape, dtype=torch.float64, device=device)
        self._generator = create_generator(seed, self._noise.device)
        self._total_cost = self._noise.new_zeros(())
        self._embedding: Tensor | None = None

    def play(self) -> Tensor:
        """Return the (n, rank) embedding V of this round, which is constant until `update`."""
        return self._get_embedding().to(self.dtype)

    def update(self, loss: Tensor) -> None:
        """End the round with the cost Tr(Vᵀ A V), for the matrix A of `loss`."""
        embedding, loss = self._get_embedding(), loss.detach().double()
        if loss.layout != torch.strided:
            loss = loss.to_sparse_coo().coalesce()
        cost = (embedding * self._operator(loss)(embedding)).sum()
        total = torch.zeros_like(loss) if self.total_loss is None else self.total_loss
        total = loss + total if total.is_sparse else total + loss  # torch needs dense + sparse
        self.total_loss = total.coalesce() if total.is_sparse else total
        self._total_cost += cost
        self.steps += 1
        self._embedding = None

    def least_loss(self, *, rtol: float = 1e-3, failure: float = 1e-9) -> Tensor:
        """Return a lower bound on λ_min of the total loss, by `linalg.lanczos.eigenvalue_bounds`.

        Args:
            rtol: the relative tolerance of the bound; 1e-3 by default.
            failure: the largest probability that the bound is wrong; 1e-9 by default.
        """
        if self.total_loss is None:
            return torch.zeros_like(self._total_cost)
        product, like = self._operator(self.total_loss), self._noise[:, 0]
        return eigenvalue_bounds(product, like, rtol=rtol, failure=failure, seed=self._seed + 1)[0]

    @property
    def regret(self) -> Tensor:
        """The cumulative cost minus `least_loss()`, a tight upper bound on the regret."""
        return self._total_cost - self.least_loss()

    @property
    def bound(self) -> Tensor:
        """The theoretical upper bound on the expected regret after the rounds so far."""
        stability_term = STABILITY_FACTOR * self.steps * self._width * (self._width / self.eta)
        return torch.full_like(self._total_cost, self.eta * self._range + stability_term)

    def _get_embedding(self) -> Tensor:
        if self._embedding is None:
            sketch = self._noise.normal_(generator=self._generator)
            if self.total_loss is not None:
                product, time = self._operator(self.total_loss), -0.5 / self.eta
                sketch, log_norms = scaled_exp_multiply(product, sketch, time, rtol=self._rtol)
                sketch *= (log_norms - log_norms.max()).exp()
            self._embedding = sketch / sketch.norm()
        return self._embedding

    def _create_operator(self, matrix: Tensor) -> Operator:
        n = len(self._noise)
        if matrix.shape != (n, n):
            raise InputError(
                f"without operator=, loss must be ({n}, {n}), got {tuple(matrix.shape)}"
            )
        symmetric = (matrix + matrix.t()) / 2
        return (
            SparseMatrix.from_input(symmetric, "loss") if matrix.is_sparse else symmetric
        ).__matmul__

    def __repr__(self) -> str:
        n, rank = self._noise.shape
        return f"SketchedMatrixWeights({n}, rank={rank}, steps={self.steps})"
