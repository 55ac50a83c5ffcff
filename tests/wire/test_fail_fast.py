"""A request with many faults costs as much to refuse as a request with one."""

from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel, TypeAdapter, ValidationError

from proxy.tools.registry import HOSTED_TOOLS
from proxy.wire.codec import validate
from proxy.wire.errors import ApiError
from proxy.wire.fail_fast import fail_fast_validator
from proxy.wire.request import Options

ITEMS, TOOLS, OPTIONS = HOSTED_TOOLS.items_adapter, HOSTED_TOOLS.tools_adapter, TypeAdapter(Options)
SERVER = {"type": "mcp", "server_label": "s", "server_url": "http://s"}


@dataclass
class NewTool:
    rules: dict[str, list[frozenset[str]]] = field(default_factory=dict)


def mapping(faults):
    return {f"k{number}": fault for number, fault in enumerate(faults)}


CASES = {
    "[0]": (ITEMS, lambda bad: bad),
    "[0].content[0]": (ITEMS, lambda bad: [{"type": "message", "role": "user", "content": bad}]),
    "[0].output[0]": (ITEMS, lambda bad: [{"type": "function_call_output", "output": bad}]),
    "[0].summary[0]": (ITEMS, lambda bad: [{"type": "reasoning", "summary": bad}]),
    "[0].tools.add[0]": (ITEMS, lambda bad: [{"type": "configuration_update", "tools": {"add": bad}}]),
    "[0].tools[0]": (ITEMS, lambda bad: [{"type": "mcp_list_tools", "server_label": "s", "tools": bad}]),
    "[0].tools[0].tools[0]": (
        ITEMS,
        lambda bad: [{"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": bad}]}],
    ),
    "[0].environment.skills[0]": (
        TOOLS,
        lambda bad: [{"type": "shell", "environment": {"type": "local", "skills": bad}}],
    ),
    "[0].headers.k0": (TOOLS, lambda bad: [SERVER | {"headers": mapping(bad)}]),
    "[0].allowed_tools[0]": (TOOLS, lambda bad: [SERVER | {"allowed_tools": bad}]),
    "[0].require_approval.never.tool_names[0]": (
        TOOLS,
        lambda bad: [SERVER | {"require_approval": {"never": {"tool_names": bad}}}],
    ),
    "include[0]": (OPTIONS, lambda bad: {"include": bad}),
    "metadata.k0": (OPTIONS, lambda bad: {"metadata": mapping(bad)}),
    "context_management[0]": (OPTIONS, lambda bad: {"context_management": bad}),
    "tool_choice.tools[0]": (OPTIONS, lambda bad: {"tool_choice": {"type": "allowed_tools", "tools": bad}}),
    "rules.k0[0][0]": (TypeAdapter(NewTool), lambda bad: {"rules": mapping([[bad] * 3] * 3)}),
}


@pytest.mark.parametrize("param", CASES)
def test_validation_stops_at_the_first_fault_and_names_it(param):
    adapter, holding = CASES[param]

    def errors_built(faults):
        with pytest.raises(ValidationError) as failure:
            fail_fast_validator(adapter).validate_python(holding([1] * faults))
        return failure.value.error_count()

    assert errors_built(1000) == errors_built(1) <= 3
    with pytest.raises(ApiError) as refusal:
        validate(adapter, holding([1] * 1000))
    assert refusal.value.param == param


def test_a_class_whose_own_validator_would_not_stop_is_refused():
    class Filter(BaseModel):
        names: list[str]

    with pytest.raises(TypeError, match="Filter"):
        validate(TypeAdapter(list[Filter]), [])
