"""The control items of a history, kept so that a turn pays only for those that it adds."""

from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec import Struct, field

from proxy.translation.entries import ControlItem
from proxy.translation.footprint import footprint
from proxy.wire import items


class Link(Struct, frozen=True, eq=False):
    """Some items, after those of the link before. Histories that fork share their earlier links."""

    before: "Link | None"
    added: Sequence[ControlItem]
    name: object = field(default_factory=object)
    """Stands for the link in a cache's key, without keeping its items alive."""

    __repr__ = object.__repr__  # The default would recurse down the whole chain.


def newest_first(link: Link | None) -> Iterator[Link]:
    while link:
        yield link
        link = link.before


def oldest_first(link: Link | None) -> Iterator[ControlItem]:
    return chain.from_iterable(each.added for each in reversed(list(newest_first(link))))


class ControlItems(Struct, frozen=True, eq=False):
    """The control items that are in force. Iteration leaves out those that only change the tools."""

    declarations: Link | None = None
    """The items that add or remove tools."""
    footprint: int = 0
    _hosted: Link | None = None
    _settings: Sequence[ControlItem] = ()
    """The updates that set the effort and the text format last."""

    def __bool__(self) -> bool:
        return bool(self._hosted or self._settings)

    def __iter__(self) -> Iterator[ControlItem]:
        return chain(self._settings, oldest_first(self._hosted))

    def __reversed__(self) -> Iterator[ControlItem]:
        hosted = chain.from_iterable(reversed(link.added) for link in newest_first(self._hosted))
        return chain(hosted, reversed(self._settings))

    def extend(self, added: Sequence[ControlItem]) -> "ControlItems":
        if not added:
            return self
        declaring, hosted, updates = [], [], list(self._settings)
        for control in added:
            match control.item:
                case items.ConfigurationUpdate(tools=tools):
                    updates.append(control)
                    declaring += [control] if tools or control.encoded else []
                case items.AdditionalTools() | items.ToolSearchOutput():
                    declaring.append(control)
                case _:
                    hosted.append(control)
        return ControlItems(
            Link(self.declarations, declaring) if declaring else self.declarations,
            self.footprint + footprint(added),
            Link(self._hosted, hosted) if hosted else self._hosted,
            _last_settings(updates),
        )


def _last_settings(updates: list[ControlItem]) -> list[ControlItem]:
    effort = text_format = None
    for control in updates:
        if isinstance(update := control.item, items.ConfigurationUpdate):
            effort = control if update.reasoning and update.reasoning.effort else effort
            text_format = control if update.text and update.text.format else text_format
    return [control for control in updates if control in (effort, text_format)]
