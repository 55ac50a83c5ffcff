import re
import shlex
import subprocess

import pytest

from tests.deploy.compose import ROOT, resolve
from tests.deploy.containers import Gateway, compose_services, remembered, succeeds, wait_for_status
from tests.support.client import KEY, after
from tests.support.postgres import PASSWORD, PostgresServer, sql
from tests.support.postgres_program import postgres_programs

OPENED = "GATEWAY_ADDRESS=0.0.0.0\n"
API_KEY = f"RG_API_KEY=team:{KEY}\n"
METRICS_KEY = "RG_METRICS_KEY=watch\n"


def documented(pattern):
    return shlex.split(re.search(pattern, (ROOT / "docs/operations.md").read_text())[1])


@pytest.mark.parametrize("dotenv", [None, OPENED + API_KEY + METRICS_KEY + "RG_WORKERS=2"], ids=["bare", "opened"])
async def test_a_chain_outlives_a_crash_of_redis_and_of_the_gateway(image, engine, tmp_path, dotenv):
    gateway, redis = compose_services(tmp_path, image, engine, dotenv)
    client = gateway.client
    with gateway.up():
        with redis.up():
            await wait_for_status(client, "/ready")
            last = await client.create(input="two", **after(await client.create(input="one")))
        assert (redis.healthy(), gateway.healthy()) == (False, True)
        await client.refused(503, input="lost", **after(last))
        with redis.up():
            await wait_for_status(client, "/ready")
            last = await client.create(input="three", **after(last))
    assert not gateway.healthy()
    with redis.up(), gateway.up():
        await wait_for_status(client, "/ready")
        assert await remembered(client, last) == ["one", "two", "three"]


def test_redis_is_bounded_and_never_evicts(image, engine, tmp_path):
    _, redis = compose_services(tmp_path, image, engine)
    with redis.up():
        assert redis.exec("redis-cli", "config", "get", "maxmemory-policy").split()[1] == "noeviction"
        assert int(redis.exec("redis-cli", "config", "get", "maxmemory").split()[1]) == 1024**3


def test_an_opened_port_needs_an_api_key(image, engine, tmp_path):
    gateway, _ = compose_services(tmp_path, image, engine, OPENED + METRICS_KEY)
    result = subprocess.run(gateway.command, env=gateway.env, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "--api-key" in result.stderr


@pytest.mark.parametrize("dotenv", [None, OPENED + API_KEY, METRICS_KEY], ids=["bare", "opened", "own key"])
async def test_only_the_key_in_the_shared_volume_opens_the_metrics(image, engine, tmp_path, dotenv):
    (key_file := image.root / "run/metrics/key").unlink(missing_ok=True)
    gateway, redis = compose_services(tmp_path, image, engine, dotenv)
    with redis.up(), gateway.up():
        key = key_file.read_text()
        assert key == "watch" if dotenv == METRICS_KEY else len(key) == 48
        assert (await gateway.client.get("/metrics")).status_code == 401
        # `docker compose run gateway` must not replace the key of the gateway that is serving.
        assert succeeds([*gateway.command, "--help"], env=gateway.env) and key_file.read_text() == key
        scraped = await gateway.client.with_key(key).get("/metrics", headers={"host": "gateway:8088"})
        assert "rg_engine_up{" in scraped.text


async def test_the_documented_backup_restores(image, engine, tmp_path):
    gateway, redis = compose_services(tmp_path, image, engine)
    client = gateway.client
    with redis.up(), gateway.up():
        await wait_for_status(client, "/ready")
        kept = await client.create(input="before")
        redis.exec(*documented(r"docker compose exec redis (.*)"))
        lost = await client.create(input="after", **after(kept))
    backup = (redis.volume / "backup.rdb").read_bytes()
    assert succeeds(documented(r"--user redis redis (.*) < backup.rdb"), input=backup, cwd=redis.volume)
    with redis.up(), gateway.up():
        await wait_for_status(client, "/ready")
        assert await remembered(client, kept) == ["before"]
        assert (await client.refused(input="more", **after(lost)))["code"] == "previous_response_not_found"


async def test_the_documented_move_to_postgres_and_its_backup_restore(image, engine, tmp_path):
    old, redis = compose_services(tmp_path, image, engine)
    with redis.up(), PostgresServer() as postgres:
        sql(postgres.url, "CREATE DATABASE gateway")
        url = postgres.url.removesuffix("postgres") + "gateway"
        env = old.env | {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGPASSWORD": PASSWORD}

        def in_container(command, **options):
            program = postgres_programs() / command[0]
            return subprocess.run(
                [program, *command[1:]], env=env, check=True, stdout=subprocess.PIPE, **options
            ).stdout

        in_container(resolve(tmp_path, "postgres")["services"]["postgres"]["healthcheck"]["test"][1:])
        with old.up():
            await wait_for_status(old.client, "/ready")
            kept = await old.client.create(input="on Redis")
        *migrate, _ = documented(r"docker compose --profile postgres run --rm gateway (.*)")
        assert succeeds([*old.command, *migrate, url], env=old.env)

        (folder := tmp_path / "new").mkdir()
        new = Gateway(folder, image, {"RG_UPSTREAM": engine.url, "RG_STORE": url})
        with new.up():
            await wait_for_status(new.client, "/ready")
            backup = in_container(documented(r"exec -T postgres (.*) > backup.dump"))
            lost = await new.client.create(input="after", **after(kept))
        in_container(documented(r"exec -T postgres (.*) < backup.dump"), input=backup)
        with new.up():
            await wait_for_status(new.client, "/ready")
            assert await remembered(new.client, kept) == ["on Redis"]
            assert (await new.client.refused(input="more", **after(lost)))["code"] == "previous_response_not_found"


async def test_the_image_alone_stores_in_its_data_folder(image, engine, tmp_path):
    gateway = Gateway(tmp_path, image, {"RG_UPSTREAM": engine.url})
    with gateway.up():
        await wait_for_status(gateway.client, "/ready")
        assert await remembered(gateway.client, await gateway.client.create(input="one")) == ["one"]
    assert list((image.root / "data").rglob("store.db"))
