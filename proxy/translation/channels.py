"""The texts of output items that stream, and the events that carry each."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Channel:
    """A text that streams: a field of an item or, if there is a `part_type`, of one of the item's parts."""

    delta_event: str
    field: str
    part_type: str = ""
    parts: str = "content"
    """The item's list of parts."""
    part_event: str = "response.content_part"

    @property
    def done_event(self) -> str:
        return self.delta_event.removesuffix("delta") + "done"


TEXT = Channel("response.output_text.delta", "text", "output_text")
REFUSAL = Channel("response.refusal.delta", "refusal", "refusal")
SUMMARY = Channel(
    "response.reasoning_summary_text.delta", "text", "summary_text", "summary", "response.reasoning_summary_part"
)
REASONING_TEXT = Channel("response.reasoning_text.delta", "text", "reasoning_text")
ARGUMENTS = Channel("response.function_call_arguments.delta", "arguments")
INPUT = Channel("response.custom_tool_call_input.delta", "input")

MODEL_CHANNELS = (TEXT, REFUSAL, SUMMARY, REASONING_TEXT, ARGUMENTS, INPUT)
REASONING_CHANNELS = {"summary": SUMMARY, "content": REASONING_TEXT, "hidden": None}
"""The channel for each way of showing reasoning."""
