"""Graph cuts and exact maximum flows, by push-relabel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import torchflow as tf
from benchmarks.gpu.checks import check_gap, compute_cut_weight, require_close
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import CASES
from benchmarks.gpu.runner import Case, Job, Record
from torchflow.benchmarks import require_condition
from torchflow.benchmarks.families import create_grid_flow_problem
from torchflow.benchmarks.flow_problems import create_noisy_images, create_power_law
from torchflow.flow import push_relabel_steps as steps


def bind_definition(definition: Callable, state: steps.State, *_: int) -> Callable[[], None]:
    return partial(definition, state)


for launcher, definition in {
    "bind_search_start": steps.start_search,
    "bind_search_levels": steps.search_levels,
    "bind_sweep_start": steps.start_sweeps,
    "bind_sweeps": steps.sweep_nodes,
}.items():
    register_definition(
        f"torchflow.flow._triton.push_relabel.{launcher}", partial(bind_definition, definition)
    )


def create_graph_cut(image_count: int, smoothing: float, edge_count: int, device: str) -> Job:
    """From float32 images to the labels and the gradient, with the graph's construction."""
    side = max(3, round((edge_count / image_count / 2) ** 0.5))
    images = torch.from_numpy(create_noisy_images(image_count, side)).float().to(device)
    evidence = images.flatten().requires_grad_()

    def solve_cut() -> Any:
        g = tf.Graph.from_grid(images, batch_axis=0)
        weight = smoothing * g.weight
        result = tf.solve_graph_cut(g, evidence, 0, weight=weight, method="push_relabel")
        return (
            g.with_weight(weight.double()),
            result,
            torch.autograd.grad(result.value.sum(), evidence),
        )

    def check_result(output: Any) -> Record:
        g, result, (gradient,) = output
        terminal_energy = evidence.detach().double() @ (~result.source_side).double()
        energy = terminal_energy + compute_cut_weight(g, result.source_side)
        require_close(result.bound.detach().sum(), energy, 1e-9)
        require_condition(gradient.bool().equal(~result.source_side), "the gradient is wrong")
        return {"value": float(energy)}

    return Job(solve_cut, check_result)


def check_exact_flow(g: tf.Graph, source: torch.Tensor, sink: torch.Tensor, result: Any) -> Record:
    outflow = g.incidence().double().T @ result.flow
    require_condition(not outflow[~(source | sink)].any(), "the flow is not conserved")
    require_condition(bool((result.flow.abs() <= g.weight).all()), "a capacity is exceeded")
    cut = compute_cut_weight(g, result.source_side)
    require_condition(outflow[source].sum() == cut == result.exact, "the flow is not maximum")
    return check_gap(result, 0) | {"rounds": result.rounds}


def create_deep_flow(edge_count: int, device: str) -> Job:
    side = int((edge_count / 2) ** 0.5)
    g, source, sink = create_grid_flow_problem(side, side, device=device)
    return Job(
        lambda: tf.max_flow(g.to_edges(), source, sink), partial(check_exact_flow, g, source, sink)
    )


def create_shallow_flow(edge_count: int, device: str) -> Job:
    p = create_power_law(max(20, edge_count // 5))
    g = tf.Graph.from_edges(p.u, p.v, p.forward, device=device)
    source, sink = (torch.from_numpy(mask).to(device) for mask in (p.source, p.sink))
    return Job(
        lambda: tf.max_flow(g.to_edges(), source, sink, method="push_relabel"),
        partial(check_exact_flow, g, source, sink),
    )


CASES["solve_graph_cut, 1M pixels"] = Case(partial(create_graph_cut, 1, 1.0), 2_000_000)
CASES["solve_graph_cut, 8 images"] = Case(partial(create_graph_cut, 8, 1.0), 16 * 512**2)
CASES["max_flow, auto"] = Case(create_deep_flow, 3_000_000)
CASES["max_flow, push_relabel, power law"] = Case(create_shallow_flow, 1_000_000)
