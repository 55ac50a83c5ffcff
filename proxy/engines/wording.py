"""The words in which servers say what went wrong. Another server's wording is one more row."""

import re


def _any_of(*rows: str) -> re.Pattern[str]:
    return re.compile("|".join(rows), re.IGNORECASE)


MALFORMED_CALL = _any_of(
    r"malformed[_ ](tool|function)[_ ]call",  # SGLang, Gemini
    r"tool_use_failed|output_parse_failed|failed to call a function|tool call validation failed",  # Groq
    r"(error parsing|(failed|unable) to parse|could not parse) (the |a |generated )*(tool|function)[_ ]?call",
    r"(tool|function)[_ ]call pars(ing|er?) (failed|error)",
    r"XML syntax error on line",  # Ollama, for Qwen
    r"failed to parse input at pos|model produced output that does not match|invalid diff: ",  # llama.cpp
    r"HarmonyError|tokens remaining in message header|could not parse header",  # Harmony, in vLLM and others
    r"unexpected (token \d+|EOS) while (expecting|waiting)|unknown (channel|recipient): ",
    r"channel marker present but no channel",
)
"""The engine could not parse what its model wrote."""

OVERFLOW = _any_of(
    r"context_length_exceeded|maximum context length|max_(completion_)?tokens'? is too large",
    r"context length is only|max_tokens must be at least 1, got (0|-\d)|greater than max_model_len",  # vLLM
    r"longer than the (maximum model|model's context) length",
    r"input length \(\d+ tokens\) exceeds",  # SGLang
    r"exceed_context_size_error|exceed(s|ed)? (the )?(available |model's |maximum )?context",  # llama.cpp, Ollama
    r"should not exceed max_num_tokens|default_max_tokens`? \(-?\d+\) must be greater than 0",  # TensorRT-LLM
    r"`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # TGI
    r"context length of only|greater than the context length",  # LM Studio
    r"(input|prompt) token count.{0,20} exceeds",  # Gemini, Copilot
    r"(prompt|input) (is )?too long|prompt exceeds max(imum)? length|maximum prompt length",  # Anthropic, Z.ai, xAI
    r"reduce the length of the (messages|prompt|input)",  # Groq, Cerebras
    r"range of input length should be|exceeded model token limit",  # DashScope, Moonshot
    r"context[_ ](window|length|limit)[_ ](is |was |has been )?exceed",
)
"""The prompt does not fit the context window, by itself or with the output limit."""

BUSY = _any_of(
    r"queue (is )?(full|overflow)|QueueOverflow|queued? .{0,30}(limit|exceed)|maximum pending requests",
    r"overloaded|\bbusy\b|too many (\w+ )?requests|at capacity|no slots? (is |are )?available",
    r"token backlog limit",  # vLLM
    r"aborted by a higher priority|waiting timeout",  # SGLang's queue
)
"""The engine is well, but has no room for the request now."""

MEDIA = _any_of(r"\bimages?\b|\baudio\b|image_url|multi-?modal|\bvision\b|mmproj")

IMAGE_LIMIT = _any_of(r"at most (\d{1,9}) image", r"image count \d+ exceeds limit (\d{1,9})")
"""Each row has one group, which is the most images that a request may have."""

_QUOTATION = re.compile(r"""["{\[<`]|[=:] ?'""")


def before_quotation(message: str) -> str:
    """The start of a message, up to where it may begin to quote a caller or a model."""
    return _QUOTATION.split(message, maxsplit=1)[0]
