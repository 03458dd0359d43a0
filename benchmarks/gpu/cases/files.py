"""Graph conversion and files."""

import tempfile
from functools import partial
from pathlib import Path

import torchflow as tf
from benchmarks.gpu.checks import (
    require_close,
)
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job

TRIPS = "<NUMBER OF ZONES> 2\nOrigin 1\n2 : 5.0;\n"


@register_case("Graph, from edge_index", "mesh", 1_000_000)
def create_conversion(g: tf.Graph) -> Job:
    call = partial(tf.Graph.from_edge_index, *g.to_edge_index())
    return Job(call, lambda copy: require_close(copy.weight, g.weight))


@register_case("write, read, read_flow_problem, read_trips", "mesh", 1_000_000)
def create_file_round_trip(g: tf.Graph) -> Job:
    def write_and_read() -> tf.Graph:
        with tempfile.TemporaryDirectory() as directory:
            tf.write(g, path := Path(directory) / "graph.npz")
            tf.read_flow_problem(Path(__file__).parents[3] / "datasets/frames.max", device=g.device)
            (trips := Path(directory) / "trips.tntp").write_text(TRIPS)
            tf.read_trips(trips, device=g.device)
            return tf.read(path, device=g.device)

    return Job(write_and_read, lambda copy: require_close(copy.weight, g.weight))
