"""Maximum flow by electrical flows, against an exact combinatorial baseline."""

import numpy as np

from torchflow.benchmarks import Task, flow_problems, require_condition
from torchflow.benchmarks.files import read_max_flow_arrays
from torchflow.benchmarks.flow_baselines import ArcList, solve_or_tools
from torchflow.benchmarks.flow_problems import PROBLEMS, Arrays
from torchflow.benchmarks.tasks.flow import compute_cut_capacity, compute_flow_value, solve_max_flow
from torchflow.flow import MaxFlow


def create_cubic_genrmf(edges: int) -> Arrays:
    side = max(2, round((edges / 3) ** (1 / 3)))
    return flow_problems.create_genrmf(side, side)


def check_answer(p: Arrays, answer: MaxFlow | np.ndarray) -> dict[str, float]:
    """An exact baseline returns only a cut, whose capacity is recorded for comparison."""
    if isinstance(answer, np.ndarray):
        return {"cut": compute_cut_capacity(p, answer)}
    bound = compute_cut_capacity(p, answer.source_side.cpu().numpy())
    require_condition(
        compute_flow_value(p, answer.flow.cpu().numpy()) >= (1 - 1e-6) * bound,
        "the gap exceeds 1e-6",
    )
    return {"cut": bound, "rounds": answer.rounds}


flow = Task(
    'max_flow(method="electrical") to a gap of 1e-6, from arrays.',
    inputs={
        "2d-grid": PROBLEMS["2d-grid"],
        "3d-grid": PROBLEMS["3d-grid"],
        "genrmf": create_cubic_genrmf,
        # Held out: no parameter was tuned on them.
        "road": PROBLEMS["road"],
        "genrmf-long": PROBLEMS["genrmf-long"],
    },
    size=lambda p: len(p.u),
    check=check_answer,
    edges=[3_000_000],
    timeout=25,
    covers=["max_flow"],
    read=read_max_flow_arrays,
)
flow.register("torchflow")(lambda p, device: solve_max_flow(p, device, method="electrical"))
flow.register("OR-Tools")(lambda p: solve_or_tools(ArcList.from_arrays(p)))
