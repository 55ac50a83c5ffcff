"""Whatever a client sends, it gets an answer or a refusal that is its own fault, and what was stored stays usable."""

import gzip
import json
import zlib
from urllib.parse import quote

from compression import zstd
from websockets.asyncio.client import connect

from proxy.edge.passthrough.relay import ROUTES
from proxy.edge.routes import STANDALONE
from tests.fuzz.engine import Bytes
from tests.fuzz.mutation import BYTES, NUMBERS, TEXTS
from tests.fuzz.promises import answer_in, check_error, check_usable, listed, response_from, strict_json
from tests.support.client import KEY, user
from tests.support.shapes import TERMINAL

CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress, "br": bytes, "": bytes}
HEADERS = """
    accept access-control-request-headers anthropic-beta anthropic-version authorization content-encoding content-type
    cookie origin traceparent tracestate x-api-key x-client-request-id x-request-id
    """.split()  # noqa: SIM905
QUERY = {"stream": "true", "starting_after": "0", "limit": "2", "order": "asc", "after": "msg_1", "include[]": "x"}


async def test_create(fuzzed_gateway, corpus, run_fuzz_cases):
    async def case(rng, shown):
        shown.append(body := rng.encoded(corpus.request(rng)))
        if response := answer_in(await fuzzed_gateway.post("/v1/responses", content=body)):
            await check_usable(fuzzed_gateway, response)

    await run_fuzz_cases(fuzzed_gateway, 200, case)


async def test_compact_and_count(fuzzed_gateway, corpus, run_fuzz_cases):
    async def case(rng, shown):
        shown += rng.choice(("compact", "input_tokens")), rng.encoded(corpus.request(rng))
        answer = answer_in(await fuzzed_gateway.post(f"/v1/responses/{shown[0]}", content=shown[1]))
        if answer and shown[0] == "compact":
            await fuzzed_gateway.create(input=[*answer["output"], user("and then?")])

    await run_fuzz_cases(fuzzed_gateway, 60, case)


async def test_conversations(fuzzed_gateway, corpus, run_fuzz_cases):
    async def case(rng, shown):
        async def post(path, document):
            shown.append((path, body := rng.encoded(document)))
            return answer_in(await fuzzed_gateway.post(path, content=body))

        def contents():
            return rng.mutated({"items": corpus.items(rng), "metadata": {"k": "v"}})

        conversation = await post("/v1/conversations", contents()) or await fuzzed_gateway.ok(
            "POST", "/v1/conversations"
        )
        path = f"/v1/conversations/{conversation['id']}"
        await post(path + rng.choice(("", "/items")), contents())
        await post("/v1/responses", corpus.request(rng, conversation={"id": conversation["id"]}, background=False))
        for item in rng.some(await listed(fuzzed_gateway, f"{path}/items"), 1):
            shown.append(item_path := f"{path}/items/{quote(item['id'], safe='').replace('.', '%2E')}")
            assert await fuzzed_gateway.ok("GET", item_path) == item
            await fuzzed_gateway.ok("DELETE", item_path)
        answer_in(await fuzzed_gateway.ask(input="and then?", conversation=conversation["id"]))
        await fuzzed_gateway.ok("DELETE", path)

    await run_fuzz_cases(fuzzed_gateway, 30, case)


async def test_websocket_frames(fuzzed_gateway, corpus, run_fuzz_cases):
    async def case(rng, shown):
        address = fuzzed_gateway.url.replace("http", "ws") + "/v1/responses"
        async with connect(address, additional_headers={"x-api-key": KEY}, proxy=None, max_size=None) as socket:
            more = {}
            for _ in range(2):
                kind = rng.choice(["response.create"] * 9 + ["response.steer"])
                shown.append(frame := rng.encoded(corpus.request(rng, type=kind, stream_id="lane", **more)))
                await socket.send(frame, text=frame.isascii() and rng.chance(0.8))
                if response := await _websocket_answer(socket):
                    more = {"previous_response_id": response["id"], "store": response["store"]}
                    await check_usable(fuzzed_gateway, response)
            await socket.send(json.dumps({"type": "response.create", "model": "m", "input": "still there?"}))
            assert (await _websocket_answer(socket))["status"] == "completed"

    await run_fuzz_cases(fuzzed_gateway, 30, case)


