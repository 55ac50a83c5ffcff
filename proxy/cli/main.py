"""The command line. Its flags are made from the settings, so the two cannot drift apart."""

__lazy_modules__ = ["proxy.cli.check.command", "proxy.server.run"]

import argparse
import sys
from importlib.metadata import version
from typing import Any, NoReturn, get_origin, override

from proxy.cli.check.command import check
from proxy.server.run import serve
from proxy.settings import FILE_ONLY, Settings, SettingsError, load_settings


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):  # Its value may be a key.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"there is no flag {flags[0]}" if flags else "there is a word that belongs to no flag"
        raise SettingsError(f"{message}; see --help")


class _Version(argparse.Action):
    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(version("responses-gateway"))
        parser.exit()


def parser() -> argparse.ArgumentParser:
    flags = _Parser(
        prog="responses-gateway",
        usage="%(prog)s [check] [flags]",
        description="The Responses API in front of Chat Completions engines. `check` tests the set-up and exits.",
        epilog="Each flag is also a variable: --api-key is RG_API_KEY, with commas between several values.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flags.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    for name, field in Settings.model_fields.items():
        if name not in FILE_ONLY:
            repeats = get_origin(field.annotation) in (list, dict)
            shown = isinstance(field.default, str | int | float)
            note = " (repeats)" if repeats else f" (default: {field.default})" if shown else ""
            flag, action = f"--{name.replace('_', '-')}", "append" if repeats else "store"
            flags.add_argument(flag, action=action, metavar="VALUE", help=f"{field.description}{note}")
    return flags


def main() -> None:
    words = sys.argv[1:]
    checking = words[:1] == ["check"]
    try:
        settings = load_settings(vars(parser().parse_args(words[1:] if checking else words)))
        if checking:
            sys.exit(check(settings))
        serve(settings)
    except SettingsError as error:
        print(f"responses-gateway: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
