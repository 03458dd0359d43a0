"""The options that every command takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _create_read_option(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Reading the file")


@dataclass(frozen=True)
class Options:
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="An edge list, or a METIS, Matrix Market, DIMACS, Gset, TNTP or .npz file.",
        ),
    ]
    device: Annotated[
        str | None, Option(help="Where to compute, such as cpu or cuda:1. Default: CUDA, if any.")
    ] = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    out: Annotated[Path | None, Option(help="Write the full result to this file.")] = None
    plot: Annotated[
        Path | None, Option(help="Plot the result in this .png, .svg or .pdf file.")
    ] = None
    format: Annotated[
        str | None, _create_read_option("edgelist, metis, matrixmarket, dimacs, gset, tntp or npz.")
    ] = None
    weights: Annotated[
        str | None,
        _create_read_option("The meaning of the weights: conductance, resistance or ignore."),
    ] = None
    symmetrize: Annotated[
        str | None,
        _create_read_option("How to combine opposite arcs that disagree: sum, mean or max."),
    ] = None
    weight_column: Annotated[
        str | None, _create_read_option("The weight column's name, or its number from 1.")
    ] = None
    header: Annotated[
        bool | None,
        _create_read_option("Whether a line names the columns.", "--header/--no-header"),
    ] = None
    delimiter: Annotated[
        str | None, _create_read_option("space, tab, comma, semicolon or bar.")
    ] = None
    comments: Annotated[
        bool | None,
        _create_read_option(
            "Whether lines that begin with # or % are comments.", "--comments/--no-comments"
        ),
    ] = None


@dataclass(frozen=True)
class BatchOptions:
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUTS...", help="Graph files, directories or TU data sets."),
    ]
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")]
    queries: Annotated[
        Path | None,
        Option(help="A table whose columns are options, such as source and sink: one job per row."),
    ] = None
    rows: Annotated[
        bool | None,
        Option(
            "--rows/--no-rows",
            help="Save each job's values on nodes and edges. Default: yes, except for queries.",
        ),
    ] = None
