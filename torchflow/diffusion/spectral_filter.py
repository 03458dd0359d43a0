"""Any function of a Laplacian, such as a learned filter, applied to node values."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchflow.diffusion import dense_filter
from torchflow.diffusion.blocks import DiffusionBlock
from torchflow.diffusion.normalized_laplacian import DiffusionNormalization, NormalizedLaplacian
from torchflow.diffusion.polynomial import Report
from torchflow.diffusion.walks import create_laplacian
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph import GraphInput
from torchflow.graph.tensors import as_tensor
from torchflow.linalg.chebyshev import compute_chebyshev_coefficients
from torchflow.progress import Callback
from torchflow.torch_compat import is_autograd_active, is_transform_active
from torchflow.validation import check_tolerance

MAX_SHORT_DEGREE = 2**10  # above it, small components use their eigenvectors
MAX_DEGREE = 2**14
PERTURBATION = 1e-2  # of the parameters, relative to each
NARROW_DTYPES = torch.float32, torch.float16, torch.bfloat16


@entry_point
def apply_spectral_filter(
    g: Any,
    x: Any,
    function: Callable[[Tensor], Tensor],
    *,
    weight: Any = None,
    normalization: DiffusionNormalization = None,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return function(L) x, differentiable in `x`, the weights and the parameters of `function`.

    It is a Chebyshev expansion on an interval from 0 to a bound on L, which is 2 if normalized. A
    function with kinks or jumps, such as a ReLU network, needs a high degree. For it, components of
    up to 4,096 nodes use their eigenvectors instead, which gives only first derivatives.

    Args:
        g: a `Graph`, or any input that converts to one.
        x: node values, (n,) or (n, k).
        function: maps a (q,) tensor of eigenvalues to (q,) values, or to (q, k) for a filter for
            each column. It is called several times, and its operations run in float64.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        normalization: as in `heat_kernel`. Default None.
        rtol: the error, as in `heat_kernel`, relative to x times the largest absolute value of
            `function` on the interval. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values.

    Raises:
        ConvergenceError: if a large component would need a degree above 16,384.

    >>> apply_spectral_filter(Graph.from_edges([0], [1]), [1, 0], lambda value: 1 / (1 + value))
    tensor([0.6667, 0.3333], dtype=torch.float64)
    """
    graph_input, rtol = GraphInput.from_input(g, weight), check_tolerance(rtol, "rtol")
    if not callable(function):
        raise InputError(
            f"function must be a callable on a tensor of eigenvalues, got {function!r}"
        )
    laplacian = create_laplacian(graph_input, normalization)
    points = torch.linspace(0, 1, 3, dtype=torch.float64, device=graph_input.graph.device)
    filter_count = len(_evaluate_filters(function, points))
    # Like a time in `heat_kernel`, a filter applies to all columns or to one.
    parameters = [[0] * filter_count] if filter_count > 1 else 0
    block = DiffusionBlock.from_input(graph_input, x, parameters, "function(eigenvalues)")

    def evaluate_filters(points: Tensor, *, perturb: bool = False) -> Tensor:
        values = _evaluate_filters(function, points * laplacian.unit, perturb)
        return values[None] if block.parameters.per_column else values[:, None]

    result = block.run_tasks(
        [([0], partial(_apply_filters, laplacian, evaluate_filters, rtol))], callback
    )
    return block.restore_shape(result)[0] if filter_count > 1 else block.restore_shape(result)


def _apply_filters(
    laplacian: NormalizedLaplacian,
    evaluate: Callable[..., Tensor],
    rtol: float,
    x: Tensor,
    report: Report,
) -> Tensor:
    bound = laplacian.max_eigenvalue_bound

    def evaluate_probes(points: Tensor, values: Tensor) -> Tensor | None:
        """Return functions that need as many terms as the derivatives, even of a zero filter."""
        if not (is_autograd_active(values) or laplacian.tracks_weights):
            return None
        # Forward mode does not mark the parameters, so it gets at least 32 terms.
        decay = (points * ((-64 if is_transform_active(values) else -1) / bound)).exp()
        with torch.no_grad():
            perturbed = evaluate(points, perturb=True).flatten(0, 1)
        return torch.cat((decay[None], perturbed.where(perturbed.isfinite().all(1, True), 0)))

    compute_series = partial(
        compute_chebyshev_coefficients,
        *(evaluate, (0.0, bound)),
        rtol=laplacian.scale_tolerance(rtol),
        device=x.device,
        probe=evaluate_probes,
    )
    if laplacian.is_ill_scaled:
        raise InputError(
            "the degrees of a component differ by over 1e14, so rounding would dominate; "
            'set the smallest weights to 0, or use normalization="symmetric"'
        )
    with suppress(ConvergenceError):
        return laplacian.apply_series(compute_series(max_degree=MAX_SHORT_DEGREE), x, report)
    if (result := dense_filter.apply_filters(laplacian, evaluate, x, report)) is not None:
        return result
    with suppress(ConvergenceError):
        return laplacian.apply_series(compute_series(max_degree=MAX_DEGREE), x, report)
    raise ConvergenceError(
        f"no polynomial of degree {MAX_DEGREE} matches function to rtol={rtol:g} from 0 to "
        f"{bound * laplacian.unit:g}, and a component has over {dense_filter.MAX_NODES} nodes; use "
        "a smooth function (such as SiLU or tanh in place of ReLU), or a larger rtol"
    )


def _evaluate_filters(
    function: Callable[[Tensor], Tensor], points: Tensor, perturb: bool = False
) -> Tensor:
    """Return the (filters, q) values of `function`."""
    with _Float64Mode(perturb):
        result = function(points.clone())
    values = as_tensor(result, "function(eigenvalues)", points.device).double()
    if values.ndim not in (1, 2) or len(values) != len(points) or not values.numel():
        raise InputError(
            f"function maps {len(points)} eigenvalues to shape {tuple(values.shape)}; it must "
            "return one row for each, (q,) or (q, k)"
        )
    return values[None] if values.ndim == 1 else values.T


class _Float64Mode(TorchFunctionMode):
    """Runs operations in float64, since no polynomial matches the rounding errors of float32.

    With `perturb`, it also changes each operand that requires a gradient.
    """

    def __init__(self, perturb: bool) -> None:
        self._perturb = perturb

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = Tensor.double if function is Tensor.float else function
        kwargs = {name: self._convert_argument(value) for name, value in (kwargs or {}).items()}
        result = function(*map(self._convert_argument, args), **kwargs)
        return self._convert_argument(result) if isinstance(result, Tensor) else result

    def _convert_argument(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._convert_argument, value))
        if isinstance(value, torch.dtype) and value in NARROW_DTYPES:
            return torch.float64
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if not (self._perturb and value.requires_grad):
            return value.double()
        value = value.detach().double()
        direction = torch.arange(value.numel(), device=value.device).view(value.shape).sin() + 2
        return value + PERTURBATION * direction * value.where(value != 0, 1)
