"""Uploads: the model is read from its field alone, and the rest reaches the engine as it came."""

import random

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from proxy.edge.passthrough import multipart
from tests.support.client import KEY
from tests.translation.pure import calls_made

PATH = "/v1/audio/transcriptions"
TYPE = b"multipart/form-data; boundary=b"
DECOY = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nsecret\r\n'


def part(parameters, content, *headers):
    return b"\r\n".join([b"--b", b"Content-Disposition: form-data; " + parameters, *headers, b"", content, b""])


def form(*parts):
    return b"".join(parts) + b"--b--\r\n"


def field(value):
    return part(b'name="model"', value)


def upload(content):
    return part(b'name="file"; filename="a.wav"', content, b"Content-Type: audio/wav")


def post(gateway, body, content_type=TYPE):
    return gateway.post(PATH, content=body, headers={"content-type": content_type})


@pytest.fixture
def received(engine):
    forms = []
    engine.routes[PATH] = lambda body: forms.append(body) or {"text": "a"}
    return forms


async def test_a_model_inside_the_file_is_not_the_model(gateway, received):
    body = form(upload(DECOY + b"\r\ncontent-disposition:;name=model" * 20_000), field(b"m"))
    assert (await post(gateway, body)).status_code == 200
    assert received == [body]


async def test_an_alias_changes_the_field_and_nothing_else(serve_gateway, engine, received):
    gateway = await serve_gateway(engine, alias={"whisper-*": "m"})
    sound = DECOY + random.randbytes(200_000)
    assert (await post(gateway, form(field(b"whisper-1"), upload(sound), part(b'name="x"', b"")))).status_code == 200
    delimiter = received[0].partition(b"\r\n")[0]
    assert received[0].replace(delimiter, b"--b") == form(field(b"m"), upload(sound), part(b'name="x"', b""))


async def test_an_engine_with_a_real_parser_reads_a_rewritten_form(serve_gateway, serve_app):
    async def transcribe(request):
        async with request.form() as fields:
            return JSONResponse([fields["model"], fields["file"].filename, (await fields["file"].read()).decode()])

    routes = [Route(PATH, transcribe, methods=["POST"]), Route("/v1/models", JSONResponse({"data": [{"id": "m"}]}))]
    gateway = await serve_gateway((await serve_app(Starlette(routes=routes))).url, alias={"whisper-1": "m"})
    reply = await gateway.ok("POST", PATH, data={"model": "whisper-1"}, files={"file": ("é.wav", DECOY)})
    assert reply == ["m", "é.wav", DECOY.decode()]


@pytest.mark.parametrize(
    "body",
    [
        form(field(b"m"), field(b"secret")),
        form(upload(b"a")),
        form(field(b"m")) + form(field(b"secret")),
        b"a\n" + field(b"secret").replace(b"\r\n", b"\n") + b"\r\n" + form(field(b"m")),
        form(field(b"m"), part(b"name=x; name*=utf-8''model", b"secret")),
        form(field(b"m"), part(b'name="model"; name="x"', b"secret")),
        form(field(b"m"), part(b'name="x"; filename="a\\"; name=\\"model"', b"secret")),
        form(field(b"m"), part(b'name="model"', b"secret", b'Content-Disposition: form-data; name="x"')),
        form(field(b"m"), part(b'name="x"', b"secret", b'A: b\nContent-Disposition: form-data; name="model"')),
    ],
    ids=["twice", "none", "epilogue", "preamble", "extended", "two names", "quoted", "two headers", "line feed"],
)
async def test_no_reading_of_a_form_escapes_a_tenants_models(serve_gateway, engine, received, body):
    gateway = await serve_gateway(engine, tenant={"team": {"keys": [KEY], "models": ["m"]}})
    assert (await post(gateway, body)).status_code == (200 if received else 400)
    for sent in received:
        assert (sent.count(b'"model'), sent.count(b"'model"), sent.count(b'"model"\r\n\r\nm\r\n')) == (1, 0, 1)


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (form(field(b"m")), b"multipart/form-data"),
        (form(field(b"m")), TYPE + b"b" * 1000),
        (field(b"m"), TYPE),
        (form(field(b"m" * 2000)), TYPE),
        (form(*[field(b"m")] * (multipart.MAX_PARTS + 1)), TYPE),
        (form(part(b"name=" + b"x" * multipart.MAX_PART_HEADER, b"")), TYPE),
        (form(part(b"name=x", b"", *[b"A: b"] * multipart.MAX_PART_HEADERS)), TYPE),
    ],
    ids=["no boundary", "long boundary", "cut off", "long model", "many parts", "long header", "many headers"],
)
async def test_a_form_that_is_broken_or_past_a_limit_is_a_400(gateway, received, body, content_type):
    assert ((await post(gateway, body, content_type)).status_code, received) == (400, [])


async def test_content_is_whole_wherever_a_slice_ends(monkeypatch):
    sound = b"\r\n--\r\n--bx\r\n--b-x\r\n--b\rx\r"
    for size in range(1, 40):
        monkeypatch.setattr(multipart, "_SLICE", size)
        file, model = await multipart.read_form(form(upload(sound), field(b"m")), TYPE)
        assert (file.filename, b"".join(file.content), b"".join(model.content)) == (b"a.wav", sound, b"m")


@pytest.mark.parametrize("unit", [b"\r\ncontent-disposition:;name=model", b"\r\n--bx", b"\r\n--b\r", b"\r\n", b"-"])
def test_a_file_is_read_in_slices_with_no_step_for_each_byte(unit):
    def pauses():
        reading = multipart.read_form(body, TYPE)
        assert sum(1 for _ in reading.__await__()) > 10

    body = form(upload(unit * (1_000_000 // len(unit)) + b"x"))
    assert calls_made(pauses) < 2000
