"""`responses-gateway admin`: the admin routes as subcommands."""

import argparse
import json
import os
import sys
from contextlib import closing

import httpx

from proxy.cli.admin_client import AdminClient, AdminFailure, Query, note, note_unattributed
from proxy.cli.admin_output import FORMATS, printable
from proxy.cli.flags import Parser
from proxy.settings import SettingsError, load_settings
from proxy.settings.values import checked_key

_FILTERS = {
    "tenant": "a team's name, or the digest that lists show",
    "user": "a user's name",
    "model": "a model's name",
    "since": "Unix seconds, a date or an ISO time",
    "until": "the same; a date includes its whole day, in UTC",
    "status": "such as completed or failed",
}
_COMMANDS = {
    "responses": ("list stored responses, newest first", tuple(_FILTERS)),
    "conversations": ("list conversations, newest first", tuple(_FILTERS)[:5]),
    "usage": ("show the turns and tokens of each day, tenant, user and model", tuple(_FILTERS)[:5]),
    "export": ("print all that is stored of a tenant or a user", ("tenant", "user")),
    "erase": ("erase all that is stored of a tenant or a user", ("tenant", "user")),
}
_COLUMNS = {
    "responses": ("id", "created_at", "tenant", "user", "model", "status", "bytes"),
    "conversations": ("id", "created_at", "tenant", "users", "models", "bytes"),
    "usage": ("day", "tenant", "user", "model", "turns", "input_tokens", "cached_tokens", "output_tokens"),
    "export": ("object", "id", "tenant", "user"),
}
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def parser() -> argparse.ArgumentParser:
    flags = Parser(prog="responses-gateway admin", description="Calls the admin routes of a running gateway.")
    commands = flags.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, filters) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)
        for each in filters:  # A repeated one goes to the gateway, which refuses it.
            command.add_argument(f"--{each}", action="append", default=[], metavar="VALUE", help=_FILTERS[each])
        if name in ("responses", "conversations"):
            command.add_argument("--limit", type=_count, help="the most rows to print (default: all)")
        if name == "erase":
            command.add_argument("--yes", action="store_true", help="do not ask first")
        default = "json" if name == "export" else "table"
        command.add_argument("--format", choices=FORMATS, default=default, help=f"(default: {default})")
        command.add_argument("--url", help="the gateway (default: RG_URL, or where its settings have it listen)")
        command.add_argument("--admin-key", metavar="KEY", help="(default: RG_ADMIN_KEY, or that of its settings)")
        command.add_argument("--config", metavar="FILE", help="the gateway's settings file (default: RG_CONFIG)")
        command.add_argument(
            "--wait", type=_count, default=3600, metavar="SECONDS", help="how long to obey Retry-After (default: 3600)"
        )
    return flags


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number")
    return int(text)


def main(words: list[str]) -> int:
    given = parser().parse_args(words)
    query = [(name, value) for name in _COMMANDS[given.command][1] for value in getattr(given, name)]
    if empty := next((name for name, value in query if not value), None):
        raise SettingsError(f"--{empty} is empty; give it a value, or leave it out")
    try:
        with closing(AdminClient(*_gateway(given), given.wait)) as client:
            _run(client, given, query)
        sys.stdout.flush()
    except AdminFailure as failure:
        note(printable(str(failure)))
        return 1
    except BrokenPipeError:  # Such as into `head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _gateway(given: argparse.Namespace) -> tuple[str, str]:
    """The gateway's URL and the key. By default they are those of a gateway with the same variables and file."""
    url, key = given.url or os.environ.get("RG_URL"), given.admin_key or os.environ.get("RG_ADMIN_KEY")
    if not (url and key):
        settings = load_settings({"config": given.config} if given.config else {})
        host = _ANY_ADDRESS.get(settings.host, settings.host)
        url, key = url or str(httpx.URL(scheme="http", host=host, port=settings.port)), key or settings.admin_key
    if not key:
        raise SettingsError("give an admin key, in RG_ADMIN_KEY or with --admin-key")
    try:
        if not (httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host):
            raise httpx.InvalidURL(url)
        return url, checked_key(key)
    except httpx.InvalidURL:
        raise SettingsError("--url: give a URL such as http://127.0.0.1:8088") from None
    except ValueError as error:
        raise SettingsError(f"--admin-key: {error}") from None


def _run(client: AdminClient, given: argparse.Namespace, query: Query) -> None:
    show = FORMATS[given.format]
    match given.command:
        case "usage":
            show(client.json("GET", "usage", query)["data"], _COLUMNS["usage"])
        case "export" if given.format == "json":
            for line in client.export(query):
                print(printable(line))
        case "export":
            records = (json.loads(line) | {"record": line} for line in client.export(query))
            show(records, (*_COLUMNS["export"], *(["record"] if given.format == "csv" else [])))
        case "erase":
            _confirm(given)
            erasure = client.json("DELETE", "data", query)
            del erasure["object"]
            show([erasure], list(erasure))
            note_unattributed(erasure["unattributed"])
        case name:
            show(client.rows(name, query, given.limit), _COLUMNS[name])


def _confirm(given: argparse.Namespace) -> None:
    if not (given.tenant or given.user):
        raise SettingsError("name whom to erase, with --tenant and perhaps --user")
    if given.yes:
        return
    if not sys.stdin.isatty():
        raise SettingsError("an erasure cannot be undone; add --yes")
    whom = f"the user {given.user[0]!r}" if given.user else f"EVERY user of the tenant {given.tenant[0]!r}"
    print(f"Erase all that is stored of {whom}? It cannot be undone. [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise AdminFailure("nothing was erased")
