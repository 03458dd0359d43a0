"""Exact resistances and centralities."""

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import compute_pseudoinverse, require_close
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.benchmarks import require_condition


@register_case("total_resistance", "mesh", 6_000)
def create_total_resistance(g: tf.Graph) -> Job:
    expected = g.num_nodes * compute_pseudoinverse(g).trace()
    return Job(lambda: tf.total_resistance(g), lambda total: require_close(total, expected))


@register_case("current_flow_closeness", "mesh", 6_000)
def create_closeness(g: tf.Graph) -> Job:
    diagonal = compute_pseudoinverse(g).diagonal()
    expected = 1 / (g.num_nodes * diagonal + diagonal.sum())
    return Job(lambda: tf.current_flow_closeness(g), lambda each: require_close(each, expected))


@register_case("current_flow_betweenness, edge_current_flow_betweenness", "mesh", 6_000)
def create_betweenness(g: tf.Graph) -> Job:
    def check_result(scores: list[Tensor]) -> None:
        """A node carries half of its edges' currents, except for the pairs that end at it."""
        by_node, by_edge = scores
        require_close(by_node, (g.incidence().abs().T @ by_edge - (g.num_nodes - 1)) / 2)

    functions = tf.current_flow_betweenness, tf.edge_current_flow_betweenness
    return Job(lambda: [function(g, normalized=False) for function in functions], check_result)


@register_case("resistance_shortcuts", "mesh", 6_000)
def create_shortcuts(g: tf.Graph) -> Job:
    def check_result(added: Tensor) -> None:
        weight = torch.cat((g.weight, g.weight.new_ones(added.shape[1])))
        rewired = tf.Graph.from_edges(*torch.cat((g.edges, added), 1), weight)
        is_lower = compute_pseudoinverse(rewired).trace() < compute_pseudoinverse(g).trace()
        require_condition(bool(is_lower), "the total resistance did not decrease")

    return Job(lambda: tf.resistance_shortcuts(g, 8), check_result)
