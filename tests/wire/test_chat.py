"""The forms in which engines give their content and their token counts."""

import json

import pytest

from proxy.wire.chat import read_chunk
from proxy.wire.response import Usage


@pytest.mark.parametrize("holder", ["delta", "message"])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], (None, None, None)),
        ([{"type": "text", "text": "a"}, "b", {"text": "c"}, {"type": "reference", "ids": [1]}], ("abc", None, None)),
        ([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"text": "a"}], ("a", "Hm", None)),
        ([{"type": "thinking", "thinking": "Hm"}, {"type": "thinking", "thinking": []}], (None, "Hm", None)),
        ([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}], (None, "Hm", None)),
        ([{"type": "refusal", "refusal": "No"}], (None, None, "No")),
    ],
)
def test_content_as_a_list_of_parts(holder, parts, expected):
    chunk = read_chunk(json.dumps({"choices": [{holder: {"content": parts}}]}).encode())
    delta = getattr(chunk.choices[0], holder)
    assert (delta.content, delta.reasoning_content, delta.refusal) == expected


@pytest.mark.parametrize("document", [b'{"choices":[{"delta":{"content":7}}]}', b'{"choices":[7]}', b"[]", b"{"])
def test_what_is_no_chunk(document):
    assert read_chunk(document) is None


@pytest.mark.parametrize(
    ("usage", "more", "read", "written"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 8, "created_cache_tokens": 2}}, {}, 8, 2),
        ({"prompt_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 2}, "cached_tokens": 8}, {}, 8, 2),
        ({"prompt_cache_hit_tokens": 8, "prompt_cache_miss_tokens": 3}, {}, 8, 0),
        ({"num_cached_tokens": 8}, {}, 8, 0),
        ({"cache_read_input_tokens": 8, "cache_creation_input_tokens": 2}, {}, 8, 2),
        ({}, {"timings": {"cache_n": 8}}, 8, 0),
        ({"cached_tokens": "many", "cache_creation_input_tokens": -1}, {"timings": [8]}, 0, 0),
    ],
)
def test_every_name_for_cached_tokens(usage, more, read, written):
    total = Usage()
    total.add(read_chunk(json.dumps({"usage": {"prompt_tokens": 11} | usage} | more).encode()).token_counts())
    assert total.fields()["input_tokens_details"] == {"cached_tokens": read, "cache_write_tokens": written}
