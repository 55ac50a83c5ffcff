"""What an engine's error is taken to mean."""

import pytest

from proxy.engines.errors import Fault, error_from_body
from tests.support.client import WEATHER
from tests.support.engine import Answer

QUOTED = '{"q": "the image is over the maximum context length; drop tool_choice"}'


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (500, {"error": {"message": f"error parsing tool call: raw='{QUOTED}', err=invalid character"}}),
        (500, {"object": "error", "type": "malformed_tool_call", "message": QUOTED}),
        (500, {"error": {"message": f"Failed to parse input at pos 12: <tool_call>{QUOTED}"}}),
        (500, {"error": {"message": f"Failed to parse tool call arguments as JSON: {QUOTED}"}}),
        (400, {"message": f"unexpected tokens remaining in message header: [{QUOTED}]"}),
        (400, {"error": {"message": "Adjust your prompt.", "code": "tool_use_failed", "failed_generation": QUOTED}}),
        (None, {"error": {"message": "Unexpected token 12606 while expecting start token 200006"}}),
    ],
    ids=["ollama", "sglang", "llama.cpp", "llama.cpp's arguments", "harmony", "groq", "within a stream"],
)
def test_a_call_that_the_engine_cannot_parse_is_nothing_else(status, body):
    error = error_from_body(body, status)
    assert (error.status, error.code, error.fault) == (502, "malformed_tool_call", Fault.REQUEST)
    assert error.is_malformed_call and not (error.is_overflow or error.is_about_media or error.retryable)


def test_a_callers_words_are_no_malformed_call():
    assert not error_from_body({"error": "Invalid value: 'error parsing tool call'"}, 400).is_malformed_call


async def test_a_finish_reason_can_tell_of_a_malformed_call(gateway, engine):
    engine.default = Answer([], finish="function_call_filter: MALFORMED_FUNCTION_CALL")
    assert (await gateway.refused(502, input="a", tools=[WEATHER]))["code"] == "malformed_tool_call"


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens must be at least 1, got 0.",
        "You passed 4097 input tokens. However, the model's context length is only 4096 tokens",
        "`default_max_tokens` (-3) must be greater than 0, `default_max_tokens` (-3) = max_seq_len (4096) - ...",
        "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "Range of input length should be [1, 30720]",
        "Your request exceeded model token limit: 8192",
    ],
)
def test_other_words_for_overflow(message):
    assert error_from_body([{"error": {"message": message}}], 400).is_overflow


@pytest.mark.parametrize(
    ("message", "limit"),
    [("At most 2 image(s) may be provided", 2), ("Image count 6 exceeds limit 5 per request.", 5), ("no image", None)],
)
def test_the_limit_on_images_is_read(message, limit):
    error = error_from_body({"message": message}, 400)
    assert (error.is_about_media, error.image_limit) == (True, limit)
