"""The dashboard and the alerts, against a real Prometheus that scrapes a real gateway each second."""

import asyncio
import json
import math
import re
import shutil
import threading
from itertools import count, islice
from types import SimpleNamespace

import httpx
import pytest

from tests.deploy.compose import ROOT, resolve
from tests.deploy.containers import readdress, succeeds
from tests.support.engine import Answer, Refusal, ScriptedEngine
from tests.support.processes import Server, free_port, until, wait_for

MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "grafana/dashboard.json").read_text())
USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8}}


class Prometheus(Server):
    def __init__(self, folder, gateway_port, metrics_key):
        shutil.copy(MONITORING / "alerts.yml", folder)
        (folder / "metrics-key").write_text(metrics_key)
        changes = {"gateway:8088": f"127.0.0.1:{gateway_port}", "15s": "1s", "/run/metrics/key": "metrics-key"}
        config = readdress({"text": (MONITORING / "prometheus.yml").read_text()}, changes)
        (folder / "prometheus.yml").write_text(config["text"])
        port = free_port()
        super().__init__(["prometheus", f"--web.listen-address=127.0.0.1:{port}"], port, folder)
        self.api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False, timeout=60)
        wait_for(lambda: self.api.get("/rules").is_success and self.values("up") == [1], 60)

    def __exit__(self, *_):
        self.api.close()
        self.kill()

    def values(self, query):
        series = self.api.get("/query", params={"query": query}).raise_for_status().json()["data"]["result"]
        return [value for one in series if not math.isnan(value := float(one["value"][1]))]

    def raised(self):
        """The alerts whose condition holds. They are pending: their `for` is not waited out."""
        alerts = self.api.get("/alerts").json()["data"]["alerts"]
        assert not [alert for alert in alerts if re.search("<|  |^ ", alert["annotations"]["summary"])]
        return {alert["labels"]["alertname"] for alert in alerts}


@pytest.fixture
def watched(start_gateway, durable_redis, tmp_path):
    """A gateway with two workers, two engines and a metrics key, which Prometheus reads from a file."""
    settings = tmp_path / "settings.toml"
    settings.write_text("max_background = 1")
    assert succeeds(["redis-cli", "-u", durable_redis.url, "config", "set", "maxmemory", "1gb"])
    with ScriptedEngine() as first, ScriptedEngine() as second:
        engines = (first, second)
        answer_with(engines, Answer(["o", 0.01, "k"], usage=USAGE))
        env = {"RG_METRICS_KEY": "watch"}
        client = start_gateway("--config", settings, "--workers", 2, engines=engines, store=durable_redis.url, env=env)
        with Prometheus(tmp_path, client.server.port, "watch") as prometheus:
            yield SimpleNamespace(
                client=client, engines=engines, redis=durable_redis, settings=settings, prometheus=prometheus
            )


def answer_with(engines, answer):
    for engine in engines:
        engine.default = answer


def queries():
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"].replace("$__rate_interval", "1m").replace("$model", "m")


async def test_every_dashboard_query_has_data(watched):
    # Room for one turn, so that some wait.
    watched.settings.write_text("max_background = 1\nkv_cache_tokens = 30")

    async def all_have_data_after_more_traffic():
        watched.engines[0].will(Refusal(429))
        await watched.client.create(input="hi", background=True)
        await asyncio.gather(*(watched.client.stream_to_end(input=f"hi {number}") for number in islice(numbers, 8)))
        empty[:] = [query for query in queries() if not watched.prometheus.values(query)]
        return not empty

    empty, numbers = [], count()  # The same few inputs might all belong to one engine.
    try:
        await until(all_have_data_after_more_traffic)
    finally:
        assert empty == []
    cached_share = next(query for query in queries() if 'kind="cached"' in query)
    await until(lambda: watched.prometheus.values(cached_share) == [pytest.approx(0.8, abs=0.1)])
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    assert watched.prometheus.values(f'{metric}{{{label}="m"}}')


