"""Minimum cuts: one, many, tiny, and by every method."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

import torchflow as tf
from torchflow.benchmarks import Task, UnavailableError, map_on_cores, require_condition
from torchflow.benchmarks.files import read_max_flow_arrays
from torchflow.benchmarks.flow_baselines import BASELINES, ArcList
from torchflow.benchmarks.flow_problems import PROBLEMS, Arrays, create_noisy_images
from torchflow.flow import GraphCut, MaxFlow

COLUMNS = 64


class CutProblems(NamedTuple):
    """Problems on one graph: as columns for torchflow, and one by one for the baselines."""

    columns: Arrays
    instances: list[Arrays]
    arc_lists: list[ArcList]
    optima: list[int]


def solve_max_flow(p: Arrays, device: str = "cpu", **options: Any) -> MaxFlow:
    g = tf.Graph.from_edges(p.u, p.v, num_nodes=len(p.source), device=device)
    return tf.max_flow(
        g, p.source, p.sink, weight=p.forward, reverse_capacity=p.backward, **options
    )


def compute_cut_capacity(p: Arrays, side: np.ndarray) -> int:
    side = (side[: len(p.source)] | p.source) & ~p.sink
    return int(p.forward @ (side[p.u] > side[p.v]) + p.reverse @ (side[p.u] < side[p.v]))


def compute_flow_value(p: Arrays, flow: np.ndarray) -> float:
    outflow = np.bincount(p.u, flow, len(p.source)) - np.bincount(p.v, flow, len(p.source))
    value = outflow[p.source].sum()
    require_condition(
        ((-p.reverse <= flow) & (flow <= p.forward)).all(), "the flow exceeds a capacity"
    )
    require_condition(
        (abs(outflow[~(p.source | p.sink)]) <= 1e-9 * value).all(), "the flow is not conserved"
    )
    return value


def create_cut_problems(family: Callable[..., Arrays], count: int, edges: int) -> CutProblems:
    """Return one problem per seed, with its optimum from a verified flow."""
    instances = [family(edges, seed) for seed in range(count)]
    columns = instances[0]
    if count > 1:
        fields = ("forward", "source", "sink")
        columns = replace(
            columns, **{f: np.stack([vars(p)[f] for p in instances], 1) for f in fields}
        )
    optima = [round(compute_flow_value(p, solve_max_flow(p).flow.numpy())) for p in instances]
    return CutProblems(columns, instances, list(map(ArcList.from_arrays, instances)), optima)


def read_cut_problem(path: Path) -> CutProblems:
    return create_cut_problems(lambda *_: read_max_flow_arrays(path), 1, 0)


def check_cuts(problem: CutProblems, sides: Any) -> None:
    actual = [
        compute_cut_capacity(p, side) for p, side in zip(problem.instances, sides, strict=True)
    ]
    require_condition(actual == problem.optima, "a cut is larger than a feasible flow")


def run_torchflow(problem: CutProblems, device: str) -> np.ndarray:
    return np.atleast_2d(solve_max_flow(problem.columns, device).source_side.cpu().numpy().T)


def run_on_cores(baseline: Callable[[ArcList], Any], problem: CutProblems) -> list[Any]:
    return map_on_cores(baseline, problem.arc_lists)


def create_min_cut_task(summary: str, count: int, edges: int) -> Task:
    # The seed of GENRMF draws the graph too, so it makes no columns.
    names = [name for name in PROBLEMS if count == 1 or not name.startswith("genrmf")]
    task = Task(
        summary,
        inputs={name: partial(create_cut_problems, PROBLEMS[name], count) for name in names},
        size=lambda problem: len(problem.columns.u),
        check=check_cuts,
        edges=[edges],
        quick_edges=100,
        timeout=4,
        covers=["max_flow"],
        read=read_cut_problem if count == 1 else None,
    )
    task.register("torchflow")(run_torchflow)
    for name, baseline in BASELINES.items():
        task.register(name)(partial(run_on_cores, baseline))
    return task


single = create_min_cut_task("One exact minimum cut, from arrays.", 1, 400_000)
batch = create_min_cut_task(f"{COLUMNS} exact minimum cuts on one graph.", COLUMNS, 20_000)


class Images(NamedTuple):
    """(count, side, side) evidence for the foreground, and the cost of a boundary between pixels.

    With `is_weighted`, that cost falls with the pixels' difference, as in `Graph.from_grid`.
    """

    evidence: np.ndarray
    smoothing: float
    is_weighted: bool


def create_images(
    count: int, noise: float, smoothing: float, is_weighted: bool, edges: int
) -> Images:
    side = max(3, round((edges / count / 2) ** 0.5))
    return Images(create_noisy_images(count, side, noise), smoothing, is_weighted)


def compute_boundary_costs(p: Images, image: np.ndarray) -> list[Any]:
    """Return the costs between the rows of `image`, and between its columns."""
    if not p.is_weighted:
        return [p.smoothing] * 2
    squares = [np.diff(image, axis=axis) ** 2 for axis in (0, 1)]
    scale = 2 * sum(each.sum() for each in squares) / sum(each.size for each in squares)
    return [p.smoothing * np.exp(-each / scale).clip(min=1e-6) for each in squares]


def compute_energy(p: Images, labels: Any) -> float:
    energy = p.evidence[~np.asarray(labels)].sum()
    for image, side in zip(p.evidence, labels, strict=True):
        costs = compute_boundary_costs(p, image)
        energy += sum((costs[axis] * np.diff(side, axis=axis)).sum() for axis in (0, 1))
    return energy


def segment_images(p: Images, device: str = "cpu") -> GraphCut:
    g = tf.Graph.from_grid(
        p.evidence if p.is_weighted else p.evidence.shape, batch_axis=0, device=device
    )
    weight = p.smoothing * g.weight if p.is_weighted else p.smoothing
    return tf.solve_graph_cut(g, p.evidence.ravel(), 0, weight=weight)


def check_segmentation(p: Images, labels: Any) -> None:
    energy, bound = compute_energy(p, labels), segment_images(p).bound.sum().item()
    require_condition(math.isclose(energy, bound, rel_tol=1e-9), f"{energy=} differs from {bound=}")


def run_graph_cut(p: Images, device: str) -> np.ndarray:
    return segment_images(p, device).source_side.cpu().numpy().reshape(p.evidence.shape)


def run_pymaxflow_loop(p: Images) -> list[np.ndarray]:
    import maxflow

    labels = []
    for image in p.evidence:
        graph = maxflow.Graph[float](image.size, 2 * image.size)
        nodes = graph.add_grid_nodes(image.shape)
        if p.is_weighted:
            for axis, cost in enumerate(compute_boundary_costs(p, image)):
                structure = np.zeros((3, 3))
                structure[2 - axis, 1 + axis] = 1
                weights = np.pad(cost, [(0, 1 - axis), (0, axis)])
                graph.add_grid_edges(nodes, weights, structure, symmetric=True)
        else:
            structure = maxflow.vonNeumann_structure(2, directed=True)
            graph.add_grid_edges(nodes, p.smoothing, structure, symmetric=True)
        graph.add_grid_tedges(nodes, image, 0)
        graph.maxflow()
        labels.append(~graph.get_grid_segments(nodes))
    return labels


def create_segmentation_task(summary: str, count: int) -> Task:
    settings = {
        "uniform": (0.5, 0.5, False),
        "uniform-noisier": (1.0, 1.0, False),
        "contrast": (0.5, 0.5, True),
        "contrast-noisier": (1.0, 1.0, True),
        # Held out: no parameter was tuned on them.
        "uniform-cleaner": (0.3, 0.2, False),
        "contrast-smoother": (0.7, 2.0, True),
    }
    task = Task(
        summary,
        inputs={name: partial(create_images, count, *each) for name, each in settings.items()},
        size=lambda p: 2 * p.evidence.size,
        check=check_segmentation,
        edges=[count * 2 * 512**2],
        covers=["solve_graph_cut"],
    )
    task.register("torchflow")(run_graph_cut)
    task.register("PyMaxflow")(run_pymaxflow_loop)
    return task


one_image = create_segmentation_task("A noisy 512 x 512 image, from its pixels to its labels.", 1)
eight_images = create_segmentation_task("8 noisy 512 x 512 images, from pixels to labels.", 8)


class SmallProblem(NamedTuple):
    g: tf.Graph
    network: nx.Graph
    source: int
    sink: int


def create_small_problem(family: Callable[..., Arrays], edges: int) -> SmallProblem:
    p = family(edges)
    g = tf.Graph.from_edges(p.u, p.v, p.forward)
    return SmallProblem(g, g.to_networkx(), int(p.source.argmax()), int(np.flatnonzero(p.sink)[-1]))


def run_networkx(method: Callable[..., Any] | None, p: SmallProblem) -> int:
    return nx.maximum_flow(p.network, p.source, p.sink, "weight", method)[0]


small = Task(
    "A maximum flow on about 100 edges, from each library's own graph.",
    inputs={
        name: partial(create_small_problem, PROBLEMS[name])
        for name in ("2d-grid", "mesh", "road", "power-law")
    },
    size=lambda p: p.g.num_edges,
    check=lambda p, value: require_condition(value == run_networkx(None, p), "the value is wrong"),
    edges=[100],
    quick_edges=100,
)
small.register("torchflow")(lambda p: tf.max_flow(p.g, p.source, p.sink).exact)
small.register("NetworkX")(partial(run_networkx, None))
small.register("NetworkX Edmonds–Karp")(partial(run_networkx, nx.flow.edmonds_karp))


def check_gap(p: Arrays, result: MaxFlow) -> dict[str, float]:
    value = compute_flow_value(p, result.flow.cpu().numpy())
    bound = compute_cut_capacity(p, result.source_side.cpu().numpy())
    require_condition(value >= 0.95 * bound, f"the gap is {1 - value / bound:.3f}")
    return {"rounds": result.rounds}


def solve_to_five_percent(method: str, p: Arrays, device: str) -> MaxFlow:
    return solve_max_flow(p, device, method=method, eps=0.05)


methods = Task(
    "Each iterative method, to a gap of 5%.",
    inputs={name: PROBLEMS[name] for name in ("2d-grid", "mesh", "road")},
    size=lambda p: len(p.u),
    check=check_gap,
    edges=[20_000],
    quick_edges=100,
)
for method in ("electrical", "mwu", "paths"):
    methods.register(f"torchflow {method}")(partial(solve_to_five_percent, method))


def create_random_graphs(is_directed: bool, edges: int) -> list[Arrays]:
    """Graphs of 60 edges on average, with loops, parallel edges, zeros and terminal sets."""
    rng, problems = np.random.default_rng(0), []
    for _ in range(edges // 60):
        size = rng.integers(4, 41)
        u, v = rng.integers(size, size=(2, round(size * rng.uniform(1.5, 4))))
        rank, ends = rng.permutation(size), rng.integers(1, 2 + size // 8)
        forward, backward = rng.integers(0, rng.choice([2, 30, 10**6]), (2, len(u)))
        backward = backward * (rng.random(len(u)) < 0.2) if is_directed else None
        problems.append(Arrays(u, v, forward, backward, rank < ends, rank >= size - ends))
    return problems


def check_agreement(problems: list[Arrays], bounds: np.ndarray) -> dict[str, float]:
    """Check that the bounds contain the optimum of OR-Tools, or of SciPy without OR-Tools."""
    try:
        sides = [BASELINES["OR-Tools"](ArcList.from_arrays(p)) for p in problems]
    except ImportError:
        sides = [BASELINES["SciPy"](ArcList.from_arrays(p)) for p in problems]
    optima = np.array(list(map(compute_cut_capacity, problems, sides)))
    value, bound, gap = bounds
    require_condition(
        ((value <= optima * (1 + 1e-9)) & (optima <= bound)).all(), "an optimum is outside"
    )
    return {"graphs": len(problems), "largest gap": gap.max(), "equal": int(sum(optima == bound))}


def join_problems(problems: list[Arrays], device: str) -> tuple[tf.Graph, Any, Any, Any]:
    """Return the batch, its source and sink masks, and its reverse capacities or None."""
    graphs = [tf.Graph.from_edges(p.u, p.v, p.forward, num_nodes=len(p.source)) for p in problems]
    source, sink, reverse = (
        np.concatenate([getattr(p, name) for p in problems])
        for name in ("source", "sink", "reverse")
    )
    g = tf.Graph.from_graphs(graphs, device=device)
    return g, source, sink, None if problems[0].backward is None else reverse


def solve_as_batch(method: Any, problems: list[Arrays], device: str) -> np.ndarray:
    g, source, sink, reverse = join_problems(problems, device)
    if reverse is not None and method in ("mwu", "paths"):
        raise UnavailableError(f"{method} needs an undirected graph")
    result = tf.max_flow(g, source, sink, reverse_capacity=reverse, method=method)
    return np.array([each.cpu().numpy() for each in (result.value, result.bound, result.gap)])


def solve_as_graph_cuts(method: Any, problems: list[Arrays], device: str) -> np.ndarray:
    g, *masks, reverse = join_problems(problems, device)
    capacities = (np.where(mask, np.inf, 0) for mask in masks)
    result = tf.solve_graph_cut(g, *capacities, reverse_capacity=reverse, method=method)
    return np.array([each.cpu().numpy() for each in (result.bound, result.value, result.gap)])


agreement = Task(
    "Seeded random graphs in one batch, by every method at its default gap, checked by OR-Tools.",
    inputs={
        "undirected": partial(create_random_graphs, False),
        "directed": partial(create_random_graphs, True),
    },
    size=lambda problems: sum(len(p.u) for p in problems),
    check=check_agreement,
    edges=[30_000],
)
for method in ("combinatorial", "push_relabel", "electrical", "mwu", "paths"):
    agreement.register(f"torchflow {method}")(partial(solve_as_batch, method))
for method in ("combinatorial", "push_relabel"):
    agreement.register(f"torchflow graph cut, {method}")(partial(solve_as_graph_cuts, method))
