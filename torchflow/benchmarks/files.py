"""Users' files as the inputs of tasks whose baselines accept less than torchflow does."""

from pathlib import Path

import numpy as np
from torch import Tensor

import torchflow as tf
from torchflow.benchmarks import flow_problems, min_cost_problems


def select_largest_component(g: tf.Graph) -> tf.Graph:
    """Return the largest component, without its loops and zero weights."""
    label, (u, v) = g.components(), g.edges
    is_kept = (u != v) & (g.weight != 0)
    if not is_kept.any():
        raise tf.InputError("the graph has no edge between two nodes")
    is_kept &= label[u] == label.bincount().argmax()
    return tf.Graph.from_edges(
        *g.edges[:, is_kept].unique(return_inverse=True)[1], g.weight[is_kept]
    )


def read_connected_graph(path: Path) -> tf.Graph:
    return select_largest_component(tf.read(path))


def read_max_flow_arrays(path: Path) -> flow_problems.Arrays:
    """Read a flow problem that names its terminals, such as a DIMACS `max` file."""
    g, source, sink, reverse = tf.read_flow_problem(path)
    capacities = [
        None if each is None else _to_integers(each, path) for each in (g.weight, reverse)
    ]
    nodes = np.arange(g.num_nodes)
    masks = (
        np.isin(nodes, list(each) if isinstance(each, set) else each) for each in (source, sink)
    )
    return flow_problems.Arrays(*g.edges.numpy(), *capacities, *masks)


def read_min_cost_arrays(path: Path) -> min_cost_problems.Problem:
    problem = tf.read_min_cost_problem(path)
    if problem.lower_bound is not None and problem.lower_bound.any():
        raise tf.InputError(f"{path}: the baseline takes no lower bounds")
    fields = problem.supply, problem.cost, problem.graph.weight
    return min_cost_problems.Problem(
        problem.graph.edges.numpy(), *(_to_integers(each, path) for each in fields)
    )


def _to_integers(values: Tensor, path: Path) -> np.ndarray:
    if not ((values == values.long()) & (values.abs() < 2**31)).all():
        raise tf.InputError(f"{path}: the baselines need integers below 2**31")
    return values.long().numpy()
