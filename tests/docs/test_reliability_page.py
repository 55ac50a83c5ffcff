"""docs/reliability.md names tests and quotes limits, so it is held to both."""

import re
from importlib import import_module
from pathlib import Path

from proxy.memory_plan import DEFAULT_MEMORY
from proxy.settings import MIB, Settings

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/reliability.md").read_text()
DERIVED = {"--max-memory": DEFAULT_MEMORY}


def rows_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*) \|\n(?!\|-)", section, re.MULTILINE)
    assert rows
    return [[cell.strip("`") for cell in row.split(" | ")] for row in rows]


def test_every_promise_names_a_test_that_exists():
    named = [test.split("::") for _, test in rows_under("Promises")]
    assert [(file, name) for file, name in named if f"def {name}(" not in (TESTS / file).read_text()] == []


def test_every_limit_has_its_real_default():
    for limit, default, source, _ in rows_under("Limits"):
        if default == "none":
            continue
        if source.startswith("--"):
            real = DERIVED.get(source) or Settings.model_fields[source[2:].replace("-", "_")].default
        else:
            module, _, name = source.rpartition(".")
            real = getattr(import_module(f"proxy.{module}"), name)
        number, _, unit = default.replace(",", "").partition(" ")
        assert int(number) * (MIB if unit == "MiB" else 1) == real, limit


def test_no_bound_among_the_settings_is_left_out():
    bounds = {f"--{name.replace('_', '-')}" for name in Settings.model_fields if re.search("max_|_timeout", name)}
    assert bounds <= {source for _, _, source, _ in rows_under("Limits")}
