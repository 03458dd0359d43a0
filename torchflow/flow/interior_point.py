"""Maximum flow by a primal-dual interior-point method, with one electrical flow per round.

Once the flow nearly saturates the best cut, `ExcessRouter` routes its excess. No bound on the
number of rounds is known.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchflow.flow.central_path import CentralPath
from torchflow.flow.certificate import Round
from torchflow.flow.network import GroundedNetwork
from torchflow.flow.newton_formulas import GAP_MARGIN
from torchflow.flow.problem import MaxFlowProblem
from torchflow.progress import estimate_progress

MAX_ROUNDS = 100
MAX_CORRECTIONS = 8  # electrical flows that route the final excess, if no spanning forest can
# Times the best cut, the excess with which the rounds may end. On a GPU a spanning forest takes
# more launches than a round, so there the rounds leave less of it.
CPU_MAX_EXCESS, GPU_MAX_EXCESS = 0.05, 4e-4
MIN_CG_LIMIT, MAX_CG_LIMIT = 6, 40  # the limit on a solve's iterations grows by 1 in each round


def solve_interior_point(
    problem: MaxFlowProblem,
    eps: float,
    callback: Callable[[Round], object] | None,
    *,
    repair: bool = True,
) -> tuple[Tensor, Tensor, int]:
    """Return the flow, the cut and the number of rounds. The caller checks the gap.

    Without `repair`, the flow keeps a small excess, for a caller that routes it itself.
    """
    network = GroundedNetwork(problem)
    is_cpu = network.backend.target.is_cpu
    with network.backend.reuse_buffers():
        path = CentralPath(network, eps, CPU_MAX_EXCESS if is_cpu else GPU_MAX_EXCESS)
        flow, side, rounds = _follow_central_path(path, eps, callback, repair)
    return (*network.restore_layout(flow, side), rounds)


def _follow_central_path(
    path: CentralPath, eps: float, callback: Callable[[Round], object] | None, repair: bool
) -> tuple[Tensor, Tensor, int]:
    for rounds in range(MAX_ROUNDS + 1):
        gap, is_done = path.status.gap, rounds == MAX_ROUNDS
        is_final = is_done or gap <= GAP_MARGIN * eps or not path.status.can_improve
        is_repair_due = is_final or path.status.estimated_gap <= GAP_MARGIN * eps
        if is_repair_due and not repair:
            flow, is_done = path.compute_flow(), True
        elif is_repair_due:
            flow, flow_gap = path.compute_feasible_flow(MAX_CORRECTIONS if is_final else 0)
            gap, is_done = min(gap, flow_gap), is_done or flow_gap <= 0.999 * eps
        if callback:
            bounds = torch.stack((path.lower, path.cut.capacity)) * path.network.unit
            lower, upper = map(path.network.batch.unstack_problems, bounds)
            callback(Round(rounds, estimate_progress(gap, eps), lower, upper))
        if is_done:
            break
        path.run_round(min(MIN_CG_LIMIT + rounds, MAX_CG_LIMIT))
    return flow, path.cut.side, rounds
