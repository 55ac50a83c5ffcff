"""Replaces a history with the model's own summary of it."""

from collections.abc import Sequence

from msgspec.structs import replace

from proxy.bounds.memory import reserve
from proxy.engines.chat_request import ChatRequest
from proxy.engines.errors import EngineError
from proxy.store.backend import StoreError
from proxy.store.keyring import Keyring
from proxy.translation import rewrites, views
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.entries import Entry, Message, Summary, estimated_size, joined
from proxy.translation.footprint import footprint
from proxy.translation.output import OutputBuilder
from proxy.translation.toolset import NO_TOOLS
from proxy.translation.transcript import Prompt, Transcript, nothing_to_answer
from proxy.turn.generator import Generator
from proxy.turn.prompt import PromptBuilder
from proxy.wire.codec import encode
from proxy.wire.errors import ApiError
from proxy.wire.response import estimated_tokens

_ASK = (
    "Write a summary of the conversation so far, for an assistant who will continue it and will see nothing else. "
    "Keep the user's goals and constraints, what was decided, what was done and found (with exact names, paths and "
    "figures), and what remains to do. Reply with the summary alone."
)
_SHORTEST_PIECE = 200
_MOST_WAITING = 64
_SEALED_COPIES = 4  # What a summary keeps word for word is encoded, sealed, put in the output and stored.


def is_due(prompt: PromptBuilder, reported_tokens: int) -> bool:
    """Whether the history has passed a `compact_threshold` of the request, or the gateway's own limit."""
    plan, options = prompt.plan, prompt.plan.options
    if plan.input.is_over_limit and not prompt.is_compacted:
        return can_shrink(prompt)
    thresholds = [rule.compact_threshold for rule in options.context_management if rule.compact_threshold]
    if not thresholds:
        return False
    characters = views.total_size(prompt.transcript) + len(options.instructions or "")
    return max(reported_tokens, estimated_tokens(characters)) > min(thresholds) and can_shrink(prompt)


def can_shrink(prompt: PromptBuilder) -> bool:
    """A history in which the model has not spoken is all request, which a summary has to keep word for word."""
    return views.has_answer(prompt.transcript)


async def compact(generator: Generator, keyring: Keyring, *, then_answer: bool) -> None:
    """Adds a compaction item to the output, and puts its summary in the prompt.

    When the turn goes on to answer, the item also carries the system items and the user's open request, word for word:
    a client may drop everything that came before it.
    """
    prompt, output = generator.prompt, generator.output
    if keyring.current is None:
        raise StoreError("no secret has been shared yet")
    entries = list(prompt.transcript.entries())
    if not any(map(estimated_size, entries)):
        raise nothing_to_answer()
    request, rules = [], []
    if then_answer:
        request = _messages_from("user", entries[rewrites.unanswered_from(entries) :])
        rules = [joined(message.pieces) for message in _messages_from("system", entries)]
    prompt.transcript.check_pairs()
    await reserve(prompt.transcript.copy_size + _SEALED_COPIES * footprint(request, rules))
    kept = set(map(id, request))
    text = await _summarise(generator, [entry for entry in entries if id(entry) not in kept])

    waiting = prompt.transcript.calls_set_aside()[-_MOST_WAITING:]
    summary = Summary(text, rules, [piece for message in request for piece in message.pieces], waiting)
    sealed = keyring.seal(prompt.plan.caller.tenant, "compaction", encode(summary))
    item = output.open({"type": "compaction", "id": output.next_id("cmp"), "encrypted_content": sealed})
    item.report_progress("response.compaction.compacting")
    output.close(item)
    prompt.extend([summary])
    prompt.is_compacted = True


def summary_request(prompt: PromptBuilder, entries: Sequence[Entry]) -> ChatRequest:
    """Asks for a summary of `entries` as ordinary messages, so that the model reads them as it wrote them."""
    transcript = Transcript(prompt.style).extend([*entries, Message("user", [_ASK])])
    return _request(prompt, transcript.prompt(prompt.plan.options.instructions))


def _request(prompt: PromptBuilder, messages: Prompt) -> ChatRequest:
    """The summary is for the gateway, so the caller's sampling settings do not apply. The model's own settings do."""
    given = prompt.plan.prompt.fields
    fields = prompt.plan.model.engine_defaults | {
        name: given[name] for name in ("model", "cache_salt", "priority") if name in given
    }
    return ChatRequest(messages, NO_TOOLS, fields | {"stream": False})


def _messages_from(role: str, entries: Sequence[Entry]) -> list[Message]:
    return [entry for entry in entries if isinstance(entry, Message) and entry.role == role]


async def _summarise(generator: Generator, entries: list[Entry]) -> str:
    try:
        return await _ask(generator, summary_request(generator.prompt, entries))
    except EngineError as error:
        if not (error.is_overflow or error.is_about_media):
            raise
    # It does not fit at once, so it is read piece by piece, each with the summary of those before it.
    document, summary = rewrites.as_text(entries), ""
    start, size = 0, len(document) // 2 + 1
    while start < len(document):
        earlier = f"A summary of the conversation up to here:\n{summary}" if summary else None
        text = joined([earlier, f"The conversation:\n{document[start : start + size]}", _ASK])
        try:
            summary = await _ask(generator, _request(generator.prompt, Prompt.of([{"role": "user", "content": text}])))
            start += size
        except EngineError as error:
            if not error.is_overflow or size < _SHORTEST_PIECE:
                raise
            size //= 2
    return summary


async def _ask(generator: Generator, request: ChatRequest) -> str:
    """Runs a generation that sends no event, and returns its text."""
    output, client = OutputBuilder.discarded(), replace(generator.client, flush=None)
    reply = await client.generate(request, lambda: ChunkAssembler(output, ReplyOptions(NO_TOOLS, draft=True)))
    if reply.incomplete_reason == "max_output_tokens":
        # The window ended within the summary. To keep that would lose the rest in silence.
        raise EngineError(400, "context_length_exceeded", "The model's context has no room for a summary.")
    if not reply.text.strip():
        raise ApiError(502, "engine_error", "The model wrote an empty summary, so the history was not compacted.")
    return reply.text.strip()
