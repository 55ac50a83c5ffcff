import re
from pathlib import Path

import pytest

from proxy.settings import Settings
from tests.deploy.compose import ROOT, resolve
from tests.deploy.image import instructions

PROFILES = {"vllm": {"vllm"}, "cpu": {"cpu"}, "postgres": {"postgres"}, "monitoring": {"prometheus", "grafana"}}


def flag(command, name):
    return command[command.index(name) + 1]


@pytest.fixture
def everything(tmp_path):
    return resolve(tmp_path, *PROFILES)["services"]


def test_without_a_dotenv_the_gateway_is_on_loopback_before_an_engine_on_the_host(tmp_path):
    services = resolve(tmp_path)["services"]
    gateway = services["gateway"]
    assert set(services) == {"gateway", "redis"}
    assert [(port["host_ip"], port["published"]) for port in gateway["ports"]] == [("127.0.0.1", "8088")]
    assert gateway["environment"]["RG_UPSTREAM"] == "http://host.docker.internal:8000"
    assert gateway["extra_hosts"] == ["host.docker.internal=host-gateway"]
    assert gateway["read_only"]


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_adds_only_its_services(tmp_path, profile):
    assert set(resolve(tmp_path, profile)["services"]) == {"gateway", "redis"} | PROFILES[profile]


def test_nothing_is_published_beyond_loopback(everything):
    published = {(name, port["host_ip"]) for name, service in everything.items() for port in service.get("ports", [])}
    assert published == {("gateway", "127.0.0.1"), ("prometheus", "127.0.0.1"), ("grafana", "127.0.0.1")}


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_only_the_gateway_shares_a_network_with_the_stores(everything, store):
    networks = everything[store]["networks"].keys()
    assert {name for name, service in everything.items() if networks & service["networks"].keys()} == {
        "gateway",
        "postgres",
        "redis",
    }


def test_the_documented_postgres_url_names_the_profiles_database(everything):
    made = everything["postgres"]["environment"]
    store = f"RG_STORE=postgresql://{made['POSTGRES_USER']}@postgres/{made['POSTGRES_DB']}"
    for page in ("compose.yaml", "docs/deploy.md"):
        assert store in (ROOT / page).read_text()


@pytest.mark.parametrize("engine", ["vllm", "cpu"])
def test_the_documented_upstream_is_where_the_engine_listens(everything, engine):
    upstream = f"RG_UPSTREAM=http://{engine}:{flag(everything[engine]['command'], '--port')}"
    for page in ("compose.yaml", ".env.example", "docs/deploy.md"):
        assert upstream in (ROOT / page).read_text()


def test_vllm_has_the_flags_for_tools_reasoning_and_cached_tokens(everything):
    needed = {"--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser", "--enable-prompt-tokens-details"}
    assert needed <= set(everything["vllm"]["command"])


def test_the_grace_period_outlasts_the_drain(everything):
    drain = sum(Settings.model_fields[name].default for name in ("drain_delay", "drain_timeout"))
    assert int(everything["gateway"]["stop_grace_period"].removesuffix("s")) >= drain + 10


def test_every_image_is_pinned_and_every_mounted_file_exists(everything, tmp_path):
    images = [service["image"] for service in everything.values() if "image" in service]
    for build in (service["build"] for service in everything.values() if "build" in service):
        dockerfile = ROOT / Path(build["context"]).relative_to(tmp_path) / build["dockerfile"]
        images.append(instructions(dockerfile)[0][1])
    assert [image for image in images if not re.search(r":v?\d+\.\d+\.\d+|^postgres:\d+\.\d+", image)] == []

    mounts = [mount for service in everything.values() for mount in service.get("volumes", [])]
    files = [ROOT / Path(mount["source"]).relative_to(tmp_path) for mount in mounts if mount["type"] == "bind"]
    assert files and all(file.is_file() for file in files)


def test_each_line_of_the_example_dotenv_is_read_by_something(tmp_path):
    example = (ROOT / ".env.example").read_text()
    compose_reads = {"COMPOSE_PROFILES", *re.findall(r"\$\{(\w+)", (ROOT / "compose.yaml").read_text())}
    gateway_reads = {f"RG_{name.upper()}" for name in Settings.model_fields}
    assert set(re.findall(r"^#(\w+)=", example, re.MULTILINE)) <= compose_reads | gateway_reads

    services = resolve(tmp_path, dotenv=re.sub(r"^#(?=\w+=)", "", example, flags=re.MULTILINE))["services"]
    assert set(services) == {"gateway", "redis", "cpu", "prometheus", "grafana"}
    assert services["gateway"]["environment"]["RG_WORKERS"] == "1"
    assert services["gateway"]["ports"][0]["host_ip"] == "0.0.0.0"


def test_prometheus_reads_its_key_from_the_volume_that_the_gateway_writes_it_to(everything):
    holders = {
        name: (mount["target"], mount.get("read_only", False))
        for name, service in everything.items()
        for mount in service.get("volumes", [])
        if mount["source"] == "metrics-key"
    }
    assert holders == {"gateway": ("/run/metrics", False), "prometheus": ("/run/metrics", True)}
