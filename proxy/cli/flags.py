"""Flags that are made from the settings, so that the two cannot drift apart."""

import argparse
from collections.abc import Container
from typing import NoReturn, get_origin, override

from proxy.settings import Settings, SettingsError


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and never quote a value."""

    @override
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):  # Its value may be a key.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"there is no flag {flags[0]}" if flags else "there is a word that belongs to no flag"
        raise SettingsError(f"{message}; see --help")


def add_settings(flags: argparse.ArgumentParser, names: Container[str]) -> None:
    """Adds a flag for each of these settings. One that is not given is left out of what is parsed."""
    for name, field in Settings.model_fields.items():
        if name in names:
            repeats = get_origin(field.annotation) in (list, dict)
            shown = isinstance(field.default, str | int | float)
            note = " (repeats)" if repeats else f" (default: {field.default})" if shown else ""
            flag, action = f"--{name.replace('_', '-')}", "append" if repeats else "store"
            flags.add_argument(
                flag, action=action, default=argparse.SUPPRESS, metavar="VALUE", help=f"{field.description}{note}"
            )
