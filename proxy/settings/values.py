"""The kinds of value that several settings take."""

import json
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
)


def _many(value: Any) -> Any:
    """A variable holds several values with commas between them, or as a JSON array."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    return [part.strip() for part in value.split(",") if part.strip()]


def _pairs(value: Any) -> Any:
    if isinstance(value := _many(value), list):
        if not all(isinstance(pair, str) and re.fullmatch(r"[^=]+=.+", pair) for pair in value):
            raise ValueError("write it as PATTERN=VALUE")
        return {pattern.strip(): target.strip() for pattern, _, target in (pair.partition("=") for pair in value)}
    return value


def _web_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL that starts with http:// or https://")
    return url.strip()


def checked_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ValueError("a key is printable ASCII with no spaces")
    return key


def merged(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with the defaults where it has nothing or null. Objects within both are merged in the same way."""
    result = dict(given)
    for name, default in defaults.items():
        if (value := given.get(name)) is None:
            result[name] = default
        elif isinstance(value, dict) and isinstance(default, dict):
            result[name] = merged(default, value)
    return result


WebUrl = Annotated[str, AfterValidator(_web_url)]
Key = Annotated[str, AfterValidator(checked_key)]
MANY = BeforeValidator(_many)
PAIRS = BeforeValidator(_pairs)
