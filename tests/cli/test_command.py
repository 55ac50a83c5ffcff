"""Starting the gateway: what it says, and how it fails."""

import subprocess
import sys

import pytest

from tests.support.processes import free_port, until

MISTAKES = [
    (["--api-kye", "team:hunter2"], "--api-kye"),
    (["--api-key", "hunter2"], "TENANT:KEY"),
    (["--retention", "30d"], "--retention"),
    (["--upstream", "ftp://127.0.0.1"], "--upstream"),
    (["--store", "redis://:hunter2@127.0.0.1:port"], "--store"),
    (["--store", "sqlite:///a-file/store.db"], "--store"),
    (["--host", "0.0.0.0", "--upstream-api-key", "hunter2"], "--api-key"),
    ([], "--port"),
]


@pytest.mark.parametrize(("flags", "advice"), MISTAKES, ids=[" ".join(flags) or "taken port" for flags, _ in MISTAKES])
def test_a_mistake_gets_one_line_that_says_what_to_do(engine, tmp_path, flags, advice):
    """The port is the engine's, so no gateway ever gets to serve."""
    (tmp_path / "a-file").touch()
    usual = ["--upstream", engine.url, "--port", str(engine.port), "--store", "sqlite:///store.db"]
    command = [sys.executable, "-W", "error", "-m", "proxy", *usual, *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode and advice in line and "hunter2" not in line


async def test_start_up_says_where_it_listens_what_it_found_and_where_it_stores(start_gateway, engine, tmp_path):
    gateway = start_gateway(engines=[], env={"RG_UPSTREAM": f"{engine.url}/v1/"})
    facts = (gateway.url, engine.url, "models: m", str(tmp_path / "store.db"))
    await until(lambda: all(fact in gateway.server.log for fact in facts))


async def test_with_no_engine_it_lives_and_says_what_is_missing(start_gateway):
    gateway = start_gateway(engines=[f"http://127.0.0.1:{free_port()}"], ready=False)
    assert [(await gateway.get(path)).status_code for path in ("/health", "/ready", "/v1/models")] == [200, 503, 503]
    for stream in (False, True):
        assert "cannot be reached" in (await gateway.refused(503, input="a", stream=stream))["message"]