def test_grafana_is_provisioned_with_this_dashboard_and_this_prometheus(tmp_path):
    services = resolve(tmp_path, "monitoring")["services"]
    (dashboard,) = (mount["target"] for mount in services["grafana"]["volumes"] if mount["source"].endswith(".json"))
    assert f"path: {dashboard.rpartition('/')[0]}\n" in (MONITORING / "grafana/provider.yml").read_text()
    address = f"url: http://prometheus:{services['prometheus']['ports'][0]['target']}\n"
    assert address in (MONITORING / "grafana/datasource.yml").read_text()


async def engines_fail_turns(watched):
    answer_with(watched.engines, Answer(["cut off"], finish=None))
    await watched.client.all_events(input="hi")


async def engines_are_slow_to_start(watched):
    answer_with(watched.engines, Answer([10.5, "late"]))
    await asyncio.gather(*(watched.client.all_events(input="hi") for _ in range(8)))


async def background_turns_never_end(watched):
    answer_with(watched.engines, Answer([threading.Event()]))
    await watched.client.create(input="hi", background=True)


async def redis_stalls(watched):
    succeeds(["redis-cli", "-u", watched.redis.url, "client", "pause", "600"])
    await watched.client.create(input="hi")


async def redis_fills(watched):
    succeeds(["redis-cli", "-u", watched.redis.url, "config", "set", "maxmemory", "1"])
    await watched.client.ask(input="hi")


async def redis_dies(watched):
    watched.redis.kill()


async def settings_file_breaks(watched):
    watched.settings.write_text("retention = 'for ever'")


async def one_engine_dies(watched):
    watched.engines[0].close()


async def both_engines_die(watched):
    for engine in watched.engines:
        engine.close()


async def gateway_dies(watched):
    watched.client.server.kill()


# In an order in which no fault raises the alert of a later one, or prevents it.
FAULTS = [
    (engines_fail_turns, {"GatewayTurnsFailing"}),
    (engines_are_slow_to_start, {"GatewayFirstTokenSlow"}),
    (redis_stalls, {"GatewayAddsLatency"}),
    (background_turns_never_end, {"GatewayBackgroundBacklog"}),
    (settings_file_breaks, {"GatewaySettingsRefused"}),
    (redis_fills, {"GatewayStoreFilling", "GatewayStoreErrors"}),
    (redis_dies, {"GatewayStoreDown"}),
    (one_engine_dies, {"GatewayEngineDown"}),
    (both_engines_die, {"GatewayNoEngine"}),
    (gateway_dies, {"GatewayDown", "GatewayReplicaDown"}),
]


async def test_each_alert_is_quiet_until_its_fault(watched):
    for number in range(100):  # Among only a few turns, one that the machine held up would be one in twenty.
        await watched.client.create(input=f"hi {number}")
    await until(lambda: not watched.prometheus.raised())
    for fault, alerts in FAULTS:
        # One late scrape raises an alert until the next.
        await until(lambda alerts=alerts: not alerts & watched.prometheus.raised())

        async def raises(fault=fault, alerts=alerts):
            if alerts <= watched.prometheus.raised():
                return True
            await fault(watched)
            await asyncio.sleep(1)  # A rate needs traffic between scrapes, and a flood would dilute the next fault.

        await until(raises, 90)
        answer_with(watched.engines, Answer(["ok"]))


def test_every_alert_has_a_fault_here_and_a_row_in_the_docs():
    rules = set(re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    assert rules == set().union(*(alerts for _, alerts in FAULTS))
    assert rules == set(re.findall(r"^\| `(Gateway\w+)`", (ROOT / "docs/operations.md").read_text(), re.MULTILINE))


def test_prometheus_takes_the_job_for_kubernetes(tmp_path):
    (tmp_path / "key").write_text("watch")
    job = readdress({"text": (MONITORING / "prometheus-kubernetes.yml").read_text()}, {"/run/metrics": str(tmp_path)})
    (tmp_path / "prometheus.yml").write_text(job["text"])
    port, no_cluster = free_port(), {"KUBERNETES_SERVICE_HOST": "", "KUBERNETES_SERVICE_PORT": ""}
    with (
        Server(["prometheus", f"--web.listen-address=127.0.0.1:{port}"], port, tmp_path, no_cluster),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as api,
    ):
        wait_for(lambda: "job_name: responses-gateway" in api.get("/status/config").text, 60)
