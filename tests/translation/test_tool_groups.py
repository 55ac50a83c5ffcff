"""Each tool of a namespace repeats its name and description, which must not multiply a request's size."""

import tracemalloc

import pytest

from proxy.wire.errors import ApiError
from tests.translation.pure import entries_of, toolset_of


def namespace(**fields):
    return {"type": "namespace", "name": "n", "tools": [{"name": f"t{n}"} for n in range(1000)]} | fields


def test_a_long_description_is_refused_before_it_is_copied():
    long = namespace(description="d" * 100_000)
    toolset_of([namespace()])
    tracemalloc.start()
    try:
        entries_of([{"type": "tool_search_output", "call_id": "c", "tools": [long]}])
        with pytest.raises(ApiError, match="too long"):
            toolset_of([long])
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_long_name_is_refused():
    with pytest.raises(ApiError) as refusal:
        toolset_of([namespace(name="n" * 2000)])
    assert refusal.value.param == "tools[0].name"
