"""Registration of one function as both `torchflow NAME` and `torchflow batch NAME`."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from torchflow.cli.options import BatchOptions, Options
from torchflow.errors import InputError

Command = Callable[..., Any]
OUTPUTS = "out", "cut", "potentials", "plot"  # the options that name a file to write

app = typer.Typer(
    help="Certified flows, cuts, resistances and diffusions of the graph in a file.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
batch_app = typer.Typer(help="Run a command on many graphs or queries. Interrupted runs resume.")
app.add_typer(batch_app, name="batch")


def register_command(function: Command) -> None:
    """Register `function(options, *, ...)` with the shared options.

    `function` returns a `Report`, or a `Request`, which a batch can execute together with others.
    """
    _, *specific = inspect.signature(function).parameters.values()
    shared, batch_only = (inspect.signature(cls).parameters for cls in (Options, BatchOptions))

    def run_once(**arguments: Any) -> None:
        from torchflow.cli.request_batching import execute_request

        outputs = _check_outputs(arguments)
        options = Options(**{name: arguments.pop(name) for name in shared})
        execute_request(function(options, **arguments)).write_outputs(outputs, as_json=options.json)

    def run_as_batch(context: typer.Context, **arguments: Any) -> None:
        from torchflow.cli.batch import Task, run_batch

        settings = BatchOptions(**{name: arguments.pop(name) for name in batch_only})
        options = Options(Path(), **{name: arguments.pop(name) for name in read_options})
        run_batch(Task(function, options, arguments, context), settings)

    read_options = [name for name in shared if name not in ("file", *OUTPUTS)]
    context = next(iter(inspect.signature(run_as_batch).parameters.values()))
    inputs = [_convert_to_option(p) for p in specific if p.name not in OUTPUTS]
    inputs += [shared[name] for name in read_options]
    file, *shared_options = shared.values()
    _add_command(app, function, run_once, [file, *specific, *shared_options])
    _add_command(batch_app, function, run_as_batch, [context, *batch_only.values(), *inputs])


def _convert_to_option(parameter: inspect.Parameter) -> inspect.Parameter:
    """Return a positional argument as an option, which a batch's queries may also set."""
    if parameter.default is not parameter.empty:
        return parameter
    option = typer.Option(help=parameter.annotation.__metadata__[0].help)
    annotation = Annotated[parameter.annotation.__origin__ | None, option]  # type: ignore[name-defined]
    return parameter.replace(annotation=annotation, default=None)


def _add_command(
    group: typer.Typer, function: Command, run: Command, parameters: Iterable[Any]
) -> None:
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in keywords}
    help = function.__doc__ or ""
    group.command(function.__name__, help=help if group is app else help.partition(". ")[0])(run)


def _check_outputs(arguments: dict[str, Any]) -> dict[str, Path]:
    """Return the output paths. Raise if one has no parent directory or is another argument."""
    paths = {name: path.resolve() for name, path in arguments.items() if isinstance(path, Path)}
    outputs = {name: arguments[name] for name in OUTPUTS if name in paths}
    for name in outputs:
        if any(path == paths[name] for other, path in paths.items() if other != name):
            raise InputError(f"--{name} would overwrite {arguments[name]}; choose another name")
        if paths[name].is_dir() or not paths[name].parent.is_dir():
            raise InputError(f"--{name} {arguments[name]} is not a file in an existing directory")
    if "plot" in outputs:
        from torchflow.plot.figures import get_image_format

        get_image_format(outputs["plot"])
    return outputs
