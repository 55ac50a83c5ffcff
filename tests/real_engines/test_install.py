"""The working tree, installed by `install` with a plain `pip install` beside each engine's packages."""

import subprocess
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.real_engines.servers import ENGINE_KEY, ENGINES, HERE, INSTALLED, environment_of
from tests.real_engines.steps import SHORT
from tests.support.client import Client, after, text_of
from tests.support.processes import Server, free_port

SOURCE = HERE.parents[1] / "proxy"
IMPORT_ALL = """
import importlib, sys
assert sys.version_info[:2] == (3, 12), sys.version
for name in sys.argv[1:]:
    assert importlib.import_module(name).__file__.startswith(sys.prefix), name
"""


def packages_in(environment):
    found = distributions(path=[str(environment / "lib/python3.12/site-packages")])
    return {canonicalize_name(package.name): package for package in found}


@pytest.mark.parametrize("kind", ENGINES)
def test_installing_changes_none_of_the_engines_packages(kind):
    own, added = packages_in(INSTALLED / kind), packages_in(environment_of(kind))

    assert kind in own and "responses-gateway" in added
    assert {name: (own[name].version, added[name].version) for name in own.keys() & added.keys()} == {}


@pytest.mark.parametrize("kind", ENGINES)
def test_what_installing_adds_suits_the_engine(kind):
    # The pins leave out some of what a full install has. The gateway must not bring those in at another version.
    added = packages_in(environment_of(kind))
    for requirement in map(Requirement, packages_in(INSTALLED / kind)[kind].requires):
        package = added.get(canonicalize_name(requirement.name))
        if package and (not requirement.marker or requirement.marker.evaluate({"python_version": "3.12"})):
            assert package.version in requirement.specifier, requirement


def test_every_module_imports_on_python_3_12(tmp_path):
    paths = (path.relative_to(SOURCE.parent).with_suffix("") for path in SOURCE.rglob("*.py"))
    modules = [".".join(path.parts).removesuffix(".__init__") for path in paths if path.name != "__main__"]
    modules = [name for name in modules if "postgres" not in name]  # Their driver is an extra, which is not installed.
    command = [environment_of("vllm") / "bin/python", "-I", "-W", "error", "-c", IMPORT_ALL, *modules]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "proxy" in modules and done.returncode == 0, done.stderr


async def test_the_command_serves_on_the_engines_own_packages(real_engine, tmp_path):
    port = free_port()
    program = environment_of(real_engine.kind) / "bin/responses-gateway"
    with Server([program, "--port", port, "--upstream", real_engine.url, "--store", "sqlite:///db"], port, tmp_path):
        async with Client(f"http://127.0.0.1:{port}", ENGINE_KEY) as client:
            first = await client.create(**SHORT, input="Hello.")
            second = await client.stream_to_end(**SHORT, **after(first), input="Go on.")

    assert text_of(second) and second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
