"""Eigenpairs of a large graph."""

from typing import Any

import torchflow as tf
from benchmarks.gpu.checks import require_close
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.linalg import block_algebra

for name, definition in vars(block_algebra).items():
    if name.startswith("bind_"):
        register_definition(f"torchflow.linalg._triton.block_algebra.{name}", definition)


@register_case("lowest_eigenpairs", "3d-grid", 1_000_000)
def create_eigenpairs(g: tf.Graph) -> Job:
    def check_result(pairs: Any) -> None:
        require_close(g.laplacian() @ pairs.vectors, pairs.vectors * pairs.values, 1e-3)

    return Job(lambda: tf.lowest_eigenpairs(g, 4), check_result)
