"""The estimate of a body's memory is at least what serving it takes, and is not wild for ordinary bodies."""

import json
import random
import sys

import pytest

from proxy.bounds import footprint
from proxy.settings import MIB
from proxy.wire.codec import split_object
from tests.support.api_calls import incompressible_text
from tests.support.client import assistant, function_call, function_output, user

SIZE = 8 * MIB


def text(size=SIZE):
    return incompressible_text(0, size)


def image():
    return {"type": "input_image", "image_url": f"data:image/png;base64,{text()}"}


def function(**fields):
    return {"input": "a", "tools": [{"type": "function", "name": "f", **fields}], "stream": True}


BODIES = {
    "text": lambda: {"input": text()},
    "text with an emoji": lambda: {"input": text() + "😀"},
    "an image": lambda: {"input": [user([image(), {"text": "😀"}])]},
    "instructions": lambda: {"input": "a", "instructions": text(), "stream": True, "background": True},
    "a description": lambda: function(description=text()),
    "empty arrays": lambda: {"input": "a", "logit_bias": [[]] * 600_000},
    "small objects": lambda: function(parameters={"x": [{"a": 1}] * 250_000}),
    "tiny parts": lambda: {"input": [user([{"text": "ab"}] * 150_000)]},
    "text with a dash": lambda: {"input": text() + "—"},
    "broken arguments": lambda: {"input": [function_call("c", arguments="[[]]," * 1_500_000), function_output("c")]},
}


def encoded(body, **options):
    return json.dumps({"model": "m", **body}, separators=(",", ":"), **options).encode()


async def estimate(body):
    members = split_object(body)
    return (
        footprint.for_bytes(len(body)) + await footprint.for_parsing(body) + footprint.for_members(members, len(body))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", BODIES)
async def test_the_estimate_covers_the_real_peak(start_gateway, shared_redis, kind):
    gateway, body = start_gateway(store=shared_redis.url), encoded(BODIES[kind](), ensure_ascii=False)
    await gateway.create(input="a")
    before = gateway.server.peak_memory()
    assert (await gateway.post("/v1/responses", content=body)).status_code == 200
    assert gateway.server.peak_memory() - before < await estimate(body) + 12 * MIB


@pytest.mark.parametrize(
    "body",
    [
        {"input": "1,2,[3],{4}\n" * 200_000},
        {"input": json.dumps([{"a": ["b\\"]}] * 100_000)},
        {"input": [user([image(), {"text": "中文 😀"}])]},
        {"input": [turn(text(2000)) for _ in range(500) for turn in (user, assistant)]},
    ],
    ids=["a table", "JSON as text", "an image beside wide text", "a long replay"],
)
async def test_ordinary_large_bodies_are_not_taken_for_costly_ones(body):
    assert await estimate(sent := encoded(body)) < 9 * len(sent)


@pytest.mark.parametrize("seed", range(30))
async def test_values_are_counted_exactly_wherever_a_block_ends(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(footprint, "_BLOCK", chance.randrange(1, 20))
    strings = ["".join(chance.choices('\\\\"",[{ a\n', k=chance.randrange(12))) for _ in range(40)]
    body, bare = (encoded({"input": [{"k": [each]} for each in texts]}) for texts in (strings, [""] * 40))
    assert await footprint.for_parsing(body) == footprint.for_values(bare)
