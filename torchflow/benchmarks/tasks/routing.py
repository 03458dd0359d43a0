"""Concurrent flow against HiGHS, oblivious routing, and the reading of trips."""

import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy import sparse

import torchflow as tf
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.commodities import NETWORKS, Commodities, verify_certificate
from torchflow.benchmarks.families import FAMILIES

EPS = 0.01


def run_torchflow(p: Commodities, device: str = "cpu") -> tuple[float, np.ndarray, np.ndarray]:
    g = tf.Graph.from_edges(p.u, p.v, p.capacity, device=device)
    result = tf.concurrent_flow(g, p.sources, p.sinks, p.demands, eps=EPS)
    return float(result.value), result.flow.cpu().numpy(), result.lengths.cpu().numpy()


def solve_highs(solver: str, p: Commodities) -> float:
    """The program with a variable for each source and arc, stopped at a gap of 1%."""
    import highspy

    supplies, m = p.supplies / p.demands.mean(), len(p.u)
    arcs, count = sparse.hstack([p.incidence, -p.incidence]), supplies.shape[1]
    balance = [sparse.kron(sparse.eye(count), arcs), -supplies.T.reshape(-1, 1)]
    matrix = sparse.block_array(
        [balance, [sparse.hstack([sparse.eye(m)] * 2 * count), None]], format="csc"
    )
    rows, columns = matrix.shape
    lower, upper = np.zeros(rows), np.r_[np.zeros(rows - m), p.capacity / p.demands.mean()]
    cost, model = np.r_[np.zeros(columns - 1), -1], highspy.Highs()
    model.setOptionValue("output_flag", False)
    model.setOptionValue("solver", solver)
    model.setOptionValue("run_crossover", "off")
    model.setOptionValue("ipm_optimality_tolerance", EPS / 10)
    model.setOptionValue("pdlp_optimality_tolerance", EPS / 10)
    model.addRows(rows, lower, upper, 0, [], [], [])
    limits = np.zeros(columns), np.full(columns, math.inf)
    model.addCols(columns, cost, *limits, matrix.nnz, matrix.indptr, matrix.indices, matrix.data)
    model.run()
    return -model.getObjectiveValue()


def check_answer(p: Commodities, answer: Any) -> dict[str, float]:
    """Verify torchflow's certificate. A baseline need only be within 1% of those bounds."""
    certificate = answer if isinstance(answer, tuple) else run_torchflow(p)
    value, bound = certificate[0], verify_certificate(p, *certificate)
    require_condition(value >= (1 - EPS) * bound, f"the gap is {1 - value / bound:.3f}")
    if certificate is answer:
        return {"value": value, "bound": bound}
    require_condition(
        (1 - EPS) * value <= answer <= (1 + EPS) * bound, f"the value is {answer:.4g}"
    )
    return {"value": answer}


concurrent = Task(
    "The largest concurrent flow of up to 100 sources, to 1%, from arrays.",
    inputs=NETWORKS,
    size=lambda p: len(p.u),
    check=check_answer,
    edges=[10_000],
    timeout=8,
    quick_edges=60,
    covers=["concurrent_flow"],
)
concurrent.register("torchflow")(run_torchflow)
concurrent.register("HiGHS IPM", package="highspy")(partial(solve_highs, "ipm"))
concurrent.register("HiGHS PDLP", package="highspy")(partial(solve_highs, "pdlp"))


def create_demands(g: tf.Graph) -> np.ndarray:
    demand = np.random.default_rng(0).normal(size=(g.num_nodes, 16))
    return demand - demand.mean(0)


def run_routing(rounds: int, g: tf.Graph, device: str) -> tuple[float, np.ndarray]:
    routing = tf.oblivious_routing(g.to(device), rounds=rounds)
    return float(routing.ratio), routing(create_demands(g)).cpu().numpy()


def check_routing(g: tf.Graph, answer: tuple[float, np.ndarray]) -> dict[str, float]:
    (ratio, flow), (u, v), outflow = answer, g.edges.numpy(), -create_demands(g)
    np.add.at(outflow, u, flow)
    np.add.at(outflow, v, -flow)
    require_condition(abs(outflow).max() <= 1e-6, "the flows do not meet the demands")
    return {"ratio": ratio}


oblivious = Task(
    "An oblivious routing with its estimated ratio, and the flows of 16 demands.",
    inputs={name: FAMILIES[name] for name in ("mesh", "grid", "contrast", "road", "power-law")},
    size=lambda g: g.num_edges,
    check=check_routing,
    edges=[30_000],
    quick_edges=60,
    covers=["oblivious_routing", "ObliviousRouting"],
)
oblivious.register("torchflow")(partial(run_routing, 8))
oblivious.register("torchflow, no reweighting")(partial(run_routing, 0))


def create_trips_text(entries: int) -> str:
    zones = math.isqrt(entries)
    row = "".join(f"{zone + 1:5} : 1.5;" + "\n" * (zone % 5 == 4) for zone in range(zones))
    return f"<NUMBER OF ZONES> {zones}\n" + "".join(
        f"\nOrigin {i + 1}\n{row}" for i in range(zones)
    )


trips = Task(
    "Writing the text of a TNTP trips file, and reading it.",
    inputs={"all pairs": create_trips_text},
    size=lambda text: text.count(":"),
    check=lambda text, total: require_condition(
        total == 1.5 * (text.count(":") - text.count("Origin")), "the total is wrong"
    ),
    covers=["read_trips"],
)


@trips.register("torchflow")
def read_trips(text: str) -> float:
    with TemporaryDirectory() as directory:
        Path(directory, "trips.tntp").write_text(text)
        return float(tf.read_trips(Path(directory, "trips.tntp")).demands.sum())
