"""Spectral sparsification."""

from typing import Any

import torch

import torchflow as tf
from benchmarks.gpu.checks import require_close
from benchmarks.gpu.inputs import create_demand
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job, Record
from torchflow.benchmarks import require_condition

MIN_SEARCH_EDGES = 10_000


@register_case("sparsify", "knn", 1_000_000)
def create_sparsifier(g: tf.Graph) -> Job:
    def check_result(result: Any) -> Record:
        x = create_demand(g, 4)
        require_close(*((x * (h.laplacian() @ x)).sum(0) for h in (result.graph, g)), 0.9)
        return {"kept_edges": result.graph.num_edges}

    # A small input takes one trial of the search, in place of several.
    options = {"eps": 0.9} if g.num_edges >= MIN_SEARCH_EDGES else {"num_edges": 2 * g.num_nodes}
    return Job(lambda: tf.sparsify(g, **options), check_result)


@register_case("spectral_error", "knn", 1_000_000)
def create_spectral_error(g: tf.Graph) -> Job:
    h = g.with_weight(g.weight * torch.empty_like(g.weight).uniform_(0.9, 1.1))
    return Job(
        lambda: tf.spectral_error(g, h), lambda eps: require_condition(0 < eps <= 0.11, f"{eps=}")
    )
