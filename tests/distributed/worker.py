"""The program of each rank in `test_two_ranks.py`. It compares with single-process calls."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchflow as tf
from torchflow import distributed
from torchflow.cli import main
from torchflow.cli.batch.output_directory import OutputDirectory
from torchflow.distributed import ranks
from torchflow.distributed.ranks import get_rank_and_world_size, propagate_errors
from torchflow.electrical import component_batches
from torchflow.graph import FlowProblem, generators
from torchflow.graph.graph_input import as_graph


def get_edges(g):
    if isinstance(g, FlowProblem):
        return g.graph.edges
    return g if isinstance(g, torch.Tensor) else as_graph(g).edges


def assert_matches_single_process(name, g, *arguments, **options):
    """Compare the results of both versions of the function `name`, and their gradients."""
    inputs = [g.weight if isinstance(g, tf.Graph) else None, *arguments, *options.values()]
    tracked = [each for each in inputs if getattr(each, "requires_grad", False)]
    results = []
    for module in (tf, distributed):
        result = getattr(module, name)(g, *arguments, **options)
        if name == "max_flow":
            results.append([result.value, result.bound, result.source_side])
            # A maximum flow is not unique, but it is on the edges of a minimum cut.
            side = result.source_side[get_edges(g)]
            results[-1].append(result.flow * (side[0] != side[1]))
            results[-1].append(torch.tensor(result.exact) if not tracked else result.gap)
        else:
            results.append([result])
        if tracked:
            results[-1] += torch.autograd.grad(results[-1][0].sin().sum(), tracked)
    assert_close(*results, rtol=1e-6, atol=1e-7)


def check_columns(device):
    torch.manual_seed(0)
    component_batches.MAX_DENSE_NODES = 0  # so that even a tiny graph is sketched
    ranks.CHUNK_ELEMENTS = 100  # so that a shard takes several messages
    g = generators.grid(11, 11, weights="integer", device=device)
    n, m = g.num_nodes, g.num_edges

    def make_random_tensor(*shape):
        return (torch.rand(shape, dtype=torch.float64) + 0.5).to(device).requires_grad_()

    trainable = g.with_weight(make_random_tensor(m))
    assert_matches_single_process(
        "solve", trainable, make_random_tensor(n, 3), shift=make_random_tensor(n)
    )
    assert_matches_single_process(
        "solve", g, make_random_tensor(n), weight=make_random_tensor(m, 2), shift=0.5
    )
    assert_matches_single_process("solve", trainable, make_random_tensor(n))
    assert_matches_single_process("effective_resistance", trainable, [(0, 5), (3, 9), (7, 7)])
    assert_matches_single_process("effective_resistance", trainable, [(0, 5)])
    assert_matches_single_process("effective_resistance", trainable, projections=70)
    assert_matches_single_process("effective_resistance", g.to_edge_index()[0], eps=0.9)
    assert_matches_single_process("resistance_embedding", trainable, 40)
    assert_matches_single_process("max_flow", g, [0, 1, 2], {n - 1, n - 2})
    assert_matches_single_process(
        "max_flow",
        g,
        0,
        n - 1,
        weight=make_random_tensor(m, 3),
        reverse_capacity=make_random_tensor(m),
    )
    assert_matches_single_process("max_flow", g.to_edge_index()[0], [0, 1], n - 1)
    assert_matches_single_process(
        "max_flow", [g, g], [0, n], [5, n + 9], weight=torch.randint(9, (2 * m, 3)).to(device)
    )
    problem = generators.genrmf(2, 3, device=device)
    assert_matches_single_process("max_flow", problem)
    assert_matches_single_process("max_flow", problem, [0, 1, 2])
    assert_matches_single_process(
        "max_flow", problem, weight=make_random_tensor(problem.graph.num_edges, 3)
    )
    assert_matches_single_process(
        "solve", g, make_random_tensor(n, 3), x0=make_random_tensor(n, 3).detach()
    )
    with pytest.raises(tf.InputError, match=rf"x0 must have .* \({n}, 4\)"):
        distributed.solve(g, make_random_tensor(n, 4), x0=make_random_tensor(n, 2))

    def raise_on_rank_one():
        if get_rank_and_world_size()[0]:
            raise tf.InputError("only here")

    with pytest.raises(tf.InputError, match="only here"):
        propagate_errors(raise_on_rank_one)


def kill_rank_one_after_first_result():
    """Make rank 1 kill itself after saving one result, and rank 0 wait for that."""
    save_result, marker = OutputDirectory.save_result, Path("rank_1_killed")

    def save_then_kill(*arguments, **options):
        record = save_result(*arguments, **options)
        if get_rank_and_world_size()[0]:
            marker.touch()
            os.kill(os.getpid(), 9)
        while not marker.exists():
            os.sched_yield()
        return record

    OutputDirectory.save_result = save_then_kill


if __name__ == "__main__":
    with distributed.session(sys.argv[-1]) as device:
        assert get_rank_and_world_size()[1] == 2
        check_columns(device)
        assert main([*sys.argv[1:], "--out", "two"]) == 0
        kill_rank_one_after_first_result()
        sys.exit(main([*sys.argv[1:], "--out", "killed"]))
