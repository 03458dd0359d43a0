"""The start-up time of each command, measured on a small graph."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import networkx as nx

from torchflow.benchmarks import Task, require_condition, run_command

TERMINALS = "--source", 0, "--sink", 1


class Call(NamedTuple):
    network: nx.Graph
    name: str


def is_close(value: float, expected: float) -> bool:
    return abs(value - expected) <= 1e-6 * expected


def compute_max_pagerank(g: nx.Graph) -> float:
    return max(nx.pagerank(g, personalization={0: 1}, tol=1e-12, max_iter=999).values())


# The options of each command, and a test of what it prints.
COMMANDS: dict[str, tuple[tuple[object, ...], Callable[[nx.Graph, Any], bool]]] = {
    "maxflow": (TERMINALS, lambda g, out: out["value"] == nx.edge_connectivity(g, 0, 1)),
    "concurrent": (
        (),
        lambda g, out: out["value"] <= nx.edge_connectivity(g, 1, 2) <= out["bound"],
    ),
    "resistance": (
        TERMINALS,
        lambda g, out: is_close(out["resistance"], nx.resistance_distance(g, 0, 1)),
    ),
    "solve": (TERMINALS, lambda g, out: out["residual"] <= 1e-8),
    "info": ((), lambda g, out: out["edges"] == g.number_of_edges()),
    "diffuse": (
        ("--source", 0, "--top", 1),
        lambda g, out: is_close(out["rows"][0]["value"], compute_max_pagerank(g)),
    ),
    "sparsify": (("--eps", 0.5), lambda g, out: out["eps"] <= 0.5),
    "separate": ((), lambda g, out: out["value"] >= max(out["bound"], nx.edge_connectivity(g))),
    "partition": (("-k", 4), lambda g, out: out["value"] >= 2 * nx.edge_connectivity(g)),
    "maxcut": ((), lambda g, out: g.number_of_edges() / 2 <= out["value"] <= out["bound"]),
}


def create_call(name: str, edges: int) -> Call:
    return Call(nx.connected_watts_strogatz_graph(edges // 3, 6, 0.2, seed=0), name)


def check_answer(problem: Call, printed: Any) -> None:
    require_condition(
        printed is None or COMMANDS[problem.name][1](problem.network, printed), str(printed)
    )


start_up = Task(
    "Each command in a new process with no compiled code cached, against importing torch.",
    inputs={name: partial(create_call, name) for name in COMMANDS},
    size=lambda problem: problem.network.number_of_edges(),
    check=check_answer,
    edges=[100],
    quick_edges=100,
    covers=list(COMMANDS),
)


@start_up.register("torchflow")
def run_with_empty_cache(problem: Call, device: str) -> Any:
    with TemporaryDirectory() as directory, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=directory):
        nx.write_edgelist(problem.network, path := Path(directory, "graph.txt"), data=False)
        (trips := Path(directory, "trips.tntp")).write_text("<NUMBER OF ZONES> 2\nOrigin 1\n2 : 1;")
        arguments = [trips] if problem.name == "concurrent" else COMMANDS[problem.name][0]
        return run_command(problem.name, path, *arguments, "--device", device)


@start_up.register("import torch", package="torch")
def import_torch(problem: Call) -> None:
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
