"""The commands and their options. Each imports its implementation only when it runs.

A command's function name is its name on the command line, and part of a batch's journal keys.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from torchflow.cli.error_reporting import classify_error
from torchflow.cli.options import Options
from torchflow.cli.registry import app, register_command
from torchflow.cli.terminal import announce_compilation, escape_unprintable

Sources = Annotated[
    list[str] | None, Option(metavar="NODE", help="A source, by its id. Repeat it for a set.")
]
Sinks = Annotated[
    list[str] | None, Option(metavar="NODE", help="A sink, by its id. Repeat it for a set.")
]
Directed = Annotated[
    bool | None, Option("--directed", help="Take the rows of an edge list as one-way arcs.")
]
Undirected = Annotated[
    bool, Option("--undirected", help="Take the arcs of a directed file as two-way edges.")
]


@app.callback(invoke_without_command=True)
def print_version(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", help="Print the versions in use and the default device.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="With --version, print JSON.")] = False,
) -> None:
    if not version:
        if as_json or context.invoked_subcommand is None:
            context.fail("--json must follow a command or --version" if as_json else "no command")
        return
    from torchflow.cli.report import Report
    from torchflow.cli.version import describe_environment

    Report(describe_environment()).write_outputs({}, as_json=as_json)
    raise typer.Exit


@register_command
def info(options: Options) -> Any:
    """Count the nodes, edges and components. With --out, save the graph in another format."""
    from torchflow.cli import info

    return info.create_report(options)


@register_command
def maxflow(
    options: Options,
    *,
    source: Sources = None,
    sink: Sinks = None,
    eps: Annotated[float | None, Option(help="The largest relative gap. Default: 1e-6.")] = None,
    method: Annotated[
        str, Option(help="auto, combinatorial, push_relabel, electrical, mwu, paths.")
    ] = "auto",
    directed: Directed = None,
    undirected: Undirected = False,
    cut: Annotated[Path | None, Option(help="Write each node's side of the cut here.")] = None,
) -> Any:
    """Find a maximum flow, and a cut that bounds it. --out gets the flow on each edge."""
    from torchflow.cli import maxflow

    settings = {"eps": eps, "method": method}
    return maxflow.create_request(options, source, sink, directed, undirected, settings)


@register_command
def mincost(
    options: Options,
    *,
    eps: Annotated[float, Option(help="The largest relative gap.")] = 1e-6,
    method: Annotated[str, Option(help="auto, combinatorial or electrical.")] = "auto",
    potentials: Annotated[Path | None, Option(help="Write each node's potential here.")] = None,
) -> Any:
    """Find a minimum-cost flow in a DIMACS min file. --out gets the flow on each arc."""
    from torchflow.cli import mincost

    return mincost.create_request(options, {"eps": eps, "method": method})


@register_command
def concurrent(
    options: Options,
    *,
    trips: Annotated[Path, Argument(metavar="TRIPS", help="A TNTP _trips file of demands.")],
    eps: Annotated[float, Option(help="The largest relative gap.")] = 0.01,
    directed: Directed = None,
    undirected: Undirected = False,
) -> Any:
    """Find the largest multiple of all demands that fits. --out gets the load on each link."""
    from torchflow.cli import concurrent

    return concurrent.create_report(options, trips, directed, undirected, eps)


@register_command
def resistance(
    options: Options,
    *,
    source: Sources = None,
    sink: Sinks = None,
    pairs: Annotated[Path | None, Option(help="A file with two nodes on each line.")] = None,
    nodes: Annotated[Path | None, Option(help="A file of nodes, for all their pairs.")] = None,
    edges: Annotated[bool, Option("--edges", help="Use the two ends of every edge.")] = False,
) -> Any:
    """Find effective resistances: between a source and a sink, or for many pairs."""
    from torchflow.cli import electrical

    return electrical.create_resistance_request(options, source, sink, pairs, nodes, edges)


@register_command
def solve(
    options: Options,
    *,
    source: Sources = None,
    sink: Sinks = None,
    rhs: Annotated[
        Path | None,
        Option("--rhs", "--currents", help="A file of 'node current' lines, or all n currents."),
    ] = None,
    grounds: Annotated[
        Path | None, Option(help="A file of 'node resistance' lines. 0 fixes a node at 0.")
    ] = None,
    shift: Annotated[float, Option(help="A conductance from every node to the ground.")] = 0.0,
    rtol: Annotated[float, Option(help="The relative residual to reach.")] = 1e-8,
    project: Annotated[
        bool, Option("--project", help="Subtract the mean from currents that do not balance.")
    ] = False,
) -> Any:
    """Solve for the potentials of given currents, or of a unit current from source to sink."""
    from torchflow.cli import electrical

    return electrical.create_solve_request(
        options, source, sink, rhs, grounds, shift, rtol, project
    )


@register_command
def diffuse(
    options: Options,
    *,
    source: Sources = None,
    start: Annotated[
        Path | None, Option(help="A file of 'node value' lines, or all n values.")
    ] = None,
    time: Annotated[
        list[float] | None, Option("--time", "-t", help="Use the heat kernel. It may repeat.")
    ] = None,
    restart: Annotated[float | None, Option(help="PageRank's restart. Default: 0.15.")] = None,
    steps: Annotated[int | None, Option(help="The number of lazy walk steps.")] = None,
    normalization: Annotated[
        str | None, Option(help="none, symmetric, random_walk or row_stochastic.")
    ] = None,
    rtol: Annotated[float, Option(help="The largest relative error.")] = 1e-8,
    top: Annotated[int | None, Option(min=1, help="List only the top N values.")] = None,
    directed: Directed = None,
    undirected: Undirected = False,
) -> Any:
    """Diffuse values from source nodes by PageRank, the heat kernel or the lazy walk."""
    from torchflow.cli import diffuse

    settings = {"times": tuple(time or ()), "restart": restart, "steps": steps, "rtol": rtol}
    direction = diffuse.resolve_direction(directed, undirected)
    return diffuse.create_request(options, source, start, top, normalization, direction, settings)


@register_command
def sparsify(
    options: Options,
    *,
    eps: Annotated[float | None, Option(help="The largest spectral error, below 1.")] = None,
    edges: Annotated[int | None, Option(help="Or the maximum number of edges.")] = None,
    method: Annotated[str, Option(help="auto, sampling or barrier.")] = "auto",
    seed: Annotated[int, Option(help="The seed of the random choices.")] = 0,
) -> Any:
    """Sparsify the graph, and measure the spectral error. --out gets the sparse graph."""
    from torchflow.cli import sparsification

    settings = {"eps": eps, "num_edges": edges, "method": method, "seed": seed}
    return sparsification.create_request(options, settings)


CutEffort = Annotated[str, Option(help="fast or strong.")]
CutSeed = Annotated[int, Option(help="The seed of the search.")]
NodeWeights = Annotated[
    Path | None,
    Option(help="A file of 'node weight' lines, or all n weights. Default: FILE's own, or 1."),
]
NodeWeightColumn = Annotated[
    int | None, Option(min=0, help="Which of FILE's node weights to balance, from 1. 0 for none.")
]


@register_command
def separate(
    options: Options,
    *,
    balance: Annotated[float, Option(help="Minimum fraction per side, up to 0.5.")] = 0.485,
    objective: Annotated[str, Option(help="cut or conductance.")] = "cut",
    effort: CutEffort = "fast",
    walk: Annotated[str, Option(help="heat, lazy or pagerank.")] = "heat",
    node_weights: NodeWeights = None,
    node_weight_column: NodeWeightColumn = None,
    bound: Annotated[bool, Option(help="Compute a lower bound (the slowest step).")] = True,
    seed: CutSeed = 0,
) -> Any:
    """Find a small balanced cut, and a lower bound. --out gets a METIS partition file."""
    from torchflow.cli import cuts

    settings: dict[str, Any] = {"balance": balance, "objective": objective, "effort": effort}
    settings |= {"walk": walk, "seed": seed, "bound": bound}
    return cuts.create_request("separate", options, node_weights, node_weight_column, settings)


@register_command
def partition(
    options: Options,
    *,
    parts: Annotated[int, Option("--parts", "-k", min=1, help="The number of parts.")] = 2,
    imbalance: Annotated[float, Option(help="Maximum relative excess of a part's size.")] = 0.03,
    effort: CutEffort = "fast",
    node_weights: NodeWeights = None,
    node_weight_column: NodeWeightColumn = None,
    seed: CutSeed = 0,
) -> Any:
    """Split the graph into parts of about equal size. --out gets a METIS partition file."""
    from torchflow.cli import cuts

    settings = {"parts": parts, "imbalance": imbalance, "effort": effort, "seed": seed}
    return cuts.create_request("partition", options, node_weights, node_weight_column, settings)


@register_command
def maxcut(
    options: Options,
    *,
    eps: Annotated[float | None, Option(help="The bound's accuracy, such as 0.001.")] = None,
    method: Annotated[str, Option(help="low_rank or multiplicative.")] = "low_rank",
    sweeps: Annotated[int | None, Option(help="Annealing sweeps. Default: by size.")] = None,
    seed: CutSeed = 0,
) -> Any:
    """Approximate a maximum cut, with an upper bound. --out gets a METIS partition file."""
    from torchflow.cli import cuts

    settings = {"eps": eps, "method": method, "sweeps": sweeps, "seed": seed}
    return cuts.create_request("maxcut", options, None, 0, settings)


@app.command(
    "benchmark",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run_benchmarks(context: typer.Context) -> int:
    """Time torchflow against other solvers, or compare two saved runs."""
    from torchflow.benchmarks import command  # its list options need argparse

    return command.run_benchmarks(context.args)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        run = typer.main.get_command(app).main
        with announce_compilation():
            return run(arguments or ["--help"], "torchflow", standalone_mode=False) or 0
    except Exception as error:
        if (classified := classify_error(error)) is None:
            raise
        print(f"torchflow: error: {escape_unprintable(classified[0])}", file=sys.stderr)
        return classified[1]
