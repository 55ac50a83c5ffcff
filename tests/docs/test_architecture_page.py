"""docs/architecture.md leads a reader through the code, so what it names has to be there."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "proxy").rglob("*.py")}
PROSE = re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL)


def test_every_file_and_folder_that_it_names_exists():
    def exists(name):
        return (ROOT / name).exists() or any(f"/{name}" in path for path in SOURCES)

    assert [name for name in re.findall(r"`(\w[\w/]*(?:\.py|/))`", PROSE) if not exists(name)] == []


def test_every_class_and_constant_that_it_names_exists():
    words = set(re.findall(r"\w+", " ".join(SOURCES.values())))
    assert set(re.findall(r"`(_?[A-Z]\w+)[`.]", PROSE)) - words == set()


def test_the_pipeline_that_it_quotes_is_the_real_one():
    quoted = textwrap.dedent(re.search(r"   ```python\n(.*?)   ```", PAGE, re.DOTALL)[1])
    assert textwrap.indent(quoted, "    ") in SOURCES["proxy/edge/handlers/responses.py"]
