"""The body of a request that passes through: what the gateway has to read from it, and the little that it changes."""

import re
from hashlib import sha256
from itertools import takewhile
from typing import Any

from proxy.engines import quirks
from proxy.engines.engine import Engine
from proxy.wire.caller import Caller
from proxy.wire.codec import encode, parse_member, split_object
from proxy.wire.errors import invalid, quoted

_CHECKED = ("model", "priority", "cache_salt", "stream", "stream_options")
_FORM_MODEL = re.compile(
    rb'(\r\ncontent-disposition:[^\r\n]*; *name="?model"?(?:;[^\r\n]*)?(?:\r\n[^\r\n]+)*\r\n\r\n)([^\r\n]*)',
    re.IGNORECASE,
)


class FormBody:
    """A multipart body, of which only the `model` field is read or changed."""

    priority = None
    streams = hides_usage = salted = False

    def __init__(self, body: bytes, content_type: bytes, caller: Caller) -> None:
        self.content_type = content_type
        self._body = body
        names = {found[2].decode(errors="replace") for found in _FORM_MODEL.finditer(body)}
        if len(names) > 1 or (not names and caller.policy and caller.policy.models is not None):
            raise invalid("model", "The form must have exactly one 'model' field.")
        self.model = names.pop() if names else ""

    def affinity(self) -> None:
        return None

    def encoded_for(self, engine: Engine, model: str) -> bytes:
        return self._body if model == self.model else _FORM_MODEL.sub(lambda part: part[1] + model.encode(), self._body)


class JsonBody:
    """A JSON body, with the fields that routing and limits need."""

    content_type = b"application/json"

    def __init__(self, body: bytes, caller: Caller, *, has_prompt: bool, usage_on_request: bool) -> None:
        self._body = body
        self._caller = caller
        self._members = split_object(body)
        self._has_prompt = self.salted = has_prompt
        # Ollama matches keys in any case, and would act on one that was never checked.
        for name in self._members:
            if caller.policy and name not in _CHECKED and name.casefold() in _CHECKED:
                raise invalid(name.casefold(), f"Write {quoted(name)} in lower case.")
        self.model = self._member("model") or ""
        if not isinstance(self.model, str):
            raise invalid("model", "'model' must be a string.")
        self.priority = self._member("priority")
        self.streams = bool(self._member("stream"))
        options = self._member("stream_options")
        self._stream_options = options if isinstance(options, dict) else {}
        # A named tenant's tokens are counted, whether or not its client asks for the count.
        wanted = usage_on_request and self.streams and bool(caller.name)
        self.hides_usage = wanted and not self._stream_options.get("include_usage")

    def _member(self, name: str) -> Any:
        return parse_member(self._members, name)

    def affinity(self) -> bytes | None:
        """The key of the request's thread: its `prompt_cache_key`, or what comes before the first answer."""
        if not self._has_prompt:
            return None
        opening = self._member("prompt_cache_key")
        if not opening and isinstance(messages := self._member("messages"), list):
            opening = list(takewhile(lambda m: isinstance(m, dict) and m.get("role") != "assistant", messages))
        key = encode(opening) if opening else bytes(self._members.get("prompt", b""))[:1024]
        return self._caller.tenant.encode() + sha256(key).digest()

    def encoded_for(self, engine: Engine, model: str) -> bytes:
        """The body to send, with the model's real name, the tenant's salt and priority, and a request for usage."""
        caller = self._caller
        changes: dict[str, Any] = {"model": model} if model and model != self.model else {}
        if self.salted and (salt := quirks.cache_salt(engine, caller, own := self._member("cache_salt"))) != own:
            changes["cache_salt"] = salt
        if self._has_prompt and self.priority is None and caller.default_priority:
            changes["priority"] = caller.default_priority
        if self.hides_usage:
            changes["stream_options"] = self._stream_options | {"include_usage": True}
        # With a policy to hold, the engine gets exactly what was checked: parsers differ over a key that comes twice.
        return encode(self._members | changes) if changes or caller.policy else self._body
