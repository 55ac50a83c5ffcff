"""What translation needs to know of the items of a tool that the gateway runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar

from proxy.translation.channels import Channel
from proxy.translation.entries import Entry
from proxy.wire.codec import Json


class ItemRole(Enum):
    """Where a hosted item stands in the tool loop."""

    SETUP = auto()
    """It comes before the model is asked, as a listing of tools does."""
    CALL = auto()
    """It is a call that the gateway ran, with its result. The model is then asked again."""
    APPROVAL = auto()
    """It asks the client about a call, or is the client's answer."""


class HostedItem(ABC):
    """The base of an item that belongs to a hosted tool. A subclass is a dataclass that pydantic can validate."""

    __slots__ = ()

    item_role: ClassVar[ItemRole]
    channels: ClassVar[Sequence[Channel]] = ()
    """The texts of the item that stream."""
    when_cut_off: ClassVar[Json] = {}
    """Fields that mark an item with no `status` as unfinished, where it has not set them itself."""
    progress_event: ClassVar[str] = ""
    """What the type of its `in_progress`, `completed` and `failed` events starts with, if it has those."""
    approval_field: ClassVar[str] = ""
    """The field with the id of the approval that it is about. Deleting the item erases that call's recorded result."""

    @abstractmethod
    def entries(self) -> Sequence[Entry]:
        """What the item is in a history. For a call, that is the call and the result that the model saw."""


type HostedItemTypes = Mapping[str, type[HostedItem]]
"""The class of each hosted item `type`."""
