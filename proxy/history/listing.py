"""Stored items as the API lists them: each with a type, an id, and content as parts."""

import re
from typing import NamedTuple

from proxy.store.item_rows import whole_key
from proxy.store.turns import Address
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.wire.codec import Json

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call_output": "fco", "custom_tool_call_output": "ctco"}
_PREFIXES |= {kind.item_type: kind.id_prefix for kind in CLIENT_TOOL_KINDS.values()}
_OWN_ID = re.compile(r"[a-z]+_[0-9a-f]{48}i([0-9a-f]{1,8})")
_WITH_STATUS = ("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


class ListedItem(NamedTuple):
    """One item of a listing, with the key of its row and its position there."""

    item: Json
    key: str
    position: int


def own_id(partition: str, key: str, position: int, kind: str) -> str:
    """The id that an item's place gives it. It goes by this one unless it came with another."""
    return Address.of_row(partition, whole_key(key)).locator.id(_PREFIXES.get(kind, "item"), f"i{position:x}")


def position_in(item_id: str) -> int | None:
    """The position that an id names, if it is one that `own_id` made."""
    return int(match[1], 16) if (match := _OWN_ID.fullmatch(item_id)) else None


def as_listed(item: Json, own_id: str) -> Json:
    """An item with the id, status and parts that the API's lists give it."""
    listed = {name: value for name, value in item.items() if value is not None}
    if not isinstance(listed.get("id"), str) or not listed["id"]:
        listed["id"] = own_id
    if listed["type"] in _WITH_STATUS:
        listed.setdefault("status", "completed")
    if listed["type"] == "reasoning":
        listed.setdefault("summary", [])
    if listed["type"] == "message":
        content = listed.get("content", [])
        parts = [{"text": content}] if isinstance(content, str) else content
        listed["content"] = [_part(part, listed["role"]) for part in parts]
    return listed


def _part(part: Json, role: str) -> Json:
    part = {name: value for name, value in part.items() if value is not None}
    if part.get("type") == "input_image":
        return {"detail": "auto"} | part
    if "text" not in part or part.get("type") == "refusal":
        return part
    if role == "assistant":
        return {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
    return {"type": "input_text", "text": part["text"]}


def as_list(items: list[Json], has_more: bool = False) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}
