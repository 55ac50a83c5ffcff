"""Prints rows as a table, JSON or CSV. Callers choose the names in them, so each is kept from being more than text."""

import csv
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import batched, chain

from proxy.wire.codec import Json

_BEYOND_ASCII = re.compile(r"[^ -~]")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_ROWS_MEASURED = 1000
"""A table's columns are fitted to this many rows at a time."""


def printable(text: str) -> str:
    """The text with JSON's escapes in place of control characters and invisible ones. JSON stays the same JSON."""
    return _BEYOND_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


def print_json(rows: Iterable[Json], _: Sequence[str]) -> None:
    """An array, with a row on each line."""
    opening = "["
    for row in rows:
        print(opening, printable(json.dumps(row, ensure_ascii=False)), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def print_csv(rows: Iterable[Json], columns: Sequence[str]) -> None:
    # All text is quoted, since some spreadsheets end a bare cell at a semicolon.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for cells in _with_heading(rows, columns):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells)


def print_table(rows: Iterable[Json], columns: Sequence[str]) -> None:
    widths = [0] * len(columns)
    for lines in batched(_with_heading(rows, columns), _ROWS_MEASURED):
        by_column = list(zip(*lines, strict=True))
        widths = [max(width, *map(_width, cells)) for width, cells in zip(widths, by_column, strict=True)]
        for cells in lines:
            fitted = []
            for cell, width, column in zip(cells, widths, by_column, strict=True):
                padding = " " * (width - _width(cell))
                fitted.append(f"{padding}{cell}" if isinstance(column[-1], int) else f"{cell}{padding}")
            print("  ".join(fitted).rstrip())


FORMATS: dict[str, Callable[[Iterable[Json], Sequence[str]], None]] = {
    "table": print_table,
    "json": print_json,
    "csv": print_csv,
}


def _with_heading(rows: Iterable[Json], columns: Sequence[str]) -> Iterable[Sequence[str | int]]:
    lines = ([_cell(name, row.get(name)) for name in columns] for row in rows)
    first = next(lines, None)  # So that a refusal comes before anything is printed.
    return chain([columns], [first] if first else [], lines)


def _cell(name: str, value: str | int | list[str] | None) -> str | int:
    if isinstance(value, int):
        return f"{datetime.fromtimestamp(value, UTC):%Y-%m-%dT%H:%M:%SZ}" if name == "created_at" else value
    return printable(", ".join(value) if isinstance(value, list) else value or "")


def _width(cell: str | int) -> int:
    """How many columns of a terminal it takes."""
    if (text := str(cell)).isascii():
        return len(text)
    shown = (character for character in text if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in shown)
