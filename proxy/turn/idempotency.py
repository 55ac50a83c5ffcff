"""An `Idempotency-Key`: the first request that carries it does the work, and a repeat is given what that made."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from hashlib import sha256

import msgspec
from msgspec import Raw, Struct

from proxy.settings import DAY, MIB
from proxy.store.once import ClaimRow, Once, OtherClaim, OwnClaim
from proxy.wire.codec import encode, parse_json
from proxy.wire.errors import ApiError, invalid

HEADER = "Idempotency-Key"
MAX_KEY = 255
_DELIVERY = ("stream", "stream_options")
"""The members that say how a request's answer is sent, and not what it asks."""

_canonical = msgspec.json.Encoder(order="sorted").encode


class Stored(Enum):
    """What the store has under the id that an earlier try was to make."""

    NOTHING = auto()
    REMAINS = auto()
    """A failed or a deleted turn, which keeps the id from being used again."""
    RESULT = auto()


class KeyNote(Struct):
    """What is recorded under a key. It holds no content."""

    fingerprint: str
    id: str
    """The id of what the request makes."""
    ran_tools: bool = False


class KeyClaim:
    """A key that this request holds. Unless `keep` is called, the key is free again when `claim` ends."""

    def __init__(self, claim: OwnClaim, note: KeyNote) -> None:
        self.claim = claim
        self.note = note

    def keep(self) -> None:
        self.claim.outcome = self.note

    def has_run_tools(self) -> bool:
        return self.note.ran_tools

    async def before_tools(self) -> None:
        """Records that a tool is about to run, so that the key is not freed even if this worker is lost."""
        if not self.note.ran_tools:
            self.note.ran_tools = True
            if not await self.claim.update(self.note):
                raise _taken_over()

    async def check(self) -> None:
        """Raises if a repeat has taken this worker for lost, and is doing the work itself."""
        if not await self.claim.holds():
            raise _taken_over()


def _taken_over() -> ApiError:
    message = f"This replica stalled, and a repeat of the request took over its {HEADER}. Send the request again."
    return ApiError(503, "replica_lost", message, retry_after=1)


class IdempotencyKey:
    """One tenant's key for one route."""

    def __init__(self, once: Once, tenant: str, route: str, key: bytes, retention: float) -> None:
        if len(key) > MAX_KEY:
            raise invalid(HEADER, f"An {HEADER} has at most {MAX_KEY} characters.")
        digest = sha256(encode([tenant, route, key])).hexdigest()
        self._once = once
        self._key = key
        self._place = ClaimRow(f"{tenant}.{digest[:16]}", f"k{digest[16:48]}")
        self._lifetime = min(retention, DAY)

    async def acquire(
        self,
        members: dict[str, Raw],
        new_id: str,
        look_up: Callable[[str], Awaitable[Stored]],
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> KeyClaim | KeyNote:
        """Claims the key for the request with these members, or waits for the note of the request that did the work.

        A try that takes over from another takes its id too, if that is unused: the client may have been told it.
        """
        note = KeyNote(await self._fingerprint(members), new_id)
        lost: OtherClaim | None = None
        while not isinstance(held := await self._once.claim(self._place, note, self._lifetime, lost), OwnClaim):
            earlier = held.note(KeyNote)
            if earlier.fingerprint != note.fingerprint:
                message = f"This {HEADER} was used for a request with another body. Use a new key for each request."
                raise invalid(HEADER, message, "idempotency_key_reused")
            on_wait(earlier.id)
            if lost := await self._once.wait(self._place, held):
                earlier = lost.note(KeyNote)
                if lost.is_done or earlier.ran_tools:
                    return earlier
            stored = await look_up(earlier.id)
            if lost and stored is Stored.RESULT:
                return earlier
            note.id = earlier.id if stored is Stored.NOTHING else new_id
        return KeyClaim(held, note)

    async def _fingerprint(self, members: dict[str, Raw]) -> str:
        """A digest of the body, whatever its spacing and order. Without the key, no guess can be tried against it."""
        digest = hmac.new(self._key, digestmod=sha256)
        for name in sorted(members.keys() - _DELIVERY):
            if (member := bytes(members[name])) == b"null":
                continue
            # The request has reserved for parsing its body, and this copy is gone before that is done.
            digest.update(_canonical([name, parse_json(member, name)]))
            if len(member) > MIB:
                await asyncio.sleep(0)
        return digest.hexdigest()[:32]


def not_kept(reason: str) -> ApiError:
    """The refusal of a repeat whose first request was served, but left nothing to give."""
    return invalid(HEADER, f"The request with this {HEADER} has been served already, and {reason}.", "already_served")
