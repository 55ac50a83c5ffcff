"""A response's output items. Items and their events are made together here, so they cannot disagree."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Self

from proxy.translation.channels import ARGUMENTS, INPUT, MODEL_CHANNELS, REASONING_TEXT, REFUSAL, SUMMARY, TEXT, Channel
from proxy.translation.entries import Reasoning
from proxy.translation.events import EventBuffer
from proxy.translation.hosted_items import HostedItemTypes
from proxy.wire.codec import Json, encode
from proxy.wire.events import ITEM_ADDED, ITEM_DONE, ContentEvent, DeltaEvent, Event, ItemEvent, Position
from proxy.wire.ids import Locator, new_locator

_CHANNELS_OF = {
    "message": (TEXT, REFUSAL),
    "function_call": (ARGUMENTS,),
    "custom_tool_call": (INPUT,),
}


class OpenItem:
    """An output item that is still being written.

    Events hold shallow copies of the item and its parts, so a list in either is replaced and never changed in place.
    """

    __slots__ = ("_channel", "_events", "_fragments", "_logprobs", "_position", "_target", "index", "item")

    def __init__(self, events: EventBuffer, item: Json, index: int) -> None:
        self.item = item
        self.index = index
        self._events = events
        self._channel: Channel | None = None
        self._fragments: list[str] = []
        self._logprobs: list[Json] = []
        self._target = item
        """The item or the part whose text is being written."""
        self._position = Position(item["id"], index)

    def write(self, channel: Channel, text: str, logprobs: Sequence[Json] = ()) -> None:
        """Adds to a text of the item. Writing to another channel ends the text before."""
        if channel is not self._channel:
            self._begin_text(channel)
        self._fragments.append(text)
        if logprobs:
            self._logprobs += logprobs
        if (events := self._events).enabled:  # As `emit` does, without a call with variable arguments for each token.
            shown = logprobs if channel is TEXT else None
            events.pending.append(DeltaEvent(channel.delta_event, events.next_sequence, self._position, text, shown))
            events.next_sequence += 1

    def report_progress(self, kind: str) -> None:
        """Emits an event that has nothing but its type, such as a hosted call's `in_progress`."""
        self._events.emit(ContentEvent, kind, Position(self.item["id"], self.index), {})

    def _begin_text(self, channel: Channel) -> None:
        self.end_text()
        self._channel, self._target = channel, self.item
        if not channel.part_type:
            self._position = Position(self.item["id"], self.index)
            return
        part = self._target = {"type": channel.part_type, channel.field: ""}
        if channel is TEXT:
            self._target |= {"annotations": [], "logprobs": []}
        parts = self.item[channel.parts]
        self.item[channel.parts] = [*parts, part]
        self._position = Position(self.item["id"], self.index, **{f"{channel.parts}_index": len(parts)})
        self._events.emit(ContentEvent, f"{channel.part_event}.added", self._position, {"part": part.copy()})

    def end_text(self) -> None:
        if (channel := self._channel) is None:
            return
        whole: Json = {channel.field: "".join(self._fragments)}
        if channel is TEXT:
            whole["logprobs"] = self._logprobs
        self._target |= whole
        self._channel, self._fragments, self._logprobs = None, [], []
        if channel is ARGUMENTS:
            whole["name"] = self.item["name"]
        self._events.emit(ContentEvent, channel.done_event, self._position, whole)
        if channel.part_type:
            self._events.emit(ContentEvent, f"{channel.part_event}.done", self._position, {"part": self._target})


