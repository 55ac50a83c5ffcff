"""One adapter for each kind of tool that the client runs. An engine sees them all as plain functions.

An adapter replays a past call as a function's arguments, and restores a model's arguments as the client's item.
Restoring raises InvalidArguments where the item would be a guess, or would do nothing.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxy.translation.channels import ARGUMENTS, INPUT, Channel
from proxy.translation.repair import patches
from proxy.translation.repair.slips import InvalidArguments
from proxy.wire.codec import Json, encode, is_object, parse_leniently
from proxy.wire.items import Payload


@dataclass(frozen=True, slots=True)
class ClientToolKind:
    """The adapter for one kind of tool that the client runs.

    `replay` turns a past call's payload into a function's arguments, and `form` turns a model's arguments into the
    item.
    """

    item_type: str
    id_prefix: str
    replay: Callable[[Payload], str]
    form: Channel | Callable[[str], Json]
    """How arguments reach the item: as text on this channel, or as the fields that this function makes of them."""
    description: str = ""
    parameters: Json | None = None


def object_schema(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def as_arguments(payload: Payload) -> str:
    """A past call's payload as a JSON object. Engines refuse a history with any other arguments, on every turn."""
    if isinstance(payload, str):
        if is_object(payload):
            return payload
        payload = _object(payload)
    return encode(payload or {}).decode()


def _object(arguments: str) -> Json:
    value = parse_leniently(arguments)
    return value if isinstance(value, dict) else {}


def _without_nulls(payload: Payload) -> str:
    if isinstance(payload, dict):
        payload = {key: value for key, value in payload.items() if value is not None}
    return as_arguments(payload)


def _whole_number(value: Any) -> int | None:
    return value if type(value) is int else None


def _replay_custom(payload: Payload) -> str:
    return encode({"input": payload or ""}).decode()


def _first_of(given: Json, name: str, *other_names: str) -> Any:
    if not (value := next(filter(None, map(given.get, (name, *other_names))), None)):
        raise InvalidArguments(f"'{name}' is missing")
    return value


def _restore_shell(arguments: str) -> Json:
    given = _object(arguments)
    commands = _first_of(given, "commands", "cmd", "command")
    if not isinstance(commands, list):
        commands = [commands]
    elif "commands" not in given and " " not in str(commands[0]):  # A program and its arguments.
        commands = [shlex.join(map(str, commands))]
    if not all(isinstance(command, str) and command.strip() for command in commands):
        raise InvalidArguments("each of 'commands' must be a command line")
    action = {
        "commands": commands,
        "timeout_ms": _whole_number(given.get("timeout_ms")),
        "max_output_length": _whole_number(given.get("max_output_length")),
    }
    return {"action": action, "environment": None}


def _restore_local_shell(arguments: str) -> Json:
    given = _object(arguments)
    command = _first_of(given, "command", "cmd")
    env, folder = given.get("env"), given.get("working_directory")
    action = {
        "type": "exec",
        "command": [str(word) for word in command] if isinstance(command, list) else ["sh", "-c", str(command)],
        "env": {name: str(value) for name, value in env.items()} if isinstance(env, dict) else {},
        "timeout_ms": _whole_number(given.get("timeout_ms")),
        "working_directory": folder if isinstance(folder, str) else None,
    }
    return {"action": action}


def _replay_local_shell(payload: Payload) -> str:
    if isinstance(payload, dict):  # The model never wrote these two.
        payload = payload | {"type": None, "env": payload.get("env") or None}
    return _without_nulls(payload)


def _restore_patch(arguments: str) -> Json:
    given = _object(arguments)
    if isinstance(given.get("operation"), dict):
        given = given["operation"]
    kind = str(given.get("type") or given.get("operation") or "").removesuffix("_file")
    if patch := patches.patch_in(given.get("diff") or given.get("input") or given.get("patch")):
        inner = patches.as_operation(patch)
        if given.get("path") not in (None, inner["path"]) or (kind and inner["type"] != f"{kind}_file"):
            raise InvalidArguments("'type' and 'path' are not those of the patch")
        given, kind = inner, inner["type"].removesuffix("_file")
    kind = kind or "update"
    path, diff = given.get("path"), given.get("diff")
    if kind not in ("create", "update", "delete"):
        raise InvalidArguments("'type' must be create_file, update_file or delete_file")
    if not (path and isinstance(path, str)):
        raise InvalidArguments("'path' is missing")
    if kind == "delete":
        return {"operation": {"type": "delete_file", "path": path}}
    if kind == "create" and not diff and isinstance(content := given.get("content"), str):
        diff = "".join(f"+{line}\n" for line in content.removesuffix("\n").split("\n"))
    if not isinstance(diff, str):
        raise InvalidArguments("'diff' is missing")
    if (diff or kind == "update") and (diff.startswith("```") or not re.search("^[+-]", diff, re.MULTILINE)):
        raise InvalidArguments("'diff' must be bare lines, with '+' or '-' before those that change")
    return {"operation": {"type": f"{kind}_file", "path": path, "diff": diff}}


def _restore_search(arguments: str) -> Json:
    return {"execution": "client", "arguments": _object(arguments)}


def _strings(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_TIMEOUT = {"type": "integer", "description": "How long it may run, in milliseconds."}

CLIENT_TOOL_KINDS = {
    "function": ClientToolKind("function_call", "fc", as_arguments, ARGUMENTS),
    "custom": ClientToolKind(
        "custom_tool_call",
        "ctc",
        _replay_custom,
        INPUT,
        parameters=object_schema(
            ["input"], input={"type": "string", "description": "The tool's whole input, as text."}
        ),
    ),
    "shell": ClientToolKind(
        "shell_call",
        "sh",
        _without_nulls,
        _restore_shell,
        "Run shell commands on the user's machine, one after another, and return their output.",
        object_schema(["commands"], commands=_strings("Whole command lines."), timeout_ms=_TIMEOUT),
    ),
    "local_shell": ClientToolKind(
        "local_shell_call",
        "lsh",
        _replay_local_shell,
        _restore_local_shell,
        "Run one program on the user's machine and return its output.",
        object_schema(
            ["command"],
            command=_strings('The program and its arguments, such as ["bash", "-lc", "ls"].'),
            working_directory={"type": "string"},
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": ClientToolKind(
        "apply_patch_call",
        "apc",
        _without_nulls,
        _restore_patch,
        "Create, update or delete one file.",
        object_schema(
            ["type", "path"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path={"type": "string"},
            diff={
                "type": "string",
                "description": "To create: every line of the file, each after a '+'. To update: hunks that start with "
                "a line '@@', then unchanged lines after a space, removed lines after '-' and new lines after '+'.",
            },
        ),
    ),
    "tool_search": ClientToolKind(
        "tool_search_call",
        "tsc",
        as_arguments,
        _restore_search,
        "Search for more tools. Those found can be called afterwards.",
        object_schema(["query"], query={"type": "string"}),
    ),
}

KIND_OF_ITEM = {kind.item_type: name for name, kind in CLIENT_TOOL_KINDS.items()}
