"""The TOML file, and changing it while the gateway runs."""

import re
import signal
from pathlib import Path

import pytest

from proxy.settings import SettingsError, load_settings
from tests.support.api_calls import model_names, status
from tests.support.client import text_of
from tests.support.engine import Answer
from tests.support.polling import accepted, answers
from tests.support.processes import until
from tests.support.streams import begun
from tests.support.websocket import last_frame, send_turn, socket_to


@pytest.fixture
def config(tmp_path):
    return tmp_path / "gateway.toml"


def fleet(*engines, key="test-key", drained=None):
    tables = [f'[[engine]]\nurl = "{each.url}"\ndrain = {str(each is drained).lower()}\n' for each in engines]
    return "".join(tables) + f'[tenant.team]\nkeys = ["{key}"]\n'


def test_the_example_in_the_docs_loads(config):
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    config.write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    settings = load_settings({"config": config})
    assert (settings.first_token_timeout, settings.alias) == (900, {"codex-*": "qwen3"})
    assert [engine.drain for engine in settings.engines()] == [False, True]
    assert [name for name, tenant in settings.tenants().items() if tenant.sign_on_proxy] == ["staff"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("retries = ", "line 1|end of document"),
        ("retires = 1", "retires"),
        ('[[engine]]\nurl = "http://127.0.0.1:1"\nkey = "s3cret"', "engine.0.key"),
        ('[[engine]]\nurl = "http://127.0.0.300:1"', "engine.0.url"),
        ('[[engine]]\nurl = "dns+http://pool..test:1"', "engine.0.url"),
        ('[tenant.a]\nkeys = "s3cret"', "tenant.a.keys"),
        ('[tenant.a]\nkeys = ["s3cret"]\n[tenant.b]\nkeys = ["s3cret"]', "shares a key"),
        ('[tenant.a]\nkeys = ["s3cret"]\nsign_on_proxy = true', "tenant-header"),
        ('host = "0.0.0.0"\n[[engine]]\nurl = "http://127.0.0.1:1"\napi_key = "s3cret"', "--api-key"),
    ],
)
def test_a_mistake_is_named_without_its_value(config, text, named):
    config.write_text(text)
    with pytest.raises(SettingsError, match=named) as refusal:
        load_settings({"config": config})
    assert "s3cret" not in str(refusal.value)


async def test_a_reload_changes_engines_and_keys_and_drops_no_stream(front, config, new_engine, gate):
    old, new = new_engine("m"), new_engine("m", "added")
    config.write_text(fleet(old))
    gateway = await front(config=config)
    old.will(Answer(["one", gate, " two"]))
    rest = await begun(gateway, input="a")
    async with socket_to(gateway) as socket:
        config.write_text(fleet(new, key="rotated"))
        await accepted(rotated := gateway.with_key("rotated"), input="a")
        await send_turn(socket, input="a")
        assert (await last_frame(socket))["status"] == await status(gateway, "/v1/models") == 401
    gate.set()
    assert text_of(await rotated.retrieve(await rest())) == "one two"
    assert (len(old.requests), await model_names(rotated)) == (1, {"m", "added"})


async def test_a_drained_engine_finishes_its_work_and_gets_no_more(front, config, engines, gate):
    first, second, _ = engines
    config.write_text(fleet(first, second, drained=second))
    gateway = await front(config=config)
    first.will(Answer(["one", gate, " two"]))
    rest = await begun(gateway, input="a")
    config.write_text(fleet(first, second, drained=first))
    await until(lambda: gateway.fleet.engines[0].settings.drain)
    for number in range(10):
        await gateway.create(input=str(number))
    gate.set()
    assert (text_of(await rest()), len(first.requests), len(second.requests)) == ("one two", 1, 10)


async def test_a_bad_file_is_reported_and_the_old_one_stays(front, config, engine, caplog):
    config.write_text(good := fleet(engine))
    gateway = await front(config=config)
    without_keys, missing_bundle = good.partition("[tenant")[0], good.replace("drain", 'ca_bundle = "absent"\ndrain')
    for bad in ("[[engine", without_keys, f"port = 1\n{good}", missing_bundle.replace("http:", "https:"), None):
        caplog.clear()
        config.write_text(bad) if bad else config.unlink()
        await until(lambda: "the old settings stay" in caplog.text)
        assert "rg_settings_ok 0" in (await gateway.get("/metrics")).text
        await gateway.create(input="a")
    config.write_text(fleet(engine, key="mended"))
    await answers(gateway, "/v1/models", 401)


async def test_a_worker_that_starts_later_reads_the_file_as_it_is_then(launch, config, engine):
    config.write_text(fleet(engine))
    gateway = launch("--config", config, "--workers", 2, "--drain-delay", 0, engines=())
    server = gateway.server
    await until(lambda: server.log.count("is up") == 2)
    config.write_text(fleet(engine, key="rotated"))
    await until(lambda: server.log.count("was loaded") == 4)  # Each worker also loads the file as it starts.
    server.process.send_signal(signal.SIGTTIN)  # uvicorn adds a worker, as it does when one has died.
    await until(lambda: server.log.count("is up") == 3)
    assert {await status(gateway, "/v1/models") for _ in range(60)} == {401}
