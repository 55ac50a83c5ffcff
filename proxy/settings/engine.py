"""The settings of one engine."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
)

from proxy.settings.values import Key

EngineKind = Literal["vllm", "sglang", "llama.cpp", "ollama", "tensorrt-llm", "generic"]
MessageShape = Literal["portable", "mistral", "single-call"]


def _is_host(host: str) -> bool:
    try:
        if ":" in host or re.fullmatch(r"[\d.]+", host):
            ipaddress.ip_address(host)
        return bool(re.fullmatch(rb"[\w.:-]+", host.encode("idna")))
    except ValueError:
        return False


def _engine_url(url: str) -> str:
    url = url.strip()
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme.removeprefix("dns+") not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL such as http://127.0.0.1:8000")
    if not _is_host(parts.hostname):
        raise ValueError("the host is neither a name nor an address")
    if parts.username or parts.query:
        raise ValueError("give the URL without credentials or a query; the engine's key goes in --upstream-api-key")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


EngineUrl = Annotated[str, AfterValidator(_engine_url)]


class EngineSettings(BaseModel):
    """One `[[engine]]` of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    url: EngineUrl
    api_key: Key | None = Field(default=None, repr=False)
    ca_bundle: Path | None = None
    models: tuple[str, ...] = ()
    kind: EngineKind | None = None
    drain: bool = False
