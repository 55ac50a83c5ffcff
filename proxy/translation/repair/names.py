"""The names that a model may have meant by a tool's name with junk on it."""

import re
from collections.abc import Iterator

from proxy.translation.entries import ToolKey

_LONGEST_NAME = 256
_ANY_PREFIX = "*"
_JUNK = (
    re.compile(r"""^[\s"'`]+|^to=|(?<=.)[\s"'`<(\[{].*""", re.DOTALL),  # Quotes, and markup that ran on.
    re.compile(r"^(?:functions?|tools?|default_api)[.:/_]+", re.IGNORECASE),
    re.compile(r"[:#._-]\d+$"),  # A counter.
    re.compile(r"(?<![_-])(?:commentary|analysis|json)+$"),  # Harmony's header, without its special tokens.
)
_PREFIX = re.compile(r".*(?:[.:/]|__)")


def holds_arguments(name: str) -> bool:
    """Whether a parser has taken a call's arguments for a part of its name."""
    return re.search(r"[({]\s*[^\s)}]|<(?:arg_value|param)", name) is not None


def spellings_of(offered: str, key: ToolKey) -> set[str]:
    """The spellings that stand for a tool which is offered under this function name."""
    exact = {offered, key.name, *([f"{key.namespace}.{key.name}"] if key.namespace else ())}
    # Under another namespace's prefix, the model meant another tool.
    unprefixed = [] if key.namespace else [_ANY_PREFIX + _folded(key.name)]
    return {*exact, *map(_folded, exact), *unprefixed}


def spellings_in(name: str) -> Iterator[str]:
    """The spellings that a model's name may hold, as more and more junk is taken off."""
    readings = [name[:_LONGEST_NAME]]
    for junk in _JUNK:
        readings.append(junk.sub("", readings[-1]))
    for reading in readings:
        yield from (reading, _folded(reading))
    for reading in readings[1:]:
        yield _ANY_PREFIX + _folded(_PREFIX.sub("", reading))


def _folded(name: str) -> str:
    """The same for `get_weather`, `Get-Weather` and `getWeather`. It is marked, so that it is no exact spelling."""
    return "~" + re.sub(r"[-_\s]", "", name).casefold()
