"""Set up a virtual environment in .venv if it is not ready, and run something in it.

python bootstrap.py maxflow FILE ...    any torchflow command
python bootstrap.py test [ARGS]         the tests, on CUDA if torch finds a device
python bootstrap.py gpu [ARGS]          the tests on CUDA, and then the GPU benchmark
python bootstrap.py bench [ARGS]        the benchmark suite, with every baseline that installs
"""

import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
INCOMPLETE_MARKER = ENVIRONMENT / "install-incomplete"
MODULES = {
    "test": ["pytest", "-n", "auto", "--maxprocesses=8", "--dist=worksteal"],
    "gpu": ["benchmarks.gpu"],
    "bench": ["benchmarks"],
}


def query_python(code: str) -> str:
    """Return what `code` prints in the environment, or "" if it fails."""
    try:
        return subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def run_pip(requirement: str, *options: str) -> bool:
    """Install `requirement`, and return whether that succeeded."""
    # pip takes a partly unpacked package for an installed one, so an interruption must be known.
    INCOMPLETE_MARKER.touch()
    command = [PYTHON, "-m", "pip", "install", "--quiet", *options, requirement]
    status = subprocess.run(command, stdout=sys.stderr).returncode
    if status >= 0:  # not killed by a signal
        INCOMPLETE_MARKER.unlink()
    return status == 0


def create_environment() -> None:
    """Create .venv, unless it is intact and belongs to the running Python."""
    version = query_python("import sys, pip; print(sys.version)")
    if version != sys.version or INCOMPLETE_MARKER.exists():
        print(f"Creating {ENVIRONMENT} for Python {sys.version.split()[0]}", file=sys.stderr)
        venv.create(ENVIRONMENT, clear=True, with_pip=True, symlinks=os.name != "nt")


def install_project() -> None:
    # One set of extras for all commands: adding `pyg` later would download another torch.
    if not run_pip(f"{ROOT}[test,pyg]", "--editable"):
        sys.exit("pip could not install torchflow")
    print_cuda_version = "import torch; print(torch.version.cuda or '')"
    if shutil.which("nvidia-smi") and not query_python(print_cuda_version):
        print(
            "This machine has an NVIDIA driver, but the installed torch is CPU-only, as the "
            f"default build for Windows is. Install a CUDA build of torch in {ENVIRONMENT}: "
            "see https://pytorch.org/get-started/locally/",
            file=sys.stderr,
        )


def install_baselines() -> None:
    """Install the `bench` extra one package at a time, since some have no build for a Python."""
    import tomllib  # an older Python must reach the version check

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in project["optional-dependencies"]["bench"]:
        if not run_pip(requirement):
            print(f"Skipping the baseline {requirement}: pip could not install it", file=sys.stderr)


def install_once(install: Callable[[], None]) -> None:
    """Call `install`, unless it has completed for the current pyproject.toml."""
    stamp, metadata = ENVIRONMENT / install.__name__, (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != metadata:
        print(f"Installing packages in {ENVIRONMENT}", file=sys.stderr)
        install()
        stamp.write_bytes(metadata)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit("torchflow needs Python 3.12 or later")
    create_environment()
    install_once(install_project)
    if arguments[:1] == ["bench"]:
        install_once(install_baselines)
    if arguments and arguments[0] in MODULES:
        command = [PYTHON, "-m", *MODULES[arguments[0]], *arguments[1:]]
        return subprocess.run(command, cwd=ROOT).returncode
    return subprocess.run([PYTHON, "-m", "torchflow", *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
