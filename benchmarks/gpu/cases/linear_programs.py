"""A fractional vertex cover and a fractional matching, on the incidence matrix.

It has two non-zeros for each edge.
"""

from functools import partial

import torchflow as tf
from benchmarks.gpu.cases.electrical_max_flow import call_definition
from benchmarks.gpu.checks import check_gap
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.kernels.max_product import bind_max_product

register_definition(
    "torchflow.kernels._triton.max_product.bind_max_product",
    partial(call_definition, bind_max_product),
)


@register_case("covering_lp", "power-law", 5_000_000)
def create_covering_lp(g: tf.Graph) -> Job:
    matrix = g.incidence().abs()
    return Job(lambda: tf.covering_lp(matrix, 1, 1), partial(check_gap, max_gap=0.01))


@register_case("packing_lp", "power-law", 5_000_000)
def create_packing_lp(g: tf.Graph) -> Job:
    matrix = g.incidence().abs().T.coalesce()
    return Job(lambda: tf.packing_lp(matrix, 1, 1), partial(check_gap, max_gap=0.01))
