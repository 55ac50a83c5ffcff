"""`responses-gateway admin`."""

import asyncio
import csv
import io
import json
import os
import subprocess
import sys

import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from proxy.cli import admin, admin_client
from proxy.settings import SettingsError
from tests.admin.operator import ADMIN_KEY, ids_of, on_one_store
from tests.support.conversations import Conversation
from tests.support.processes import free_port

HOSTILE = ["=1+1", " @SUM(A1)", "-2", "\t+3", 'a;=1,"b"', "\x1b[2J\x9b\u202e", "two\nlines", "日本語", "e\u0301"]


@pytest.fixture
def run(capsys):
    """Runs a subcommand against a server. Returns its exit status, its output and its errors."""

    async def run(server, *words, key=ADMIN_KEY):
        status = await asyncio.to_thread(admin.main, [*words, "--url", server.url, "--admin-key", key])
        return status, *capsys.readouterr()

    return run


@on_one_store
async def test_lists_page_by_themselves(gateway, run, monkeypatch):
    monkeypatch.setattr(admin_client, "_PAGE", 2)
    assert json.loads((await run(gateway, "responses", "--format", "json"))[1]) == []
    talk = await Conversation.start(gateway)
    made = ids_of(*[await gateway.create(input="a", user=name, conversation=talk.id) for name in "abcab"])[::-1]
    for flags, expected in (((), made), (("--limit", "3"), made[:3]), (("--user", "b"), [made[0], made[3]])):
        assert ids_of(*json.loads((await run(gateway, "responses", "--format", "json", *flags))[1])) == expected
    heading, row = (await run(gateway, "conversations"))[1].splitlines()
    assert row.startswith(talk.id) and row.index("a, b, c") == heading.index("users")


@on_one_store
async def test_a_name_is_only_text_in_every_format(gateway, run):
    for name in HOSTILE:
        await gateway.create(input="a", user=name)
    printed = {}
    for command in ("responses", "usage", "export"):
        for form in ("table", "csv", "json"):
            _, printed[command, form], _ = await run(gateway, command, "--tenant", "team", "--format", form)
            assert printed[command, form].replace("\n", "").isprintable()
        names = {row["user"] for row in csv.DictReader(io.StringIO(printed[command, "csv"]))}
        assert names >= {"'=1+1", "' @SUM(A1)", "'-2", "\\t+3", 'a;=1,"b"', "日本語"} and len(names) == len(HOSTILE)
    assert {row["user"] for row in json.loads(printed["usage", "json"])} == set(HOSTILE)
    assert {json.loads(line)["user"] for line in printed["export", "json"].splitlines()} == set(HOSTILE)
    lines = printed["responses", "table"].replace("日本語", "sixsix").replace("\u0301", "").splitlines()
    assert len(lines) == len(HOSTILE) + 1 and len(set(map(len, lines))) == 1


@on_one_store
async def test_an_erasure_has_to_be_confirmed(gateway, run, monkeypatch):
    await gateway.create(input="a", user="ada")
    words = ("erase", "--tenant", "team", "--user", "ada")
    with pytest.raises(SettingsError, match="--yes"):
        await run(gateway, *words)
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("\nyes\n"))
    typed.isatty = lambda: True
    assert (await run(gateway, *words))[0] == 1 and await gateway.admin.ids()
    status, printed, _ = await run(gateway, *words, "--format", "json")
    assert (status, json.loads(printed)[0]["responses"]) == (0, 1)
    status, printed, errors = await run(gateway, *words, "--user", "bo", "--yes")
    assert (status, printed) == (1, "") and "more than once" in errors


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["erase", "--tenant", "team", "--user", "", "--yes"], "--user is empty"),
        (["erase", "--tenant", "team", "--usr", "ada", "--yes"], "no flag --usr"),
        (["erase", "--yes", "--admin-key", "k"], "whom"),
        (["responses", "--limit", "some"], "whole number"),
        (["usage"], "RG_ADMIN_KEY"),
        (["usage", "--admin-key", "hunter 2"], "--admin-key"),
        (["usage", "--admin-key", "k", "--url", "127.0.0.1"], "--url"),
        ([], "COMMAND"),
    ],
)
def test_a_mistake_says_what_to_do(words, advice, monkeypatch):
    monkeypatch.setenv("RG_PORT", str(free_port()))
    with pytest.raises(SettingsError, match=advice):
        admin.main(words)


async def test_it_waits_when_told_to_and_says_what_is_not_complete(serve_app, run):
    async def cut_off(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"x-unattributed-records", b"7")]})
        await send({"type": "http.response.body", "body": b"{}\n", "more_body": True})

    busy = JSONResponse({"error": {"message": "Indexing."}}, 503, {"retry-after": "1"})
    page = JSONResponse({"data": [], "has_more": False, "indexing": True})
    replies = [busy, page, busy, cut_off, PlainTextResponse("a page"), PlainTextResponse("a page", 404)]

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await replies.pop(0)(scope, receive, send)

    server = await serve_app(app)
    for words, expected, said in (
        (["responses"], 0, ["waiting: Indexing.", "may be missing"]),
        (["responses", "--wait", "0"], 1, ["Indexing."]),
        (["export"], 1, ["7 records", "cut off"]),
        (["usage"], 1, ["not the gateway"]),
        (["usage"], 1, ["HTTP 404"]),
    ):
        status, _, errors = await run(server, *words)
        assert status == expected and all(text in errors for text in said), errors
    await server.stop()
    assert "no gateway answers" in (await run(server, "usage"))[2]


@on_one_store
async def test_it_needs_no_flags_beside_its_gateway_and_ends_quietly_in_a_closed_pipe(gateway, tmp_path):
    await gateway.create(input="a", user="ada")
    (tmp_path / "gateway.toml").write_text(f'admin_key = "{ADMIN_KEY}"')
    env = {"RG_HOST": "0.0.0.0", "RG_PORT": str(gateway.base_url.port), "RG_CONFIG": str(tmp_path / "gateway.toml")}
    command, env = [sys.executable, "-m", "proxy", "admin", "usage"], os.environ | env
    result = await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True, timeout=60)
    assert result.stdout.splitlines()[1].split()[1:] == ["team", "ada", "m", "1", "10", "0", "5"]
    reader, writer = os.pipe()
    os.close(reader)
    result = await asyncio.to_thread(
        subprocess.run, command, env=env, stdout=writer, stderr=subprocess.PIPE, timeout=60
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")
