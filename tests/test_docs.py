"""Every code block of the manual, every example and every docstring's example runs."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchflow
from tests.optional import require_pyg
from torchflow.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAKE_API = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api.py")))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains the sample datasets."""
    shutil.copytree(ROOT / "datasets", tmp_path / "datasets")
    (tmp_path / "docs" / "images").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)


def skip_unless_importable(code):
    if "torch_geometric" in code or "integrations.pyg" in code:
        require_pyg()


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, working_directory):
    namespace = {}
    for code in find_code_blocks(page, "python"):
        skip_unless_importable(code)
        exec(compile(code, page, "exec"), namespace)
    # A command that names a sample runs unmodified.
    for line in "".join(find_code_blocks(page, "(?:sh|console)")).replace("\\\n", "").splitlines():
        if match := re.match(r"(?:\$ )?(?:torchflow|python bootstrap\.py) (.*datasets/.*)", line):
            assert main(shlex.split(match[1], comments=True)) == 0, line


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda page: page.name
)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(path, working_directory, monkeypatch, capsys):
    skip_unless_importable(path.read_text())
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out or list(Path().rglob("*.png"))


def test_api_reference_is_current():
    require_pyg()
    assert MAKE_API.PAGE.read_text("utf-8") == MAKE_API.render_page(), "run docs/make_api.py"


@pytest.mark.parametrize("package", MAKE_API.PACKAGES.split())
def test_docstrings_name_every_parameter(package):
    skip_unless_importable(package)
    entries, undocumented = dict(MAKE_API.iterate_public_api(package)), []
    for name, value in list(entries.items()):
        entries.update(MAKE_API.iterate_members(name, value))
    for name, value in entries.items():
        if MAKE_API.has_public_signature(value):
            docstring = value.__doc__ or ""
            # A name counts in backticks or as an item of `Args:`, but not as a word of the prose.
            items = re.findall(r"(?m)^ +([\w, *]+):", docstring) + re.findall("`(.*?)`", docstring)
            documented = {"self", *re.findall(r"\w+", " ".join(items))}
            undocumented += [
                f"{name}({parameter})"
                for parameter in inspect.signature(value).parameters
                if parameter not in documented and not parameter.startswith("_")
            ]
    assert entries and not undocumented, ", ".join(undocumented)


def test_docstring_examples():
    names = {name: getattr(torchflow, name) for name in torchflow.__all__}
    names |= {"torch": torch, "torchflow": torchflow}
    for module_info in pkgutil.walk_packages(torchflow.__path__, "torchflow."):
        if ">>>" in Path(module_info.module_finder.find_spec(module_info.name).origin).read_text():
            module = importlib.import_module(module_info.name)
            assert not doctest.testmod(module, globs=names | vars(module)).failed
