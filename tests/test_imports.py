"""Imports follow the layering of the packages, in every syntactic form and at any nesting depth."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A package may import from itself and from the packages that it lists, and transitively from theirs.
DEPENDENCIES = {
    "_utils": [],
    "_numba": ["_utils"],
    "io": ["_utils"],
    "clicklog": ["io", "_numba"],
    "recommender": ["clicklog"],
    "off_policy": ["recommender"],
    "bandits": ["off_policy"],
    "rl.core": ["io", "_numba"],
    "rl.features": ["rl.core"],
    "rl.agents": ["rl.features"],
    "rl.options": ["rl.agents"],
    "rl.selection": ["rl.options"],
    "rl.discovery": ["rl.selection"],
    "rl.suites": ["rl.discovery"],
    "envs": ["rl.suites"],
    "kernels": ["envs"],
    "plots": ["envs", "bandits"],
    "experiments": ["plots"],
    "cli": ["experiments"],
}
# Sorted, so that a package's stub, which lists what it imports lazily, replaces its source.
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "fastabs").rglob("*.py*"))
    if path.suffix in (".py", ".pyi")
}


def list_imports(source, package):
    """The dotted names that `source` imports, by statement or by call, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            named = (first.value for first in node.args[:1] if isinstance(first, ast.Constant))
            yield from (importlib.util.resolve_name(name, package) for name in named)


def get_module(name):
    return name if name in SOURCES or "." not in name else get_module(name.rpartition(".")[0])


def read_imports(module):
    path = SOURCES[module]
    return set(list_imports(path.read_text(encoding="utf-8"), ".".join(path.parent.relative_to(ROOT).parts)))


GRAPH = {module: {*map(get_module, read_imports(module))} & SOURCES.keys() - {module} for module in SOURCES}


@pytest.mark.parametrize(
    "statement",
    [
        "import fastabs.recommender.lga",
        "import fastabs.recommender.lga as lga",
        "from fastabs.recommender import lga",
        "from ..recommender.lga import LGA",
        "def late():\n    from fastabs.recommender.lga import LGA",
        "if TYPE_CHECKING:\n    from ..recommender import lga",
        "importlib.import_module('fastabs.recommender.lga')",
        "__import__('fastabs.recommender.lga')",
    ],
)
def test_every_form_of_import_is_detected(statement):
    assert [*map(get_module, list_imports(statement, "fastabs.clicklog"))] == ["fastabs.recommender.lga"]


def list_allowed(package):
    return {package}.union(*map(list_allowed, DEPENDENCIES[package]))


def get_package(module):
    return next((package for package in DEPENDENCIES if f"{module}.".startswith(f"fastabs.{package}.")), None)


@pytest.mark.parametrize("package", DEPENDENCIES)
def test_imports_point_down(package):
    """Only the top layers may import `fastabs` itself, since it imports everything."""
    allowed = list_allowed(package) | ({None} if package in ("cli", "experiments") else set())
    modules = [module for module in GRAPH if get_package(module) == package]
    assert modules
    assert not [(module, name) for module in modules for name in GRAPH[module] if get_package(name) not in allowed]


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(SOURCES)


def test_numba_internals_are_used_in_one_package():
    internal = ("llvmlite", "numba.core", "numba.extending", "numba.np", "numba.cpython")
    users = {module for module in SOURCES if any(name.startswith(internal) for name in read_imports(module))}
    assert {module.rpartition(".")[0] for module in users} == {"fastabs._numba"}
