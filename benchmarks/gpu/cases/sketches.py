"""Resistance sketches."""

from functools import partial

from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import check_leverage
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job


@register_case("effective_resistance, 128 projections", "mesh", 1_000_000)
def create_resistance_sketch(g: tf.Graph) -> Job:
    call = partial(tf.effective_resistance, g, projections=128)
    return Job(call, partial(check_leverage, g, rtol=0.1))


@register_case("resistance_embedding", "mesh", 1_000_000)
def create_resistance_embedding(g: tf.Graph) -> Job:
    def check_result(points: Tensor) -> None:
        check_leverage(g, (g.incidence() @ points).square().sum(1), 0.1)

    return Job(lambda: tf.resistance_embedding(g, 64), check_result)
