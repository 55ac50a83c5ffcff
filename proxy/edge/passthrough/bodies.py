"""The body of a request that passes through: what the gateway has to read from it, and the little that it changes."""

import json
from typing import Any, Self

from msgspec import Raw

from proxy.edge.passthrough.multipart import Part, read_form, write_form
from proxy.engines import fingerprints, quirks
from proxy.engines.engine import JSON_HEADERS, Engine
from proxy.engines.errors import EngineError
from proxy.scheduling.fingerprint import Fingerprint
from proxy.wire.caller import Caller, Headers
from proxy.wire.codec import encode, parse_member
from proxy.wire.errors import invalid, quoted

_CHECKED = ("model", "priority", "cache_salt", "stream", "stream_options")
_LONGEST_MODEL = 1024


class FormBody:
    """A multipart body, of which only the model and the user are read, and only the model is changed."""

    priority = None
    streams = has_tools = hides_usage = False

    def __init__(self, body: bytes, content_type: bytes, parts: list[Part], caller: Caller) -> None:
        self.content_type = content_type
        """That of the body which `encoded_for` last gave."""
        self._sent = body, content_type
        self._parts = parts
        self._has_model_list = caller.policy is not None and caller.policy.models is not None
        fields = [part.content for part in parts if part.name == b"model"]
        if any(sum(map(len, content)) > _LONGEST_MODEL for content in fields):
            raise invalid("model", f"'model' must have at most {_LONGEST_MODEL} bytes.")
        names = {b"".join(content).decode(errors="replace") for content in fields}
        if len(names) > 1 or (not names and self._has_model_list):
            raise invalid("model", "The form must have exactly one 'model' field.")
        self.model = names.pop() if names else ""
        self._names_model = bool(fields)
        self.user = caller.user_of(self._text(b"safety_identifier"), self._text(b"user"))

    def _text(self, name: bytes) -> str:
        return next((b"".join(part.content).decode(errors="replace") for part in self._parts if part.name == name), "")

    @classmethod
    async def read(cls, body: bytes, content_type: bytes, caller: Caller) -> Self:
        return cls(body, content_type, await read_form(body, content_type), caller)

    def encoded_for(self, engine: Engine, model: str) -> bytes:
        # With a list of models to hold, the engine gets exactly what was checked: parsers differ over odd forms.
        if self._has_model_list or (self._names_model and model != self.model):
            renamed = Part(b"model", content=[model.encode()])
            body, self.content_type = write_form(renamed if part.name == b"model" else part for part in self._parts)
        else:
            body, self.content_type = self._sent
        return body

    def headers_for(self, engine: Engine) -> Headers:
        return [(b"content-type", self.content_type)]

    def concede(self, engine: Engine, error: EngineError) -> bool:
        return False

    def as_asked(self, reply: bytes) -> bytes:
        return reply


class JsonBody:
    """A JSON body, with the fields that routing and limits need."""

    def __init__(
        self,
        body: bytes,
        members: dict[str, Raw],
        caller: Caller,
        path: str,
        *,
        has_prompt: bool,
        usage_on_request: bool,
    ) -> None:
        self._body = body
        self._caller = caller
        self._path = path
        self._renamed: list[bytes] = []
        """The ways in which a reply may write a model's name that only the engine uses."""
        self._members = members
        self._has_prompt = has_prompt
        self._added: set[str] = set()
        """The fields of the last body that were the gateway's choice."""
        self._refused: set[tuple[Engine, str]] = set()
        # Ollama matches keys in any case, and would act on one that was never checked.
        for name in self._members:
            if caller.policy and name not in _CHECKED and name.casefold() in _CHECKED:
                raise invalid(name.casefold(), f"Write {quoted(name)} in lower case.")
        self.model = self._member("model") or ""
        if not isinstance(self.model, str):
            raise invalid("model", "'model' must be a string.")
        self.priority = self._member("priority")
        self.streams = bool(self._member("stream"))
        self.has_tools = "tools" in members
        options = self._member("stream_options")
        self._stream_options = options if isinstance(options, dict) else {}
        # Tokens are counted, whether or not the client asks for the count.
        self.hides_usage = usage_on_request and self.streams and not self._stream_options.get("include_usage")
        metadata = self._member("metadata") if path.startswith("/v1/messages") else None
        named = metadata.get("user_id") if isinstance(metadata, dict) else None  # Anthropic's place for it.
        self.user = caller.user_of(self._member("safety_identifier"), self._member("user") or named)

    def _member(self, name: str) -> Any:
        return parse_member(self._members, name)

    def fingerprint(self) -> Fingerprint:
        return fingerprints.of_passthrough(self._caller.tenant, self._members)

    @property
    def is_flex(self) -> bool:
        return bool(self._member("service_tier") == "flex")

    def encoded_for(self, engine: Engine, model: str) -> bytes:
        """The body to send, with the model's real name, the tenant's salt and priority, and a request for usage."""
        caller = self._caller
        served = quirks.served_name(engine, model)
        self._renamed = [encode(served), json.dumps(served).encode()] if served != model else []
        changes: dict[str, Any] = {"model": served} if served and served != self.model else {}
        if self._has_prompt:
            own = self._member("cache_salt")
            if (salt := quirks.cache_salt(engine, caller, own, self._path)) != own:
                changes["cache_salt"] = salt
        if self._has_prompt and (priority := quirks.priority_for(engine, self._priority())) != self.priority:
            changes["priority"] = priority
        if self.hides_usage:
            changes["stream_options"] = self._stream_options | {"include_usage": True}
        changes = {name: value for name, value in changes.items() if (engine, name) not in self._refused}
        self._added = set(changes)
        # With a policy to hold, the engine gets exactly what was checked: parsers differ over a key that comes twice.
        if not (changes or caller.policy):
            return self._body
        return encode({name: value for name, value in (self._members | changes).items() if value is not None})

    def _priority(self) -> Any:
        return (self._caller.default_priority or None) if self.priority is None else self.priority

    def headers_for(self, engine: Engine) -> Headers:
        return [*JSON_HEADERS, *quirks.priority_headers(engine, self._path, self._priority())]

    def concede(self, engine: Engine, error: EngineError) -> bool:
        """Gives up, on this engine, the gateway's change that the error refuses. False if it refuses none."""
        if name := quirks.refused_field(engine, error, self._added):
            self._refused.add((engine, name))
        return name is not None

    def as_asked(self, reply: bytes) -> bytes:
        """Whole lines of the reply to the last body, with the model under the name that the client knows."""
        for name in self._renamed:
            for key in (b'"model":', b'"model": '):
                reply = reply.replace(key + name, key + encode(self.model))
        return reply
