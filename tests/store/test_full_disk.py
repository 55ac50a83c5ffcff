"""A SQLite store with no room left deletes, expires, starts, says so at `/ready`, and heals with no restart."""

import asyncio
import contextlib
import random
import resource
import subprocess

import pytest

from proxy.store.backend import Put, Renew, StoreError, Transaction, now_ms
from proxy.store.store import open_backend
from tests.support import raw_store
from tests.support.client import user
from tests.support.polling import create_when_accepted, wait_for_status
from tests.support.processes import until

SIZE = 6 * 1024 * 1024


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["disk", "file size"])
def start_cramped(request, start_gateway, tmp_path):
    """Starts a gateway whose store has `SIZE` bytes, by its disk or by a limit on the size of files."""
    url = f"sqlite:///{request.getfixturevalue('small_disk') if request.param == 'disk' else tmp_path}/store.db"

    def start(*flags, **options):
        gateway = start_gateway(*flags, store=url, **options)
        if request.param == "file size":
            if not hasattr(resource, "prlimit"):
                pytest.skip("this system cannot limit another process")
            resource.prlimit(gateway.server.process.pid, resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
        gateway.store_url = url
        return gateway

    return start


def noise(size):
    return random.randbytes(size).hex()


async def fill(gateway):
    """Stores ever smaller turns until even a small one is refused. Returns those that were stored."""
    stored = []
    for size in (500_000, 100_000, 10_000):
        while (reply := await gateway.ask(input=noise(size))).status_code == 200:
            stored.append(reply.json())
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_full")
    return stored


def use_up(folder):
    """Takes whatever is free, as another program might."""
    with (folder / "other").open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))


async def test_a_full_store_deletes_and_heals(start_cramped):
    gateway = start_cramped()
    secret = await gateway.create(input="to-be-erased")
    conversation = await gateway.ok("POST", "/v1/conversations", json={"items": [user("a"), user("b")]})
    stored = await fill(gateway)
    ready = await gateway.get("/ready")
    assert (ready.status_code, ready.json()["error"]["code"]) == (503, "store_full")
    assert (await gateway.refused(503, input=noise(100_000), background=True))["code"] == "store_full"
    await gateway.create(input="a", store=False)
    assert await gateway.retrieve(secret) == secret
    await gateway.ok("DELETE", f"/v1/responses/{secret['id']}")
    assert b"to-be-erased" not in raw_store.file_bytes(gateway.store_url)
    await gateway.ok("DELETE", f"/v1/conversations/{conversation['id']}")
    for response in stored[:2]:
        await gateway.ok("DELETE", f"/v1/responses/{response['id']}")
    await wait_for_status(gateway, "/ready", 200)
    await gateway.create(input=noise(100_000))


async def test_a_full_store_expires_and_heals(start_cramped):
    gateway = start_cramped("--retention", 4)
    await fill(gateway)
    await until(lambda: not raw_store.contents(gateway.store_url))
    await wait_for_status(gateway, "/ready", 200)
    await gateway.create(input=noise(500_000))


@pytest.mark.parametrize("stop", ["kill", "terminate"])
async def test_a_gateway_starts_and_deletes_on_a_disk_that_another_program_filled(small_disk, start_gateway, stop):
    url = f"sqlite:///{small_disk}/store.db"
    gateway = start_gateway(store=url)
    stored = [await gateway.create(input=noise(size)) for size in (1_200_000, *[1000] * 9)]
    use_up(small_disk)
    getattr(gateway.server.process, stop)()
    gateway.server.process.wait()
    use_up(small_disk)
    gateway = start_gateway("--workers", 2, store=url, ready=False)
    assert await gateway.retrieve(stored[0]) == stored[0]
    await fill(gateway)
    use_up(small_disk)
    await asyncio.gather(*(gateway.ok("DELETE", f"/v1/responses/{response['id']}") for response in stored))
    (small_disk / "other").unlink()
    await wait_for_status(gateway, "/ready", 200)
    await gateway.create(input=noise(500_000))


async def test_a_new_store_waits_for_room(small_disk, start_gateway):
    use_up(small_disk)
    gateway = start_gateway(store=f"sqlite:///{small_disk}/store.db", ready=False)
    assert (await gateway.refused(503, input="a"))["code"] == "store_full"
    assert (await gateway.get("/ready")).status_code == 503
    (small_disk / "other").unlink()
    await create_when_accepted(gateway, input="a")


async def test_many_small_rows_expire_from_a_disk_with_nothing_free(small_disk):
    url = f"sqlite:///{small_disk}/store.db"
    async with contextlib.aclosing(open_backend(url)) as backend:
        rows = ([Put(noise(8), data=bytes(1000))] for _ in range(1500))
        await backend.apply("t", Transaction([write for (put,) in rows for write in (put, Renew(put.key, 1))]))
        await backend._checkpoint()
        use_up(small_disk)
        await backend.sweep()
        assert not raw_store.contents(url)
        assert not (await backend.usage()).is_full


async def test_what_may_be_written_when_full_cannot_use_up_the_reserve(small_disk):
    async with contextlib.aclosing(open_backend(f"sqlite:///{small_disk}/store.db")) as backend:

        def put(key, size, **options):
            writes = [Put(key, data=bytes(size)), Renew(key, now_ms() + 60_000)]
            return backend.apply("t", Transaction(writes, **options))

        await put("large", 500_000)
        use_up(small_disk)
        with pytest.raises(StoreError):
            while True:
                await put(noise(8), 20_000, even_when_full=True)
        assert await put("large", 0, even_when_full=True)
