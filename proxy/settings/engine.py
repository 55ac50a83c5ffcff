"""The settings of one engine."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
)

from proxy.settings.values import Key

EngineKind = Literal["vllm", "sglang", "llama.cpp", "ollama", "tensorrt-llm", "generic"]
MessageShape = Literal["portable", "mistral", "single-call", "kimi"]

_OWN_API_ROOT = re.compile(r"/v\d+([a-z]+\d*)?(/|$)|/deployments/[^/]+$|/chat/completions$")


def is_api_root(path: str) -> bool:
    """Whether an engine's path seems to be that of the API itself, like `/api/paas/v4`, with no `/v1` beneath it."""
    return not path.endswith("/v1") and bool(_OWN_API_ROOT.search(path))


def _is_host(host: str) -> bool:
    try:
        if ":" in host or re.fullmatch(r"[\d.]+", host):
            ipaddress.ip_address(host)
        return bool(re.fullmatch(rb"[\w.:-]+", host.encode("idna")))
    except ValueError:
        return False


def _split(url: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url.partition("?")[0] else f"http://{url}")
        is_valid = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:  # Its text may quote a password.
        is_valid = False
    if not is_valid:
        raise ValueError(f"give a URL such as {example}")
    if not _is_host(parts.hostname or ""):
        raise ValueError("the host is neither a name nor an address")
    return parts


def _engine_url(url: str) -> str:
    """The shortest way to write the URL that still says where its routes are."""
    parts = _split(url, ("http", "https", "dns+http", "dns+https"), "http://127.0.0.1:8000")
    if parts.username:
        raise ValueError("give the URL without credentials; the engine's key goes in --upstream-api-key")
    path = parts.path.rstrip("/")
    root = path.removesuffix("/chat/completions")
    if root.endswith("/v1"):
        path = root if is_api_root(root.removesuffix("/v1")) else root.removesuffix("/v1")
    elif is_api_root(root):
        path = root
    return f"{parts.scheme}://{parts.netloc.lower()}{path}" + (f"?{parts.query}" if parts.query else "")


def _proxy_url(url: str) -> str:
    parts = _split(url, ("http", "https"), "http://USER:PASSWORD@proxy:3128, with the password percent-encoded")
    return f"{parts.scheme}://{parts.netloc}"


EngineUrl = Annotated[str, AfterValidator(_engine_url)]


class EngineSettings(BaseModel):
    """One `[[engine]]` of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    url: EngineUrl
    api_key: Key | None = Field(default=None, repr=False)
    ca_bundle: Path | None = None
    proxy: Annotated[str, AfterValidator(_proxy_url)] | None = Field(default=None, repr=False)
    models: tuple[str, ...] = ()
    kind: EngineKind | None = None
    kv_cache_tokens: PositiveInt | None = None
    drain: bool = False
