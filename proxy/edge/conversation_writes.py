"""The writes of the conversation routes that a retry could double."""

from contextlib import nullcontext
from functools import partial

from msgspec import Raw

from proxy.edge.gateway import Gateway
from proxy.edge.idempotency import acquire_key, has_key
from proxy.edge.request import Request
from proxy.store.backend import StoreError
from proxy.store.catalog import Owner
from proxy.store.conversations import Conversation
from proxy.store.doubt import retract, until_certain
from proxy.store.records import ItemsRecord
from proxy.store.turns import Address
from proxy.turn.idempotency import KeyNote, Stored
from proxy.wire.codec import Json
from proxy.wire.ids import new_locator


async def create_once(
    request: Request, gateway: Gateway, members: dict[str, Raw], metadata: Json, items: bytes | None
) -> Json:
    """Makes a conversation, or returns the one that was made under the request's key."""
    conversations, tenant = gateway.store.conversations, request.caller.tenant
    owner = Owner(request.caller.account, request.caller.user)
    await gateway.store.quota.check(owner.team, len(items or b""))
    if not has_key(request):
        return await conversations.create(tenant, owner, metadata, items)

    async def look_up(_: str) -> Stored:
        return Stored.NOTHING  # If a lost try made one, nobody knows its id.

    if isinstance(key := await acquire_key(request, gateway, members, "", look_up), KeyNote):
        return (await conversations.get(tenant, key.id)).fields
    async with key.claim:
        fields = await conversations.create(tenant, owner, metadata, items)
        key.note.id = fields["id"]
        key.keep()
    return fields


async def add_once(
    request: Request, gateway: Gateway, members: dict[str, Raw], conversation: Conversation, items: bytes
) -> Address:
    """Adds items, unless that was done under the request's key, and returns where they are. A failure adds none."""
    store, address_of = gateway.store, partial(Address, conversation.partition)
    owner = Owner(request.caller.account, request.caller.user)
    await store.quota.check(owner.team, len(items))

    async def look_up(name: str) -> Stored:
        (row,) = await store.backend.read([(conversation.partition, address_of(name).items)])
        return Stored.RESULT if row else Stored.NOTHING

    name = new_locator().turn
    key = await acquire_key(request, gateway, members, name, look_up) if has_key(request) else None
    if isinstance(key, KeyNote):
        return address_of(key.id)
    address = address_of(key.note.id if key else name)
    measure = partial(gateway.loader.size_with, request.caller.tenant, items=items)
    async with key.claim if key else nullcontext():
        try:
            record = ItemsRecord(Raw(items))
            await until_certain(partial(store.conversations.add_items, conversation, address, owner, record, measure))
        except StoreError as error:
            if error.in_doubt or error.code != "store_full":
                retraction = gateway.resources.tasks.spawn(retract(store, address, conversation))
                if key:
                    key.claim.end_after(retraction)
            raise
        if key:
            key.keep()
    return address
