"""Separators, their lower bound, and partitions."""

import copy

import torchflow as tf
from benchmarks.gpu.checks import check_cut
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job, Record
from torchflow.benchmarks import require_condition
from torchflow.cuts import move_step

register_definition("torchflow.cuts._triton.moves.bind_move_step", move_step.bind_move_step)


@register_case("balanced_separator", "mesh", 1_000_000)
def create_separator(g: tf.Graph) -> Job:
    return Job(lambda: tf.balanced_separator(g), lambda cut: check_cut(g, cut.side, cut.value))


@register_case("balanced_separator, its bound", "mesh", 100_000)
def create_bound(g: tf.Graph) -> Job:
    cut = tf.balanced_separator(g)

    def check_bound(bound: float) -> Record:
        require_condition(0 < bound < cut.value, f"{bound=} is not between 0 and the cut")
        return {"value": float(cut.value), "bound": bound}

    return Job(lambda: float(copy.copy(cut).bound), check_bound)  # `cut` would cache it


@register_case("partition, 4 parts", "mesh", 1_000_000)
def create_partition(g: tf.Graph) -> Job:
    return Job(lambda: tf.partition(g, 4), lambda cut: check_cut(g, cut.labels, cut.value))
