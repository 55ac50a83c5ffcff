"""The command line: the server, and its subcommands."""

__lazy_modules__ = ["proxy.cli.check.command", "proxy.server.run"]

import argparse
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn, override

from proxy.cli.check.command import check
from proxy.cli.flags import Parser, add_settings
from proxy.server.run import serve
from proxy.settings import FILE_ONLY, Settings, SettingsError, load_settings

_SUBCOMMANDS = ("admin", "migrate")
"""Each has flags of its own, and is the function `main` of the module with its name."""


class _Version(argparse.Action):
    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(version("responses-gateway"))
        parser.exit()


def parser() -> argparse.ArgumentParser:
    flags = Parser(
        prog="responses-gateway",
        usage="%(prog)s [check | admin | migrate] [flags]",
        description="The Responses API in front of Chat Completions engines. `check` tests the set-up and exits, "
        "`admin` lists, counts, exports and erases what is stored, and `migrate` copies one store to another.",
        epilog="Each flag is also a variable: --api-key is RG_API_KEY, with commas between several values.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flags.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    add_settings(flags, Settings.model_fields.keys() - FILE_ONLY)
    return flags


def main() -> None:
    words = sys.argv[1:]
    checking = words[:1] == ["check"]
    try:
        if words and words[0] in _SUBCOMMANDS:
            sys.exit(import_module(f"proxy.cli.{words[0]}").main(words[1:]))
        settings = load_settings(vars(parser().parse_args(words[1:] if checking else words)))
        if checking:
            sys.exit(check(settings))
        serve(settings)
    except SettingsError as error:
        print(f"responses-gateway: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
