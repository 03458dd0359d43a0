"""The `batch` command, and two ranks against one. As a script, this is one rank of a solve."""

import csv
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import networkx as nx
import torch
from scipy.sparse.csgraph import maximum_flow

import torchflow
from torchflow import distributed
from torchflow.benchmarks import Task, require_condition, run_command
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.tasks.reading import get_temporary_directory
from torchflow.graph import generators

TERMINALS = "--source", "0", "--sink", "8"
COLUMNS = 256


class Workload(NamedTuple):
    """A directory of edge lists, or with no `directory` a solve on a graph of a `family`."""

    directory: Path | None
    edges: int
    family: str = "mesh"


def write_meshes(edges_per_graph: int, edges: int) -> Workload:
    count, directory, total = (
        max(2, edges // edges_per_graph),
        Path(mkdtemp(dir=get_temporary_directory().name)),
        0,
    )
    for i in range(count):
        g = generators.mesh(edges // count // 3 + i % 5, seed=i)
        torchflow.write(g, directory / f"{i:06}.txt")
        total += g.num_edges
    return Workload(directory, total)


def list_files(workload: Workload) -> list[Path]:
    return sorted(workload.directory.iterdir()) if workload.directory else []


def read_column(output_directory: str, name: str) -> list[float]:
    with Path(output_directory, "results.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def compute_resistance(path: Path) -> float:
    return nx.resistance_distance(nx.read_edgelist(path, nodetype=int), 0, 8)


def check_resistances(workload: Workload, values: list[float]) -> None:
    require_condition(len(values) == len(list_files(workload)), "wrong result count")
    for path, value in list(zip(list_files(workload), values, strict=True))[
        :: 1 + len(values) // 5
    ]:
        require_condition(
            abs(value - compute_resistance(path)) < 1e-7, "the resistance differs from NetworkX's"
        )


small_graphs = Task(
    "One effective resistance in each of many files of about 100 edges.",
    inputs={"meshes": partial(write_meshes, 100)},
    size=lambda workload: workload.edges,
    check=check_resistances,
    edges=[50_000],
    covers=["batch"],
)


@small_graphs.register("torchflow batch")
def run_batch(workload: Workload, device: str) -> list[float]:
    """The time includes starting Python and torch."""
    with TemporaryDirectory() as output_directory:
        options = *TERMINALS, "--device", device, "--out", output_directory
        run_command("batch", "resistance", workload.directory, *options)
        return read_column(output_directory, "resistance")


@small_graphs.register("torchflow, one by one")
def run_sequentially(workload: Workload, device: str) -> list[float]:
    graphs = (torchflow.read(path, device=device) for path in list_files(workload))
    return [torchflow.effective_resistance(g, [(0, 8)]).item() for g in graphs]


small_graphs.register("NetworkX")(
    lambda workload: [compute_resistance(path) for path in list_files(workload)]
)


def check_ranks(workload: Workload, answer: tuple[float, Any]) -> dict[str, float]:
    seconds, values = answer
    if workload.directory is None:
        require_condition(values < 1e-7, "the residual exceeds 1e-7")
    else:
        first = torchflow.read(list_files(workload)[0]).to_scipy().astype("int32")
        require_condition(len(values) == len(list_files(workload)), "wrong result count")
        require_condition(
            values[0] == maximum_flow(first, 0, 8).flow_value, "the flow differs from SciPy's"
        )
    return {"without start-up": seconds}


ranks = Task(
    f"torchrun with single-threaded ranks: a batch of electrical max flows, or {COLUMNS} solves.",
    inputs={
        "batch": partial(write_meshes, 60_000),
        "solve, mesh": lambda edges: Workload(None, edges // 4),
        "solve, 3d-grid": lambda edges: Workload(None, edges // 4, "3d-grid"),
    },
    size=lambda workload: workload.edges,
    check=check_ranks,
    edges=[1_200_000],
    covers=["distributed.solve", "session"],
)


def launch_ranks(count: int, workload: Workload, device: str) -> tuple[float, Any]:
    with socket.socket() as free_port_socket:
        free_port_socket.bind(("127.0.0.1", 0))
        address = (
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            str(free_port_socket.getsockname()[1]),
        )
    torchrun = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *address
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    run = partial(subprocess.check_output, env=environment)
    if workload.directory is None:
        arguments = str(workload.edges), device, workload.family
        seconds, answer = run([*torchrun, "-m", __name__, *arguments]).split()
        return float(seconds), float(answer)
    with TemporaryDirectory() as output_directory:
        options = (
            *TERMINALS,
            "--method",
            "electrical",
            "--device",
            device,
            "--out",
            output_directory,
        )
        run([*torchrun, "-m", "torchflow", "batch", "maxflow", workload.directory, *options])
        first = min(path.stat().st_mtime for path in Path(output_directory, "rows").iterdir())
        return Path(output_directory, "results.csv").stat().st_mtime - first, read_column(
            output_directory, "value"
        )


ranks.register("torchflow, two ranks")(partial(launch_ranks, 2))
ranks.register("one rank", package="torchflow")(partial(launch_ranks, 1))

if __name__ == "__main__":
    with distributed.session(sys.argv[2]) as rank_device:
        graph = FAMILIES[sys.argv[3]](int(sys.argv[1])).to(rank_device)
        b = torch.randn(graph.num_nodes, COLUMNS, generator=torch.manual_seed(0))
        b = b.double().to(rank_device)
        b -= b.mean(0)
        distributed.solve(graph, b, rtol=0.1)  # loads the kernels
        start = time.perf_counter()
        x = distributed.solve(graph, b)
        elapsed = time.perf_counter() - start
        if os.environ["RANK"] == "0":
            residual = graph.laplacian().double() @ x - b
            print(elapsed, (residual.norm(dim=0) / b.norm(dim=0)).max().item())
