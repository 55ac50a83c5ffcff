"""`responses-gateway check`, against engines and stores that are each wrong in one way."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from proxy.cli.check.command import check
from proxy.observe.logs import log
from proxy.settings import load_settings
from tests.support.engine import PADDING, Answer, Refusal, ScriptedEngine, call, thought
from tests.support.postgres import PASSWORD, PostgresServer, sql
from tests.support.processes import RedisServer, free_port, wait_for

USAGE = {"prompt_tokens": 200, "completion_tokens": 2}
WITH_TOOL = USAGE | {"prompt_tokens": 260}
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
SOUND = {
    "plain": Answer(["61,", PADDING, " 62"], usage=USAGE | {"prompt_tokens_details": {"cached_tokens": 192}}),
    "tools": Answer([call("get_weather", {"city": "Oslo"})], "tool_calls"),
    "response_format": Answer(['{"city": "Oslo"}']),
}


class Checked(NamedTuple):
    code: int
    text: str

    @property
    def problems(self):
        """The verdict of each check that did not pass."""
        return {topic: verdict for verdict, topic in re.findall(r"^  (warn|FAIL|skip)  (.+?)  ", self.text, re.M)}

    def says(self, words):
        return words in " ".join(self.text.split())


def behave(engine, **changes):
    answers = SOUND | changes
    engine.default = lambda asked: answers[next((kind for kind in answers if kind in asked), "plain")]


@pytest.fixture
def fake_vllm():
    """A scripted engine that passes for a sound vLLM."""
    with ScriptedEngine(card={"owned_by": "vllm", "max_model_len": 131072}) as engine:
        behave(engine)
        yield engine


@pytest.fixture
def run_check(fake_vllm, tmp_path, capsys, monkeypatch):
    """Runs `check` in this process, with the given settings. Returns its exit code and what it printed."""
    monkeypatch.setattr(log, "disabled", False)

    def run(**settings):
        code = check(load_settings({"upstream": [fake_vllm.url], "store": f"sqlite:///{tmp_path}/store.db"} | settings))
        checked = Checked(code, capsys.readouterr().out)
        if "store" not in settings:  # How full this machine's disk is has no bearing on the test.
            return checked._replace(text=checked.text.replace("warn  room", "ok    room"))
        return checked

    return run


def test_a_sound_set_up_passes_with_short_generations(run_check, fake_vllm, tmp_path):
    with RedisServer(tmp_path, "--maxmemory", "64mb") as redis:
        checked = run_check(store=redis.url)
    assert (checked.code, checked.problems) == (0, {})
    assert checked.says("131,072 tokens") and checked.says("192 of 200") and checked.says("13 passed, 0 failed")
    assert [request["max_tokens"] for request in fake_vllm.requests] == [24, 1, 512, 512]


@pytest.mark.parametrize(
    ("fault", "problems", "fix"),
    [
        ({"tools": Refusal(400, '"auto" tool choice requires a flag')}, {"tool calls": "FAIL"}, "--tool-call-parser"),
        ({"tools": Answer(["<use>get_weather: Oslo</use>"])}, {"tool calls": "FAIL"}, "--tool-call-parser"),
        ({"tools": Answer([call("get_weather", '{"city": O')])}, {"tool calls": "FAIL"}, "garbled"),
        ({"tools": Answer(['<tool_call>{"name": "get_weather", ?'])}, {"tool calls": "FAIL"}, "--tool-call-parser"),
        ({"tools": Answer([], usage=WITH_TOOL | {"completion_tokens": 30})}, {"tool calls": "FAIL"}, "none came"),
        ({"tools": Answer(["Hmm.</think>Yes.", *SOUND["tools"].steps])}, {"reasoning": "warn"}, "clients will see"),
        ({"tools": Answer(["It is sunny."], usage=WITH_TOOL)}, {"tool calls": "warn"}, "trained for tools"),
        ({"tools": Answer(["It is sunny."], usage=None)}, {"tool calls": "warn"}, "made no call"),
        ({"tools": Answer([thought("Hmm")], "length", WITH_TOOL)}, {"tool calls": "skip"}, "had not answered"),
        ({"tools": Refusal(500, "tools need a flag")}, {"tool calls": "FAIL"}, "--tool-call-parser"),
        ({"tools": Refusal(503)}, {"tool calls": "FAIL"}, "see its log"),
        ({"response_format": Answer(["Oslo."])}, {"schema": "FAIL"}, "--reasoning-parser"),
        ({"plain": Answer(["a", PADDING], usage=USAGE)}, {"cached tokens": "warn"}, "--enable-prompt-tokens-details"),
        (
            {"plain": Answer(["a", PADDING], usage=None)},
            {"token counts": "warn", "cached tokens": "warn"},
            "include_usage",
        ),
        ({"plain": Answer(["a"], finish=None)}, {"streaming": "FAIL"}, "without a finish reason"),
        ({"plain": Refusal(400, "The model does not support Chat Completions API")}, {"streaming": "skip"}, "embed"),
    ],
)
def test_each_fault_of_an_engine_is_named_with_its_fix(run_check, fake_vllm, fault, problems, fix):
    behave(fake_vllm, **fault)
    checked = run_check()
    assert (checked.problems, checked.code) == (problems, int("FAIL" in problems.values()))
    assert checked.says(fix)


@pytest.mark.parametrize("answer", [Answer(["Sunny."], usage=USAGE), Answer([thought("Hmm")], "length", USAGE)])
def test_a_template_that_ignores_tools_is_named_and_no_parser_is_blamed(run_check, fake_vllm, answer):
    behave(fake_vllm, tools=answer)
    checked = run_check()
    assert checked.problems == {"tool calls": "FAIL"}
    assert checked.says("200 tokens with one, and 200 without") and checked.says("--chat-template")
    assert not checked.says("-parser")


@pytest.mark.parametrize(
    ("steps", "topics", "flags"),
    [
        ([CALL], ["tool calls"], {"--tool-call-parser"}),
        ([thought(f"I will ask.\n{CALL}")], ["tool calls"], {"--reasoning-parser", "--tool-call-parser"}),
        (["<thi", "nk>Try get_weather().</think>", *SOUND["tools"].steps], ["reasoning"], {"--reasoning-parser"}),
        ([f"<think>Hmm.</think>{CALL}"], ["tool calls", "reasoning"], {"--reasoning-parser", "--tool-call-parser"}),
    ],
    ids=["call as text", "call in reasoning", "reasoning as text", "both"],
)
def test_a_missing_parser_is_named_though_the_gateway_mends_the_reply(run_check, fake_vllm, steps, topics, flags):
    behave(fake_vllm, tools=Answer(steps))
    checked = run_check()
    assert (checked.code, checked.problems) == (0, dict.fromkeys(topics, "warn"))
    assert checked.says("The gateway mends that") and set(re.findall(r"--[\w-]+-parser", checked.text)) == flags


def test_reasoning_that_the_engine_parses_passes(run_check, fake_vllm):
    behave(fake_vllm, tools=Answer([thought("Hmm."), *SOUND["tools"].steps]))
    checked = run_check()
    assert checked.problems == {} and checked.says("ok reasoning")


def test_the_fix_is_for_the_kind_of_engine(run_check, fake_vllm):
    fake_vllm.card = {"owned_by": "sglang", "max_model_len": 4096}
    behave(fake_vllm, plain=Answer(["a", PADDING], usage=USAGE))
    checked = run_check()
    assert checked.code == 0 and checked.says("--context-length") and checked.says("--enable-cache-report")


def test_a_model_that_cannot_chat_is_passed_over(run_check, fake_vllm):
    sound, fake_vllm.models = fake_vllm.default, ["embedder", "m"]
    fake_vllm.default = lambda asked: sound(asked) if asked["model"] == "m" else Refusal(400, "does not support chat")
    assert run_check().problems == {}


def test_a_sound_engine_does_not_cover_for_a_dead_one(run_check, fake_vllm):
    dead = f"http://127.0.0.1:{free_port()}"
    checked = run_check(upstream=[dead, fake_vllm.url], alias={"gpt-*": "typo"})
    assert (checked.code, checked.problems) == (1, {"reachable": "FAIL", "alias": "warn"})
    assert checked.says(f"Engine {dead} FAIL reachable")
    assert run_check(engine=[{"url": dead, "drain": True}]).code == 0


def test_each_address_of_a_pool_is_tried(run_check, fake_vllm):
    checked = run_check(upstream=[f"dns+http://localhost:{fake_vllm.port}"])
    assert checked.problems == {} and checked.says(f"Engine {fake_vllm.url} (vllm)") and checked.says("ok DNS pool")


@pytest.mark.parametrize(
    ("settings", "problems"),
    [
        ({}, {"key": "warn"}),
        ({"api_key": ["team:caller-secret"]}, {"key": "FAIL"}),
        ({"upstream_api_key": "wrong-secret"}, {"key": "FAIL"}),
        ({"upstream_api_key": "right-secret"}, {}),
    ],
)
def test_an_engine_that_wants_a_key(run_check, fake_vllm, settings, problems):
    fake_vllm.keys = ["right-secret"]
    checked = run_check(**settings)
    assert checked.problems == problems and "secret" not in checked.text


def test_what_an_engine_says_shows_no_key_and_moves_no_cursor(run_check, fake_vllm):
    behave(fake_vllm, tools=Refusal(400, "\x1b[2J Bearer right-secret"))
    checked = run_check(upstream_api_key="right-secret")
    assert checked.says("[2J Bearer [hidden]") and "\x1b" not in checked.text


@pytest.mark.parametrize(
    ("options", "problems", "fix"),
    [
        (("--maxmemory-policy", "volatile-lru"), {"eviction": "FAIL"}, "--maxmemory-policy noeviction"),
        (("--appendonly", "no"), {"persistence": "warn"}, "--appendonly yes"),
        (("--maxmemory", "0"), {"room": "warn"}, "maxmemory"),
        (("--maxmemory", "1"), {"reachable": "FAIL"}, "more room"),
        (("--rename-command", "INFO", ""), {"settings": "warn"}, "See for yourself"),
        (("--rename-command", "SUBSCRIBE", ""), {"notices": "FAIL"}, "pub/sub"),
        (("--requirepass", "another"), {"reachable": "FAIL"}, "the right login"),
    ],
)
def test_each_fault_of_redis_is_named_with_its_fix(run_check, tmp_path, options, problems, fix):
    with RedisServer(tmp_path, "--maxmemory", "64mb", "--requirepass", "store@secret", *options) as redis:
        checked = run_check(store=redis.url.replace("//", "//:store%40secret@"))
    assert (checked.problems, checked.code) == (problems, int("FAIL" in problems.values()))
    assert checked.says(fix) and "secret" not in checked.text


def test_the_command_reads_the_variables_and_exits_with_the_verdict(fake_vllm, tmp_path):
    (tmp_path / "file").touch()
    env = os.environ | {"RG_UPSTREAM": fake_vllm.url, "RG_STORE": f"sqlite:///{tmp_path}/file/store.db"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-m", "proxy", "check"], env=env, capture_output=True, text=True
    )
    checked = Checked(done.returncode, done.stdout)
    assert (checked.code, checked.problems, done.stderr) == (1, {"reachable": "FAIL"}, "")
    assert checked.says("a place that this user can write to")


def test_a_sound_postgres_passes_and_each_unsafe_setting_is_named(run_check):
    with PostgresServer() as server:

        def with_settings(**settings):
            sql(server.url, "ALTER SYSTEM RESET ALL")
            for name, value in settings.items():
                sql(server.url, f"ALTER SYSTEM SET {name} = '{value}'")
            sql(server.url, "SELECT pg_reload_conf()")
            wait_for(lambda: all(sql(server.url, f"SHOW {name}") == [(value,)] for name, value in settings.items()))
            return run_check(store=f"{server.url}?disk_size=1GiB")

        assert run_check(store=server.url).problems == {"room": "warn"}
        checked = with_settings()
        assert (checked.code, checked.problems) == (0, {}) and checked.says("of 1,024 MiB")
        assert checked.says("PostgreSQL 1") and PASSWORD not in checked.text
        assert with_settings(fsync="off", autovacuum="off").problems == {"durability": "FAIL", "vacuum": "warn"}
        assert with_settings(full_page_writes="off").says("Set full_page_writes = on")
        with PostgresServer(standby_of=server) as standby:
            wait_for(lambda: sql(server.url, "SELECT FROM pg_stat_replication WHERE state = 'streaming'"))
            assert with_settings(synchronous_commit="off").problems == {"durability": "warn", "standbys": "warn"}
            assert with_settings(synchronous_standby_names="*").says("each write waits for *")
            assert run_check(store=standby.url).says("Name the primary")


def test_each_way_to_miss_postgres_has_its_cure(run_check, postgres_url):
    sql(postgres_url, "CREATE ROLE guest LOGIN PASSWORD 'of-the-guest'")
    guest = postgres_url.replace(f"gateway:{PASSWORD}", "guest:of-the-guest")
    for url, cure in [
        (f"postgresql://127.0.0.1:{free_port()}/store", "Start PostgreSQL"),
        (postgres_url.replace(PASSWORD, "not-the-password"), "Put the right login"),
        (f"{postgres_url}-absent", "Create the database"),
        (f"{postgres_url}?sslmode=require", "Correct sslmode"),
        (guest, "grant it CREATE"),
    ]:
        checked = run_check(store=url)
        assert (checked.code, checked.problems) == (1, {"reachable": "FAIL"}) and checked.says(cure), checked.text
    run_check(store=postgres_url)
    sql(postgres_url, "GRANT ALL ON rg_schema, rg_rows, rg_logs, rg_members, rg_receipts TO guest")
    assert run_check(store=guest).says("lacks some on rg_leases")
