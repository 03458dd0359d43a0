"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).with_name("api.md")
PACKAGES = (
    "errors graph graph.generators io datasets electrical diffusion flow sparsifiers cuts lp "
    "gaussian mincost online linalg integrations.pyg integrations.torch_sparse distributed plot"
)
# The public names of the packages whose other exports are internal.
SELECTED_NAMES = {
    "linalg": (
        "exponential.exp_multiply",
        "chebyshev.chebyshev_multiply",
        "lanczos.lanczos_multiply",
        "lanczos.eigenvalue_bounds",
    ),
}
READ_FROM_SOURCE = "integrations.torch_sparse"  # imports a package that has few binary builds
INHERITED_MEMBERS = {"Graph": ("labels", "num_edges", "device", "with_weight")}
INTERNAL = {"GraphInput", "Graph.pattern"}
SECTION = re.compile(r"(Args|Attributes|Returns|Raises):\n(.*)", re.DOTALL)


def render_docstring(docstring: str) -> Iterator[str]:
    """Yield Markdown paragraphs: sections become lists, and examples become code blocks."""
    for paragraph in docstring.split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif section := SECTION.fullmatch(paragraph):
            items = re.sub(r"(?m)^(\w[\w, *]*):", r"- `\1`:", textwrap.dedent(section[2]))
            yield f"{section[1]}:\n\n{items.replace('    ', '  ')}"
        elif paragraph:
            yield paragraph


def format_signature(name: str, value: Any) -> str:
    """Return the signature without annotations, and with each default that is a plain value."""
    parameters = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(text[0] == "*" for text in parameters):
            parameters.append("*")
        if each.name != "self" and not each.name.startswith("_"):
            text = str(each.replace(annotation=each.empty))
            parameters.append(re.sub(r"<.*>", "...", text))
    return f"{name}({', '.join(parameters)})"


def load_package(package: str) -> ModuleType:
    """Import `package`. For `READ_FROM_SOURCE`, define only its docstring and its functions."""
    name = f"torchflow.{package}"
    if package != READ_FROM_SOURCE:
        return import_module(name)
    tree = ast.parse(Path(find_spec(name).origin).read_text("utf-8"))
    module = ModuleType(name, ast.get_docstring(tree))
    functions = [ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef)]
    exec("\n".join(["from __future__ import annotations", *functions]), vars(module))
    return module


def describe_field(record: type, name: str) -> property:
    """Return a property whose docstring is the `Attributes:` item `name` of `record` or a base."""
    docstrings = "\n\n".join(inspect.cleandoc(base.__doc__ or "") for base in record.__mro__)
    text = " ".join(re.findall(rf"(?m)^    {name}: (.*(?:\n {{8}}.*)*)", docstrings)[0].split())
    return property(doc=text[0].upper() + text[1:])


def iterate_public_api(package: str) -> Iterator[tuple[str, Any]]:
    """Yield the qualified name and the value of each public function and class of `package`."""
    module, top_level = load_package(package), import_module("torchflow")
    defined_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]
    for name in SELECTED_NAMES.get(package) or getattr(module, "__all__", defined_names):
        submodule, _, attribute = name.rpartition(".")
        value = getattr(load_package(f"{package}.{submodule}") if submodule else module, attribute)
        if callable(value) and name not in INTERNAL and not name.startswith("_"):
            is_exported = name in top_level.__all__ and getattr(top_level, name) is value
            yield name if is_exported else f"{package}.{name}", value


def iterate_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the documented public methods and properties of `value`, if it is a class."""
    if not inspect.isclass(value):
        return
    inherited = INHERITED_MEMBERS.get(name, ())
    for key in dict.fromkeys([*inherited, *vars(value)]):
        member = getattr(value, key, None)
        if key in inherited and key in value.__dataclass_fields__:
            member = describe_field(value, key)
        is_public = not key.startswith("_") and f"{name}.{key}" not in INTERNAL
        is_method = inspect.isroutine(member) or isinstance(member, property)
        if is_public and is_method and member.__doc__:
            yield f"{name}.{key}", member


def has_public_signature(value: Any) -> bool:
    """Return whether users call `value`: it is not a record, an exception or an abstract class."""
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    return callable(value) and not (is_record or is_error or inspect.isabstract(value))


def render_entry(name: str, value: Any, depth: int = 3) -> Iterator[str]:
    yield f"{'#' * depth} `{name}`"
    if has_public_signature(value):
        signature = textwrap.fill(format_signature(name, value), 100, subsequent_indent="    ")
        yield f"```py\n{signature}\n```"
    if not (value.__doc__ or "").startswith(name + "("):  # a record's generated docstring
        yield from render_docstring(inspect.cleandoc(value.__doc__ or ""))
    for member_name, member in iterate_members(name, value):
        yield from render_entry(member_name, member, depth + 1)


def render_page() -> str:
    parts = [
        "# API reference",
        "`python docs/make_api.py` writes this page from the docstrings. A name without a prefix "
        "is in `torchflow` itself.",
    ]
    for package in PACKAGES.split():
        docstring = inspect.cleandoc(load_package(package).__doc__ or "")
        parts += [f"## {package}", docstring.split("\n\n")[0]]
        for name, value in iterate_public_api(package):
            parts += render_entry(name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
