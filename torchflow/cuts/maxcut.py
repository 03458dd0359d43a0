"""Maximum cuts, for weights of either sign."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.cuts.annealing import round_and_anneal
from torchflow.cuts.cut_input import CutInput, check_finite, format_result
from torchflow.cuts.relaxation import Relaxation
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError
from torchflow.progress import Callback, Progress
from torchflow.validation import check_choice, check_count, check_tolerance, create_generator

Method = Literal["low_rank", "multiplicative"]
LARGE_NODE_COUNT = 25_000  # above which eps=0.001 may need a higher rank and far more time
MIN_EPS = {"low_rank": 1e-6, "multiplicative": 1e-2}


@dataclass(frozen=True, eq=False, repr=False)
class MaxCut:
    """A heavy cut. Numbers are float64 scalars, or have an entry for each graph and column.

    Attributes:
        side: (n,) or (n, k) booleans.
        value: the weight of the edges between the sides.
        bound: an upper bound on the optimum of the relaxation, and so on every cut.
        gap: (bound - value) / bound, or 0 where they are equal.
        embedding: (n, r) or (n, r, k), a unit vector for each node.
        relaxed: Σ w (1 - v_i·v_j) / 2 over the edges, which `embedding` attains.
    """

    side: Tensor
    value: Tensor
    bound: Tensor
    gap: Tensor
    embedding: Tensor
    relaxed: Tensor

    def __repr__(self) -> str:
        return format_result(self, "value", "bound", "gap")


@entry_point
def max_cut(
    g: Any,
    *,
    weight: Any = None,
    eps: float | None = None,
    method: Method = "low_rank",
    sweeps: int | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> MaxCut:
    """Find a heavy cut, and the upper bound of the semidefinite relaxation.

    Args:
        g: a `Graph`, or anything that one of its constructors takes. Each graph of a batch is cut.
        weight: (m,), or (m, k) for k problems, of any sign. The default is the graph's weights.
        eps: the relative tolerance between `relaxed` and `bound`. Its default and its minimum
            depend on `method`; see [Cuts](cuts.md#maxcut).
        method: "low_rank" (default) takes gradient steps on the vectors (Burer and Monteiro).
            "multiplicative" is matrix multiplicative weights (Arora and Kale), which is slower.
        sweeps: the number of annealing sweeps after rounding. The default depends on the size.
        seed: of the random choices; 0 by default.
        callback: receives a `Progress` during both stages; none by default.

    Returns:
        A `MaxCut` with `side`, `value`, `bound`, `gap`, `embedding` and `relaxed`.

    Raises:
        ConvergenceError: if `eps` is not reached. Its `best` is a result with a valid bound.

    >>> max_cut(Graph.from_edges([0, 1, 2], [1, 2, 0], [2, 3, -1])).value
    tensor(5., dtype=torch.float64)
    """
    check_choice(method, "method", Method)
    eps = None if eps is None else check_tolerance(eps, "eps", MIN_EPS[method])
    sweeps = None if sweeps is None else check_count(sweeps, "sweeps")
    inputs = CutInput.from_input(g, weight, signed=True)
    batch, scale, is_low_rank = inputs.batch, inputs.weight_scale, method == "low_rank"
    if eps is None:
        is_large = batch.node_counts.max() > LARGE_NODE_COUNT
        eps = (5e-3 if is_large else 1e-3) if is_low_rank else 2e-2
    relaxation = Relaxation(batch, create_generator(seed, scale.device))
    if batch.adjacency.num_entries:
        iterates = relaxation.iterate_low_rank(eps) if is_low_rank else relaxation.iterate_mwu()
        relaxation_callback, annealing_callback = _split_callback(callback)
        vectors, relaxed, bound, converged = relaxation.maximize_objective(
            iterates, eps, relaxation_callback
        )
        side = round_and_anneal(relaxation, vectors, sweeps, annealing_callback)
        cut_weight = batch.graphs.sum(batch.compute_cut_degrees(side[:, None]))
        side &= batch.graphs.broadcast(cut_weight[:, 0] > 0)  # the empty cut beats a negative one
    else:
        vectors, converged = scale.new_ones(batch.num_nodes, 1), True
        side, relaxed, bound = vectors[:, 0] < 0, 0 * scale, 0 * scale
    side = inputs.restore_node_values(side)
    value = inputs.compute_cut_weight(side)
    relaxed, bound = (inputs.restore_graph_values(each * scale) for each in (relaxed, bound))
    bound = check_finite(bound, "the bound").maximum(value.detach())
    embedding = inputs.restore_node_values(vectors.to(inputs.graph_input.get_result_dtype()))
    gap = compute_relative_gap(value.detach(), bound)
    result = MaxCut(side, value, bound, gap, embedding, relaxed)
    if not converged:
        raise ConvergenceError(f"the relaxation did not reach eps={eps:g}; increase eps", result)
    return result


def _split_callback(callback: Callback | None) -> tuple[Callback | None, Callback | None]:
    """Return callbacks for the relaxation and the annealing, whose progress never decreases."""
    if callback is None:
        return None, None
    last = Progress(0, 0.0)

    def report_progress(start: float, stop: float, progress: Progress) -> None:
        nonlocal last
        fraction = start + (stop - start) * progress.fraction
        last = Progress(last.step + 1, max(last.fraction, fraction))
        callback(last)

    return partial(report_progress, 0, 0.7), partial(report_progress, 0.7, 1)
