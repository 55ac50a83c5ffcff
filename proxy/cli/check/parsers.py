"""Tells from a reply, and from what the gateway had to mend in it, whether the engine's parsers suit its model."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from proxy.cli.check.findings import Verdict
from proxy.translation.chunk_assembler import ChunkAssembler
from proxy.translation.dialects import REASONING_TAGS
from proxy.translation.repair.slips import Slip
from proxy.translation.toolset import Tool
from proxy.wire.codec import parse_leniently
from proxy.wire.errors import quoted

FEWEST_TOOL_TOKENS = 5
"""A tool's declaration takes more than this, and so does a call."""

_MENDED = "The gateway mends that, but a parser is better"


class Diagnosis(NamedTuple):
    """What a trial saw. `cause` names the fix, where the trial's own topic does not."""

    verdict: Verdict
    seen: str
    cause: str | None = None


def diagnose_call(reply: ChunkAssembler, tool: Tool) -> Diagnosis | None:
    """How the reply's call to `tool` came. None if it shows no sign of one."""
    for call in (accepted.written for accepted in reply.calls.accepted if accepted.tool is tool):
        if Slip.CALL_AS_TEXT in reply.repairs:
            return Diagnosis("warn", f"the call came as text. {_MENDED}")
        if Slip.CALL_IN_REASONING in reply.repairs:
            return Diagnosis("warn", f"the call came inside the reasoning. {_MENDED}", "call in reasoning")
        if isinstance(parse_leniently(call.arguments), dict):
            return Diagnosis("ok", f"{call.name}({' '.join(call.arguments.split())})")
    if reply.incomplete_reason:
        return None
    if made := reply.calls.made:
        return Diagnosis("FAIL", f"the call came garbled: {quoted(made[0].name + made[0].arguments)}")
    if reply.has_unreadable_call:
        return Diagnosis("FAIL", "the model began a call that neither the engine nor the gateway can read")
    if tool.key.name in reply.text and re.search(r"[{<]|\w\(", reply.text):
        return Diagnosis("FAIL", f"the call came as text that the gateway cannot read: {quoted(reply.text)}")
    written = (reply.usage and reply.usage.completion_tokens) or 0
    if written > FEWEST_TOOL_TOKENS and not (reply.text.strip() or reply.has_reasoning):
        return Diagnosis("FAIL", f"the model wrote {written} tokens and none came, as with another model's parser")
    return None


def diagnose_reasoning(replies: Iterable[ChunkAssembler]) -> Diagnosis | None:
    """How the reasoning in these replies came. None if they have none."""
    parsed = None
    for reply in replies:
        if closer := next((tag for tag in REASONING_TAGS.values() if tag in reply.text), None):
            return Diagnosis("warn", f"it came as text up to {closer}, which clients will see in a streamed answer")
        if Slip.REASONING_AS_TEXT in reply.repairs:
            return Diagnosis("warn", f"it came as text. {_MENDED}")
        if reply.has_reasoning:
            parsed = Diagnosis("ok", "it comes apart from the answer")
    return parsed
