"""The TOML file, and changing it while the gateway runs."""

import re
import signal
from pathlib import Path

import pytest

from proxy.settings import SettingsError, load_settings
from tests.support.api_calls import get_status, model_names
from tests.support.client import text_of
from tests.support.engine import Answer
from tests.support.metrics import METRICS_KEY, scrape
from tests.support.polling import create_when_accepted, wait_for_status
from tests.support.processes import until
from tests.support.streams import start_stream
from tests.support.websocket import last_frame, open_websocket, send_turn


@pytest.fixture
def settings_file(tmp_path):
    """The path of a settings file, which the test writes."""
    return tmp_path / "gateway.toml"


def fleet(*engines, key="test-key", drained=None):
    tables = [f'[[engine]]\nurl = "{each.url}"\ndrain = {str(each is drained).lower()}\n' for each in engines]
    return "".join(tables) + f'[tenant.team]\nkeys = ["{key}"]\n'


def test_the_example_in_the_docs_loads(settings_file):
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    settings_file.write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    settings = load_settings({"config": settings_file})
    assert (settings.first_token_timeout, settings.alias) == (900, {"codex-*": "qwen3"})
    assert [engine.drain for engine in settings.engines()] == [False, True, False]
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
def test_a_mistake_is_named_without_its_value(settings_file, text, named):
    settings_file.write_text(text)
    with pytest.raises(SettingsError, match=named) as refusal:
        load_settings({"config": settings_file})
    assert "s3cret" not in str(refusal.value)


async def test_a_reload_changes_engines_and_keys_and_drops_no_stream(
    serve_gateway, settings_file, start_engine, resume_event
):
    old, new = start_engine("m"), start_engine("m", "added")
    settings_file.write_text(fleet(old))
    gateway = await serve_gateway(config=settings_file)
    old.will(Answer(["one", resume_event, " two"]))
    rest = await start_stream(gateway, input="a")
    async with open_websocket(gateway) as socket:
        settings_file.write_text(fleet(new, key="rotated"))
        await create_when_accepted(rotated := gateway.with_key("rotated"), input="a")
        await send_turn(socket, input="a")
        assert (await last_frame(socket))["status"] == await get_status(gateway, "/v1/models") == 401
    resume_event.set()
    assert text_of(await rotated.retrieve(await rest())) == "one two"
    assert (len(old.requests), await model_names(rotated)) == (1, {"m", "added"})


async def test_a_drained_engine_finishes_its_work_and_gets_no_more(
    serve_gateway, settings_file, three_engines, resume_event
):
    first, second, _ = three_engines
    settings_file.write_text(fleet(first, second, drained=second))
    gateway = await serve_gateway(config=settings_file)
    first.will(Answer(["one", resume_event, " two"]))
    rest = await start_stream(gateway, input="a")
    settings_file.write_text(fleet(first, second, drained=first))
    await until(lambda: gateway.fleet.engines[0].settings.drain)
    for number in range(10):
        await gateway.create(input=str(number))
    resume_event.set()
    assert (text_of(await rest()), len(first.requests), len(second.requests)) == ("one two", 1, 10)


async def test_a_bad_file_is_reported_and_the_old_one_stays(serve_gateway, settings_file, engine, caplog):
    settings_file.write_text(good := fleet(engine))
    gateway = await serve_gateway(config=settings_file, metrics_key=METRICS_KEY)
    without_keys, missing_bundle = good.partition("[tenant")[0], good.replace("drain", 'ca_bundle = "absent"\ndrain')
    for bad in ("[[engine", without_keys, f"port = 1\n{good}", missing_bundle.replace("http:", "https:"), None):
        caplog.clear()
        settings_file.write_text(bad) if bad else settings_file.unlink()
        await until(lambda: "the old settings stay" in caplog.text)
        assert "rg_settings_ok 0" in await scrape(gateway)
        await gateway.create(input="a")
    settings_file.write_text(fleet(engine, key="mended"))
    await wait_for_status(gateway, "/v1/models", 401)


async def test_a_worker_that_starts_later_reads_the_file_as_it_is_then(start_gateway, settings_file, engine):
    settings_file.write_text(fleet(engine))
    gateway = start_gateway("--config", settings_file, "--workers", 2, "--drain-delay", 0, engines=())
    server = gateway.server
    await until(lambda: server.log.count("is up") == 2)
    settings_file.write_text(fleet(engine, key="rotated"))
    await until(lambda: server.log.count("was loaded") == 4)  # Each worker also loads the file as it starts.
    server.process.send_signal(signal.SIGTTIN)  # uvicorn adds a worker, as it does when one has died.
    await until(lambda: server.log.count("is up") == 3)
    assert {await get_status(gateway, "/v1/models") for _ in range(60)} == {401}
