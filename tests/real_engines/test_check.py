"""`responses-gateway check` against engines that have every flag it asks for."""

import os
import re
import subprocess
import sys

from tests.real_engines.servers import ENGINE_KEY


def check(engine, folder, key):
    """Returns the exit code, the printed table, and the verdict on each topic."""
    flags = ["--upstream", engine.url, "--upstream-api-key", key, "--store", f"sqlite:///{folder}/store.db"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RG_")}
    done = subprocess.run([sys.executable, "-m", "proxy", "check", *flags], env=env, capture_output=True, text=True)
    rows = re.findall(r"^  (ok|skip|warn|FAIL) +(.{16})", done.stdout, re.MULTILINE)
    return done.returncode, done.stdout + done.stderr, {topic.strip(): verdict for verdict, topic in rows}


def test_the_check_passes_and_names_the_engine(real_engine, tmp_path):
    code, table, verdicts = check(real_engine, tmp_path, ENGINE_KEY)

    assert code == 0 and f"({real_engine.kind})" in table, table
    passed = {topic for topic, verdict in verdicts.items() if verdict == "ok"}
    assert passed >= {"reachable", "models", "streaming", "token counts", "cached tokens", "tool calls", "schema"}, (
        table
    )
    assert verdicts["context length"] == "warn" and "4,096 tokens" in table


def test_the_check_fails_on_a_wrong_key(real_engine, tmp_path):
    code, table, verdicts = check(real_engine, tmp_path, "wrong-key")

    assert (code, verdicts["key"]) == (1, "FAIL"), table
