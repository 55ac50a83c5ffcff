"""The routes under /v1/conversations."""

from msgspec import Raw
from pydantic import TypeAdapter

from proxy.edge.conversation_writes import add_once, create_once
from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import Response, json_response
from proxy.history.listing import ListedItem, as_list, as_listed, own_id
from proxy.history.listing_cache import Listing
from proxy.history.loader import lost_items
from proxy.store.conversations import Conversation
from proxy.turn.approvals import erase_results, erase_results_in
from proxy.wire.codec import Json, decode, parse_member, validate
from proxy.wire.errors import missing, not_found
from proxy.wire.items import fill_type
from proxy.wire.request import Metadata

_METADATA: TypeAdapter[Json | None] = TypeAdapter(Metadata | None)


def _metadata(members: dict[str, Raw]) -> Json:
    return validate(_METADATA, parse_member(members, "metadata"), "metadata") or {}


async def _items(request: Request, gateway: Gateway, members: dict[str, Raw]) -> bytes | None:
    """The body's `items`, checked and ready to store, or None if it has none."""
    sent = bytes(members.get("items", b"null"))
    if sent == b"null":
        return None
    items = await gateway.inputs.conversation_items(request.caller.tenant, sent)
    return items if b"{" in items else None


async def _conversation(request: Request, gateway: Gateway) -> Conversation:
    return await gateway.store.conversations.get(request.caller.tenant, request.path_param("id"))


async def create(request: Request, gateway: Gateway) -> Response:
    members = await request.members()
    metadata, items = _metadata(members), await _items(request, gateway, members)
    return json_response(await create_once(request, gateway, members, metadata, items))


async def retrieve(request: Request, gateway: Gateway) -> Response:
    return json_response((await _conversation(request, gateway)).fields)


async def update(request: Request, gateway: Gateway) -> Response:
    conversation = await _conversation(request, gateway)
    if "metadata" not in (members := await request.members()):
        raise missing("metadata")
    return json_response(await gateway.store.conversations.set_metadata(conversation, _metadata(members)))


async def delete(request: Request, gateway: Gateway) -> Response:
    conversation = await _conversation(request, gateway)
    await erase_results_in(gateway.resources, conversation.partition, conversation.newest, ancestors=True)
    await gateway.store.conversations.delete(conversation)
    return json_response({"id": request.path_param("id"), "object": "conversation.deleted", "deleted": True})


async def add_items(request: Request, gateway: Gateway) -> Response:
    conversation = await _conversation(request, gateway)
    if "items" not in (members := await request.members()):
        raise missing("items")
    added: list[Json] = []
    if items := await _items(request, gateway, members):
        address = await add_once(request, gateway, members, conversation, items)
        for position, item in enumerate(decode(items)):
            added.append(as_listed(item, own_id(address.partition, address.items, position, fill_type(item))))
    return json_response(as_list(added))


async def _listing(request: Request, gateway: Gateway) -> tuple[Conversation, Listing]:
    conversation = await _conversation(request, gateway)
    if (listing := await gateway.listings.up_to(conversation.partition, conversation.newest)) is None:
        raise lost_items(request.path_param("id"))
    return conversation, listing


async def list_items(request: Request, gateway: Gateway) -> Response:
    _, listing = await _listing(request, gateway)
    return json_response(await listing.page(*request.page_options()))


async def _item(request: Request, gateway: Gateway) -> tuple[Conversation, ListedItem]:
    conversation, listing = await _listing(request, gateway)
    if listed := await listing.find(request.path_param("item")):
        return conversation, listed
    raise not_found("item", request.path_param("item"))


async def retrieve_item(request: Request, gateway: Gateway) -> Response:
    _, listed = await _item(request, gateway)
    return json_response(listed.item)


async def delete_item(request: Request, gateway: Gateway) -> Response:
    conversation, listed = await _item(request, gateway)
    await erase_results(gateway.resources, request.caller.tenant, [listed.item])
    await gateway.store.conversations.delete_item(conversation, listed.key, listed.position)
    return json_response(conversation.fields)