class OutputBuilder:
    """Builds the `output` of one response, and emits the event for each step."""

    def __init__(
        self,
        locator: Locator,
        events: EventBuffer,
        seal: Callable[[str, bytes], str | None],
        hosted: HostedItemTypes,
        model: str = "",
        reasoning_channel: Channel | None = SUMMARY,
    ) -> None:
        """`seal` encrypts bytes for a purpose, or returns None if it cannot yet.

        `reasoning_channel` is where the client is shown the reasoning of `model`, if anywhere.
        """
        self.items: list[Json] = []
        self.model = model
        self.reasoning_channel = reasoning_channel
        self._to_seal: dict[int, Callable[[], Reasoning]] = {}
        self._events = events
        self._locator = locator
        self._seal = seal
        self._hosted = hosted
        self._open: dict[int, OpenItem] = {}

    @classmethod
    def discarded(cls) -> Self:
        """The output of a generation that no client sees, such as a summary."""
        return cls(new_locator(), EventBuffer(enabled=False), lambda *_: None, {})

    def next_id(self, prefix: str) -> str:
        """The id for the item that is opened next."""
        return self._locator.id(prefix, f"{len(self.items):03x}")

    def open(self, item: Json) -> OpenItem:
        index = len(self.items)
        self.items.append(item)
        self._events.emit(ItemEvent, ITEM_ADDED, index, item.copy())
        opened = self._open[index] = OpenItem(self._events, item, index)
        return opened

    def open_reasoning(self, to_seal: Callable[[], Reasoning]) -> OpenItem:
        """Opens a reasoning item. When it closes, even by `abandon`, `to_seal` gives its `encrypted_content`."""
        item: Json = {"type": "reasoning", "id": self.next_id("rs"), "summary": []}
        if self.reasoning_channel:
            item[self.reasoning_channel.parts] = []
        self._to_seal[len(self.items)] = to_seal
        return self.open(item)

    def close(self, opened: OpenItem, status: str = "completed") -> None:
        opened.end_text()
        item = opened.item
        if "status" in item:
            unfinished_patch = status == "incomplete" and item["type"] == "apply_patch_call"
            item["status"] = "in_progress" if unfinished_patch else status  # That type has no `incomplete`.
        elif status == "incomplete" and (hosted := self._hosted.get(item["type"])):
            item |= hosted.when_cut_off | item
        if item["type"] == "reasoning" and (sealed := self._sealed_reasoning(opened)):
            item["encrypted_content"] = sealed
        del self._open[opened.index]
        self._events.emit(ItemEvent, ITEM_DONE, opened.index, item)

    def _sealed_reasoning(self, opened: OpenItem) -> str | None:
        if to_seal := self._to_seal.pop(opened.index, None):
            reasoning = to_seal()
        else:  # It was restored from its events, which have only what was shown.
            reasoning = Reasoning(
                "".join(part["text"] for _, part in _texts_in(opened.item, _channels_of(opened.item)))
            )
        if reasoning.state:
            return self._seal("state", encode(reasoning))
        return self._seal("reasoning", reasoning.text.encode()) if reasoning.text else None

    def abandon(self) -> None:
        """Closes every open item as incomplete, so that even a stream that failed is well formed."""
        for opened in list(self._open.values()):
            self.close(opened, "incomplete")

    def replay(self, item: Json) -> None:
        """Adds an item that is finished already, with the events that it had when it was made."""
        hosted = self._hosted.get(item["type"])
        channels = hosted.channels if hosted else _channels_of(item)
        empty: Json = {"status": "in_progress"} if "status" in item else {}
        for channel in channels:
            empty[channel.parts if channel.part_type else channel.field] = [] if channel.part_type else ""
        opened = self.open(item | empty)
        if hosted and hosted.progress_event:
            opened.report_progress(f"{hosted.progress_event}.in_progress")
        for channel, holder in _texts_in(item, channels):
            opened.write(channel, holder[channel.field], holder.get("logprobs") or ())
            opened.end_text()
        if hosted and hosted.progress_event and item.get("status") != "incomplete":
            opened.report_progress(f"{hosted.progress_event}.{'failed' if item.get('error') else 'completed'}")
        self.items[self._open.pop(opened.index).index] = item
        self._events.emit(ItemEvent, ITEM_DONE, opened.index, item)

    def restore(self, events: Iterable[Event]) -> None:
        """Rebuilds the output from the events that another process emitted, without emitting them again."""
        channels = [*MODEL_CHANNELS, *chain.from_iterable(item.channels for item in self._hosted.values())]
        by_delta_event = {channel.delta_event: channel for channel in channels}
        done_events = {channel.done_event for channel in channels}
        enabled, self._events.enabled = self._events.enabled, False
        for event in events:
            match event:
                case ItemEvent() if event.type == ITEM_ADDED:
                    self.open(event.item)
                case ItemEvent():
                    self.items[self._open.pop(event.output_index).index] = event.item
                case DeltaEvent():
                    opened = self._open[event.position.output_index]
                    opened.write(by_delta_event[event.type], event.delta, event.logprobs or ())
                case ContentEvent() if event.type in done_events:
                    self._open[event.position.output_index].end_text()
        self._events.enabled = enabled


def _channels_of(item: Json) -> Sequence[Channel]:
    if item["type"] != "reasoning":
        return _CHANNELS_OF.get(item["type"], ())
    # Stored items may have their text in both places. Only the summary was streamed.
    return (SUMMARY,) if item["summary"] or "content" not in item else (REASONING_TEXT,)


def _texts_in(item: Json, channels: Sequence[Channel]) -> list[tuple[Channel, Json]]:
    """Each text of an item in order, as its channel and the item or part that holds it."""
    by_part = {channel.part_type: channel for channel in channels if channel.part_type}
    lists = dict.fromkeys(channel.parts for channel in by_part.values())
    texts = [(channel, item) for channel in channels if not channel.part_type]
    return texts + [(by_part[part["type"]], part) for name in lists for part in item[name]]
