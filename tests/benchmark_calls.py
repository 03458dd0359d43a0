"""Observe which public functions, classes and commands a benchmark calls."""

import inspect
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

from torchflow import cli

NAMESPACES = "torchflow", "torchflow.online", "torchflow.lp", "torchflow.flow", "torchflow.plot"
MONITORING_TOOL = 4  # an id that Python reserves for no debugger, profiler or coverage tool


def get_code_objects(name):
    """Return the code of the public function `name`, or of the methods of that class."""
    module, _, name = name.rpartition(".")
    modules = [f"torchflow.{module}"] if module else [*NAMESPACES, "torchflow.integrations.pyg"]
    for module in modules:
        try:
            target = getattr(import_module(module), name, None)
        except ImportError:  # without PyG, its names are never observed
            continue
        if callable(target):
            members = vars(target).values() if inspect.isclass(target) else [target]
            functions = (inspect.unwrap(each) for each in members if callable(each))
            # All dataclasses share `__replace__`, so only the defining module's functions count.
            return [
                each.__code__
                for each in functions
                if inspect.isfunction(each) and each.__module__ == target.__module__
            ]
    return []


@contextmanager
def record_calls(names, *, start_processes=True):
    """Yield a set that collects each of `names` when it is called, here or as a command."""
    called, monitoring, start_process = set(), sys.monitoring, subprocess.Popen.__init__
    name_of_code = {
        code: name for name in names if " " not in name for code in get_code_objects(name)
    }

    def record_command(arguments):
        called.update((str(arguments[0]), f"torchflow {arguments[0]}"))

    def on_start(code, offset):
        if code is cli.main.__code__:
            record_command(sys._getframe(1).f_locals[code.co_varnames[0]])
        else:
            called.add(name_of_code[code])

    def on_process(process, arguments, **options):
        if "torchflow" in arguments:
            record_command(arguments[arguments.index("torchflow") + 1 :])
        start_process(process, arguments if start_processes else [sys.executable, "-V"], **options)

    codes = [*name_of_code, cli.main.__code__]
    monitoring.use_tool_id(MONITORING_TOOL, __name__)
    monitoring.register_callback(MONITORING_TOOL, monitoring.events.PY_START, on_start)
    try:
        for code in codes:
            monitoring.set_local_events(MONITORING_TOOL, code, monitoring.events.PY_START)
        with mock.patch.object(subprocess.Popen, "__init__", on_process):
            yield called
    finally:
        for code in codes:
            monitoring.set_local_events(MONITORING_TOOL, code, 0)
        monitoring.free_tool_id(MONITORING_TOOL)
