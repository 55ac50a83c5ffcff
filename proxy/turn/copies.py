"""The memory that a turn's prompt takes beside its transcript."""

from proxy.translation.transcript import PLAIN, MessageStyle, Transcript
from proxy.turn.toolsets import DeclaredTools
from proxy.wire.request import Options


def forgets_reasoning(options: Options) -> bool:
    return bool(options.reasoning and options.reasoning.context == "current_turn")


def prompt_memory(options: Options, style: MessageStyle, tools: DeclaredTools, transcript: Transcript) -> int:
    """The bytes of the copies that a shape, renamed tools, dropped reasoning or truncation need, and of tools."""
    copies = 2 if forgets_reasoning(options) else int(style != PLAIN or bool(tools.client.renames))
    copies += options.truncation == "auto"
    return copies * transcript.copy_size + (tools.size if transcript.control_items.declarations else 0)
