"""The rules for checkpoints, which spare a load the rows that a compaction has replaced.

A checkpoint is a copy of the few items that outlast the compaction, such as system messages. It is only a cache: any
deletion in its partition erases it, and whoever finds none works it out again from the rows.
"""

from msgspec import Raw, Struct

from proxy.bounds.holding import Holding
from proxy.settings import LiveSettings
from proxy.store.backend import VERSION, Backend, Guard, Put, Renew, SetState, Transaction
from proxy.store.reading import read_row
from proxy.store.records import expiry, inflate_value, pack_value
from proxy.store.turns import CHECKPOINT_KEYS, DONE

CHECKPOINTED = f"{DONE} checkpoint"
"""The state of a row for which a checkpoint has been stored. A walk pauses there."""


class Checkpoint(Struct):
    """What outlasts the compaction item at `position` in the row `key`, while the partition is at `version`."""

    key: str
    version: str
    position: int
    lasting: list[Raw]


def _slot(key: str) -> str:
    return CHECKPOINT_KEYS[int(key[1], 16)]


class Checkpoints:
    """Stores and reads checkpoints. A partition has a fixed set of keys for them, so a deletion can name them all."""

    def __init__(self, backend: Backend, settings: LiveSettings) -> None:
        self._backend = backend
        self._settings = settings

    async def get(self, partition: str, key: str, version: str, held: Holding) -> Checkpoint | None:
        if (row := await read_row(self._backend, partition, _slot(key), held)) is None or row.state != key:
            return None
        checkpoint = await inflate_value(row.data, Checkpoint, held)
        return checkpoint if checkpoint.version == version else None

    async def put(self, partition: str, checkpoint: Checkpoint, state: str) -> None:
        """Stores a checkpoint for a row that was read in `state`, unless something has been deleted since."""
        variants, key = self._settings.current.variants(), checkpoint.key
        expires = expiry(min(min(each.retention, each.conversation_retention or each.retention) for each in variants))
        writes = [Put(_slot(key), key, data=await pack_value(checkpoint)), Renew(_slot(key), expires)]
        guards = [Guard(VERSION, checkpoint.version or None), Guard(key, state)]
        await self._backend.apply(partition, Transaction([*writes, SetState(key, CHECKPOINTED)], guards))
