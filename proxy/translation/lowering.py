"""Lowers items to entries: each of the API's item types becomes messages, reasoning, calls and results."""

import re
from collections.abc import Iterable, Sequence
from typing import assert_never

import msgspec

from proxy.translation.entries import (
    CompactionTrigger,
    Content,
    ControlItem,
    Entry,
    Message,
    Reasoning,
    Summary,
    ToolCall,
    ToolKey,
    ToolResult,
)
from proxy.translation.hosted_items import HostedItem
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS, KIND_OF_ITEM
from proxy.translation.toolset import function_name, functions_of
from proxy.wire import items
from proxy.wire.codec import encode
from proxy.wire.errors import invalid, quoted

_THINKING = re.compile(r"\s*<think>\n?(.*?)\n?</think>\s*", re.DOTALL)
_CUT_OFF = ("incomplete", "in_progress")


def lower(item: items.Item | HostedItem, place: str) -> Sequence[Entry]:
    """The entries that an item adds to a history. `place` is where the item stands in the request, for errors."""
    match item:
        case items.Message():
            return _message(item, place)
        case items.NamedCall():
            kind = KIND_OF_ITEM[item.type]
            key = ToolKey(kind, item.namespace or None, item.name)
            return [
                ToolCall(
                    item.call_id,
                    key,
                    CLIENT_TOOL_KINDS[kind].replay(item.arguments or item.input),
                    item.status in _CUT_OFF,
                )
            ]
        case items.ToolOutput():
            return [_output(item, place)]
        case items.ReasoningItem(has_state=True, opened=bytes(opened)):
            return [msgspec.json.decode(opened, type=Reasoning)]
        case items.ReasoningItem():
            text = item.opened.decode() if item.opened else _lines(item.content) or _lines(item.summary)
            return [Reasoning(text)] if text else []
        case items.BuiltinCall():
            if item.execution == "server":  # Another provider ran it.
                return []
            kind = KIND_OF_ITEM[item.type]
            call_id = item.call_id or item.id or ""
            arguments = CLIENT_TOOL_KINDS[kind].replay(item.action or item.operation or item.arguments)
            return [ToolCall(call_id, ToolKey(kind, None, kind), arguments, item.status in _CUT_OFF)]
        case items.ShellOutput():
            return [ToolResult(item.call_id, [_shell_text(item.output)])]
        case items.ToolSearchOutput():
            return _search_output(item)
        case items.AgentMessage():
            heading = f"Message from agent {item.author or 'unknown'} to {item.recipient or 'you'}:"
            return [Message("user", [heading, *_pieces(item.content, f"{place}.content")])]
        case items.Compaction():
            return [_summary(item, place)]
        case items.CompactionTrigger():
            return [CompactionTrigger()]
        case items.AdditionalTools() | items.ConfigurationUpdate():
            return [ControlItem(item)]
        case HostedItem():
            return item.entries()
        case items.ForeignCall():
            return []
    assert_never(item)


def _message(item: items.Message, place: str) -> Sequence[Entry]:
    pieces = _pieces(item.content, f"{place}.content")
    if item.role == "user":
        return [Message("user", pieces)]
    texts = [piece for piece in pieces if isinstance(piece, str) and piece]
    entries: list[Entry] = []
    if item.role != "assistant":
        entries += [Message("system", [*texts])] if texts else []
    elif text := "".join(texts):
        # pydantic-ai replays reasoning as a message that holds nothing but think tags.
        thinking = _THINKING.match(text)
        if not thinking or thinking.end() < len(text):
            entries.append(Message("assistant", [text]))
        elif thinking[1].strip():
            entries.append(Reasoning(thinking[1]))
    # Chat templates take images and audio from the user alone.
    if media := [piece for piece in pieces if not isinstance(piece, str)]:
        entries.append(Message("user", [f"Attached to the {item.role} message above:", *media]))
    return entries


def _pieces(content: str | Iterable[items.Part] | None, place: str) -> list[Content]:
    if isinstance(content, str):
        return [content]
    return [_piece(part, place, index) for index, part in enumerate(content or ())]


def _piece(part: items.Part, place: str, index: int) -> Content:
    match part:
        case items.ImagePart(url=str(url)) if url:
            detail = {"detail": part.detail} if part.detail in ("low", "high") else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        case items.ImagePart():
            problem = (
                f"names file_id {quoted(part.file_id)}, and there is no file store" if part.file_id else "is empty"
            )
            param = f"{place}[{index}].{'file_id' if part.file_id else 'image_url'}"
            raise invalid(param, f"The image at '{place}[{index}]' {problem}. Send it as 'image_url'.")
        case items.AudioPart():
            return {
                "type": "input_audio",
                "input_audio": {"data": part.input_audio.data, "format": part.input_audio.format},
            }
        case items.FilePart():
            return f'<file name="{part.filename or "file"}">\n{part.extracted}\n</file>'
        case items.TextPart(refusal=str(refusal)) if refusal:
            return refusal
    return part.text or ""


def _lines(parts: str | list[items.TextPart] | None) -> str:
    return parts if isinstance(parts, str) else "\n".join(part.text for part in parts or () if part.text)


def _output(item: items.ToolOutput, place: str) -> Entry:
    content = encode(item.content).decode() if isinstance(item.content, dict) else item.content
    pieces = _pieces(content, f"{place}.output")
    if item.type == "apply_patch_call_output":
        pieces.insert(0, f"Patch {item.status or 'completed'}.")
    if call_id := item.call_id or (item.id if item.type == "local_shell_call_output" else None):
        return ToolResult(call_id, pieces)
    return Message("user", [f"Output of {item.name or 'a tool'}:", *pieces])


def _shell_text(output: str | list[items.CommandResult] | None) -> str:
    if isinstance(output, str):
        return output
    reports = []
    for result in output or ():
        outcome = result.outcome or {}
        ending = "timed out" if outcome.get("type") == "timeout" else f"exit code {outcome.get('exit_code', 'unknown')}"
        lines = (result.stdout, f"stderr:\n{result.stderr}" if result.stderr else None, f"[{ending}]")
        reports.append("\n".join(filter(None, lines)))
    return "\n\n".join(reports)


def _search_output(item: items.ToolSearchOutput) -> Sequence[Entry]:
    if item.execution == "server" or not item.call_id:
        return [ControlItem(item)]
    names = [function_name(tool.key) for definition in item.tools or () for tool in functions_of(definition)]
    text = f"These tools can now be called: {', '.join(names)}" if names else "No tool was found."
    return [ControlItem(item), ToolResult(item.call_id, [text])]


def _summary(item: items.Compaction, place: str) -> Summary:
    if item.opened is None:
        message = (
            f"The compaction item at '{place}' cannot be opened: it was made by another service, for another key, or "
            "under a secret that this gateway no longer has. Send the history that it replaced, or start a new thread."
        )
        raise invalid(f"{place}.encrypted_content", message, "invalid_encrypted_content")
    return msgspec.json.decode(item.opened, type=Summary)
