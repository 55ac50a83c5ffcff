"""The tasks, and how an attempt at one is judged. They were written before any model had tried them."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def _tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


# Every task offers all of them, so the engine reads them once.
TOOLS = [
    _tool("get_weather", "Gives the weather in a city.", city=TEXT),
    _tool("set_timer", "Starts a timer.", minutes=WHOLE),
    _tool("convert_money", "Converts between currencies, named by ISO code.", amount=NUMBER, source=TEXT, target=TEXT),
    _tool("read_file", "Gives the text of a file.", path=TEXT),
    _tool("write_file", "Writes text to a file.", path=TEXT, text=TEXT),
    _tool("switch_light", "Turns a room's light on or off.", room=TEXT | {"enum": ["kitchen", "hall"]}, on=FLAG),
    _tool("add_to_basket", "Adds items to the shopping basket.", items={"type": "array", "items": TEXT}),
    _tool("track_order", "Tells where an order is.", order_id=WHOLE),
]


class Call(NamedTuple):
    name: str
    arguments: Any


@dataclass
class Task:
    """A request and the calls that it needs. With a `result`, the model gets that back and has to say `answer`."""

    request: str
    calls: list[Call]
    result: str | None = None
    answer: str = ""


def _call(name: str, **arguments: Any) -> list[Call]:
    return [Call(name, arguments)]


TASKS = [
    Task("What is the weather in Lisbon?", _call("get_weather", city="Lisbon")),
    Task("Do I need an umbrella in Nairobi today?", _call("get_weather", city="Nairobi")),
    Task("Set a timer for 12 minutes.", _call("set_timer", minutes=12)),
    Task("Start a timer for half an hour.", _call("set_timer", minutes=30)),
    Task("Convert 250 USD to EUR.", _call("convert_money", amount=250, source="USD", target="EUR")),
    Task("How much is 19.5 British pounds in yen?", _call("convert_money", amount=19.5, source="GBP", target="JPY")),
    Task("Show me the file src/main.py.", _call("read_file", path="src/main.py")),
    Task("Write the word hello to the file note.txt.", _call("write_file", path="note.txt", text="hello")),
    Task('Save this line to hi.py: print("hi")', _call("write_file", path="hi.py", text='print("hi")')),
    Task("Turn on the kitchen light.", _call("switch_light", room="kitchen", on=True)),
    Task("Switch the light in the hall off.", _call("switch_light", room="hall", on=False)),
    Task("Add milk, eggs and bread to my basket.", _call("add_to_basket", items=["milk", "eggs", "bread"])),
    Task("Put coffee in the basket.", _call("add_to_basket", items=["coffee"])),
    Task("Where is my order #48213?", _call("track_order", order_id=48213)),
    Task("Get the weather in Oslo and in Lima.", _call("get_weather", city="Oslo") + _call("get_weather", city="Lima")),
    Task(
        "Set a timer for 5 minutes and turn on the hall light.",
        _call("set_timer", minutes=5) + _call("switch_light", room="hall", on=True),
    ),
    Task("How warm is it in Cairo?", _call("get_weather", city="Cairo"), "31 degrees, clear", "31"),
    Task("Which city is order 7731 in now?", _call("track_order", order_id=7731), "At the depot in Leeds", "Leeds"),
    Task("Which port is set in app.ini?", _call("read_file", path="app.ini"), "[server]\nport = 6142", "6142"),
    Task("What is 80 EUR in CHF?", _call("convert_money", amount=80, source="EUR", target="CHF"), "74.6 CHF", "74.6"),
]


@dataclass
class Reply:
    """What a client gets: text, and calls whose arguments are still JSON text."""

    text: str
    calls: list[Call] = field(default_factory=list)


class Dialogue(Protocol):
    def ask(self, request: str) -> Reply: ...

    def give_result(self, result: str) -> Reply: ...


def failure_of(task: Task, dialogue: Dialogue) -> str | None:
    """Tries the task. Returns why it failed, or None if it was completed."""
    reply = dialogue.ask(task.request)
    if not reply.calls:
        return f"no call, but the text {reply.text!r}"
    try:
        made = [Call(call.name, json.loads(call.arguments)) for call in reply.calls]
    except ValueError:
        return f"arguments that are no JSON: {_shown(reply)}"
    if len(made) != len(task.calls) or any(call not in made for call in task.calls):
        return f"other calls: {_shown(reply)}"
    if task.result is None:
        return None
    reply = dialogue.give_result(task.result)
    if reply.calls:
        return f"after the result, more calls: {_shown(reply)}"
    if task.answer not in reply.text or "<tool_call>" in reply.text:
        return f"after the result, the text {reply.text!r}"
    return None


def _shown(reply: Reply) -> str:
    return ", ".join(f"{call.name}({call.arguments})" for call in reply.calls)
