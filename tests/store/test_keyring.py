"""The secrets behind `encrypted_content`."""

import asyncio
import base64

from proxy.store.keyring import Keyring
from tests.support import raw_store
from tests.support.client import user
from tests.support.engine import Answer, thought

OLD, NEW = "an old secret of some length", "a new secret of some length"


def keyring(backend, *secrets):
    ring = Keyring(backend)
    ring.use_secrets(secrets)
    return ring


async def compacted(gateway, engine):
    engine.will(Answer(["The summary."]))
    history = [user("a"), {"role": "assistant", "content": "b"}]
    return (await gateway.ok("POST", "/v1/responses/compact", json={"model": "m", "input": history}))["output"]


async def test_replicas_that_start_together_agree_on_one_secret(backend):
    rings = [keyring(backend) for _ in range(8)]
    assert rings[0].seal("tenant", "reasoning", b"text") is None
    await asyncio.gather(*(ring.sync() for ring in rings))
    blob = rings[0].seal("tenant", "reasoning", b"text")
    assert {(ring.current, ring.open("tenant", "reasoning", blob)) for ring in rings} == {(rings[0].current, b"text")}


def test_a_blob_opens_only_unchanged_for_its_tenant_and_purpose():
    ring = keyring(None, OLD)
    blob = ring.seal("tenant", "reasoning", b"plain text")
    head, _, body = blob.rpartition(".")
    sealed = base64.b64decode(body)
    assert (b"plain" in sealed, blob == ring.seal("tenant", "reasoning", b"plain text")) == (False, False)
    assert ring.open("other", "reasoning", blob) is ring.open("tenant", "compaction", blob) is None
    flipped = [sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :] for at in range(len(sealed))]
    changed = [f"{head}.{base64.b64encode(each).decode()}" for each in flipped]
    for wrong in (*changed, *(blob[:end] for end in range(len(blob))), f"{head}.é"):
        assert ring.open("tenant", "reasoning", wrong) is None


async def test_an_operators_secrets_rotate_and_never_enter_the_store(backend):
    before, during, afterwards = keyring(backend, OLD), keyring(backend, NEW, OLD), keyring(backend, NEW)
    await during.sync()
    old, new = (ring.seal("t", "p", b"text") for ring in (before, during))
    assert [ring.open("t", "p", blob) for ring in (during, afterwards) for blob in (old, new)] == [
        b"text",
        b"text",
        None,
        b"text",
    ]
    assert await backend.read([("secrets", name) for name in ("current", before.current, during.current)]) == [None] * 3


async def test_a_secret_that_the_store_lost_is_written_back(start_asgi_gateway, backend, engine, store_url):
    veteran = await start_asgi_gateway()
    items = await compacted(veteran, engine)
    raw_store.lose(store_url, tree="secrets")
    await keyring(backend).sync()  # A newcomer gets there first, with a secret of its own.
    await veteran.ok("GET", "/ready")
    await veteran.store.keyring.sync()
    for gateway in (await start_asgi_gateway(), await start_asgi_gateway(secret=[NEW])):
        await gateway.create(input=[*items, user("c")])
        assert "The summary." in engine.said[0][1]


async def test_reasoning_opens_on_another_replica_and_otherwise_falls_back_to_its_text(start_asgi_gateway, engine):
    engine.will(Answer([thought("sealed"), "ok"]))
    reasoning, message = (await (await start_asgi_gateway(secret=[OLD])).create(input="a", store=False))["output"]
    readable = {"content": None, "summary": [{"type": "summary_text", "text": "readable"}]}
    for secret, text in ((OLD, "sealed"), (NEW, "readable")):
        await (await start_asgi_gateway(secret=[secret])).create(
            input=[user("a"), reasoning | readable, message, user("b")]
        )
        assert engine.last["messages"][1]["reasoning"] == text


async def test_a_compaction_that_cannot_be_opened_is_a_400_or_a_503_while_the_store_is_away(start_asgi_gateway, engine):
    gateway = await start_asgi_gateway()
    items = [*await compacted(gateway, engine), user("c")]
    gateway.headers["authorization"] = "Bearer other-key"
    assert (await gateway.refused(input=items))["code"] == "invalid_encrypted_content"
    cut_off = await start_asgi_gateway(store="sqlite:////dev/null/store.db")
    assert (await cut_off.refused(503, input=items, store=False))["code"] == "store_unavailable"
    engine.will(Answer([thought("Hm."), "ok"]))
    assert "encrypted_content" not in (await cut_off.create(input="a", store=False))["output"][0]