async def _websocket_answer(socket):
    events = [strict_json(await socket.recv())]
    if events[0]["type"] in ("error", "response.steer.failed"):
        return check_error(events[0]["error"])
    while events[-1]["type"] not in TERMINAL:
        events.append(strict_json(await socket.recv()))
    return response_from(events)


async def test_paths_queries_and_headers(fuzzed_gateway, raw_engine, run_fuzz_cases):
    async def case(rng, shown):
        template = rng.choice(list(dict.fromkeys(route.path for route in STANDALONE)))
        methods = [route.method for route in STANDALONE if route.path == template and route.method != "WEBSOCKET"]
        method = rng.choice(methods * 8 + ["GET", "POST", "PUT", "DELETE", "OPTIONS", "HEAD", "PATCH"])
        names = await _names(fuzzed_gateway, template, rng)
        names = {key: _escaped(rng.text(name) if rng.chance(0.3) else name) for key, name in names.items()}
        query = "&".join(f"{key}={_query_value(rng, QUERY[key])}" for key in rng.some(list(QUERY), 3))
        coding, body = rng.choice(list(CODINGS)), b'{"model":"m","input":"hi","items":[],"metadata":{}}'
        body = CODINGS[coding](body)
        headers = {"content-encoding": coding} | {name: _header_value(rng) for name in rng.some(HEADERS, 2)}
        shown += method, template.replace(":path", "").format(**names) + f"?{query}", headers
        shown.append(body := rng.damaged(body) if rng.chance(0.3) else body)
        with raw_engine.sending({path: Bytes([b"{}"]) for path in ROUTES if path == template}):
            reply = await fuzzed_gateway.request(*shown[:2], headers=headers, content=body)
        assert reply.status_code < 500, reply.text
        if reply.status_code >= 400 and method != "HEAD":
            check_error(reply.json()["error"])

    await run_fuzz_cases(fuzzed_gateway, 150, case)


async def _names(gateway, template, rng):
    if "/responses/{" in template:
        return {"id": (await gateway.create(input="hi", background=rng.chance(0.5)))["id"]}
    if template.startswith("/v1/conversations/{"):
        made = await gateway.ok("POST", "/v1/conversations", json={"items": [user("hi") | {"id": "msg_1"}]})
        return {"id": made["id"], "item": "msg_1"}
    return {"model": "m"}


def _escaped(text):
    return quote(text.encode(errors="surrogatepass"), safe="").replace(".", "%2E")


def _query_value(rng, usual):
    return rng.choice((usual, usual, _escaped(rng.text(usual)), str(rng.choice(NUMBERS)), "%", "%ff%00", "[a]|^{}"))


def _header_value(rng):
    value = rng.choice((b"Bearer ", b"multipart/", b"00-", b"", b"")) + rng.choice(BYTES)
    value += rng.choice(TEXTS).encode(errors="surrogatepass")
    return bytes(byte for byte in value if byte >= 32 and byte != 127).strip()


async def test_passthrough(fuzzed_gateway, raw_engine, run_fuzz_cases):
    chat = {"model": "m", "messages": [user("hi")], "prompt": "hi", "stream": True, "stream_options": {}}
    chat |= {"prompt_cache_key": "k", "cache_salt": "s", "priority": 0}
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'

    async def case(rng, shown):
        path = rng.choice(list(ROUTES))
        is_form = ROUTES[path].form
        shown += path, rng.damaged(form * rng.randint(1, 2)) if is_form else rng.encoded(rng.mutated(chat))
        headers = {"content-type": "multipart/form-data; boundary=b" if is_form else "application/json"}
        with raw_engine.sending({path: Bytes([b'{"passed":true}'])}):
            assert answer_in(await fuzzed_gateway.post(path, content=shown[1], headers=headers)) in (
                None,
                {"passed": True},
            )

    await run_fuzz_cases(fuzzed_gateway, 100, case)
