"""A container's own command, variables and health check, as a local process. Only its address and port change."""

import os
import subprocess
from contextlib import contextmanager

from tests.deploy.compose import resolve
from tests.support.client import Client
from tests.support.processes import Server, free_port, until, wait_for


def succeeds(command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


class Container:
    def __init__(self, volume, port, command, env, healthcheck):
        self.volume, self.port, self.command, self.healthcheck = volume, port, command, healthcheck
        self.env = os.environ | env
        self.url = f"http://127.0.0.1:{port}"
        volume.mkdir()

    @contextmanager
    def up(self):
        """Healthy inside the block, and killed without warning at its end."""
        with Server(self.command, self.port, self.volume, self.env) as server:
            wait_for(self.healthy)
            yield server

    def healthy(self):
        return succeeds(self.healthcheck, env=self.env)


class Redis(Container):
    def __init__(self, folder, command, healthcheck, env=None):
        self.port = free_port()
        command = [*command, "--bind", "127.0.0.1", "--port", self.port]
        super().__init__(folder / "redis", self.port, command, env or {}, self._aimed(healthcheck))

    @contextmanager
    def up(self):
        """With `appendfsync everysec`, Redis holds a write back while it syncs an earlier one. The kill waits."""
        with super().up() as server:
            yield server
            wait_for(lambda: "aof_buffer_length:0" in self.exec("redis-cli", "info", "persistence"))

    def exec(self, *redis_cli):
        return subprocess.check_output(self._aimed(redis_cli), text=True, cwd=self.volume, env=self.env)

    def _aimed(self, redis_cli):
        return [redis_cli[0], "-p", str(self.port), *redis_cli[1:]]


class Gateway(Container):
    def __init__(self, folder, image, env, entrypoint=None):
        port = free_port()
        env = image.env | env | {"RG_HOST": "127.0.0.1", "RG_PORT": str(port)}
        super().__init__(folder / "gateway", port, entrypoint or image.entrypoint, env, image.healthcheck)
        self.client = Client(self.url)


def compose_services(folder, image, engine, dotenv=None):
    services = resolve(folder, dotenv=dotenv)["services"]
    redis = Redis(folder, services["redis"]["command"], services["redis"]["healthcheck"]["test"][1:])
    addresses = {"redis:6379": f"127.0.0.1:{redis.port}", "http://host.docker.internal:8000": engine.url}
    gateway = services["gateway"]
    return Gateway(folder, image, readdress(gateway["environment"], addresses), gateway["entrypoint"]), redis


def readdress(env, addresses):
    for old, new in addresses.items():
        assert any(old in value for value in env.values()), f"nothing names {old}"
        env = {name: value.replace(old, new) for name, value in env.items()}
    return env


async def wait_for_status(client, path, status=200):
    async def answers():
        return (await client.get(path)).status_code == status

    await until(answers)


async def remembered(client, response):
    """What the user said in the chain that ends at `response`, as the engine hears it on one more turn."""
    turn = await client.create(input="more", previous_response_id=response["id"], enable_response_messages=True)
    return [message["content"] for message in turn["input_messages"][:-1] if message["role"] == "user"]
