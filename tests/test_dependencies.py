"""pyproject.toml and constraints.txt cover what the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {
    canonicalize_name(Requirement(line).name)
    for lines in (PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, ("postgres", "tracing")))
    for line in lines
}


def imported_packages():
    for path in (ROOT / "proxy").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_library_that_the_source_imports_is_declared():
    libraries, providers = set(imported_packages()) - sys.stdlib_module_names - {"proxy"}, packages_distributions()
    assert "httpx2" in libraries
    assert [name for name in libraries if DECLARED.isdisjoint(map(canonicalize_name, providers[name]))] == []


def test_every_declared_library_is_pinned():
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert DECLARED - {canonicalize_name(line.partition("==")[0]) for line in pins} == set()
