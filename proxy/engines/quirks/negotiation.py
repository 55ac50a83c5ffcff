"""Adapts a request to an engine's refusals until it is taken, and remembers what that showed about the engine."""

import re
from collections.abc import Collection
from hashlib import sha256
from typing import Any

from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.engines.quirks.adaptations import ADAPTATIONS, Adaptation, Scope
from proxy.engines.quirks.refusals import Refusal, words_of
from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.wire.caller import Caller
from proxy.wire.codec import encode

_MOST_ATTEMPTS = 12
_REFUSING = (400, 500, 501, 503)


class Negotiation:
    """One request's attempts on one engine. `request` is what to send next."""

    __slots__ = ("_attempts", "_caller", "_engine", "_lessons", "_original", "_values", "request")

    def __init__(self, request: ChatRequest, engine: Engine, caller: Caller) -> None:
        self.request = self._original = request
        self._engine = engine
        self._caller = caller
        self._attempts = 1
        self._values: dict[str, Any] = {}
        """The adaptations in force, by name."""
        self._lessons: list[tuple[Adaptation, Refusal]] = []
        """Those that this request was the first to need."""
        if known := engine.learned.adaptations:
            self._values = known.get(self._key(""), {}) | known.get(self._key(caller.tenant), {})
            self.request = self._adapted(self._values)

    def concede(self, error: EngineError) -> bool:
        """Changes `request` to one that the engine may take where it refused the last. False if there is none."""
        if error.status not in _REFUSING or self._attempts >= _MOST_ATTEMPTS:
            return False
        refusal = Refusal(error, self.request)
        # A change that left the complaint as it was has not been shown to be needed.
        self._lessons = [(row, earlier) for row, earlier in self._lessons if not self._calls_for(row, refusal)]
        for row in ADAPTATIONS:
            if self._calls_for(row, refusal) and (value := row.value(refusal, self._values.get(row.name))) is not None:
                adapted = self._adapted(values := self._values | {row.name: value})
                if adapted != self.request:
                    self.request, self._values = adapted, values
                    self._lessons.append((row, refusal))
                    self._attempts += 1
                    return True
        return False

    def succeeded(self) -> None:
        """Takes note that the engine has answered `request`, which confirms the changes that led to it."""
        for row, refusal in self._lessons:
            if self._is_about_the_server(row, refusal):
                # An engine fetches media, and may quote what came from there.
                is_shared = row.scope is Scope.EVERYONE and not self._original.prompt.has_media
                known, key = self._engine.learned.adaptations, self._key("" if is_shared else self._caller.tenant)
                known[key] = known.get(key, {}) | {row.name: self._values[row.name]}
                self._log(row)

    def _key(self, tenant: str) -> tuple[bytes, str]:
        return sha256(encode(self._original.fields["model"])).digest(), tenant

    def _adapted(self, values: dict[str, Any]) -> ChatRequest:
        request = self._original
        for row in ADAPTATIONS:
            if row.name in values:
                request = row.change(request, values[row.name])
        return request

    def _calls_for(self, row: Adaptation, refusal: Refusal) -> bool:
        return row.on_overflow == refusal.error.is_overflow and row.is_called_for(refusal.words, self._engine.kind)

    def _is_about_the_server(self, row: Adaptation, refusal: Refusal) -> bool:
        words = refusal.words
        if row.scope is Scope.NOBODY or not re.search(row.lasts_if, words) or re.search(row.lasts_unless, words):
            return False
        subject = re.search(row.subject, words)
        return subject is not None and encode(subject[0])[1:-1] not in _callers_text(self._original)

    def _log(self, row: Adaptation) -> None:
        engine, model = self._engine, self._original.fields["model"]
        label = model if model in (engine.models or ()) else metrics.OTHER  # A caller may have made the name up.
        if (label, row.name) not in engine.learned.logged:
            engine.learned.logged.add((label, row.name))
            log.info("Engine %s refused a request for model %s, and is now sent %s", engine.name, label, row.name)


def refused_field(engine: Engine, error: EngineError, added: Collection[str]) -> str | None:
    """Which of the fields that the gateway `added` to a passthrough request the engine has refused, if any."""
    words = words_of(error) if error.status in _REFUSING else ""
    rows = (row for row in ADAPTATIONS if row.drops in added and row.is_called_for(words, engine.kind))
    return next((row.drops for row in rows), None)


def _callers_text(request: ChatRequest) -> bytes:
    """What a caller wrote in the request, in lower case, without the names of the gateway's own fields."""
    fields = [value for name, value in request.fields.items() if name not in ("response_format", "stream_options")]
    schema = request.fields.get("response_format", {}).get("json_schema")
    messages = [list(message.values()) for message in request.prompt.messages]
    text = encode([fields, schema, request.declarations, messages])
    return text.replace(b'"extra_content":', b"").lower()
