"""The markup in which models write their reasoning and their calls. A new dialect is a row in these tables."""

import re
from enum import Enum, auto
from typing import NamedTuple

REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
"""Each tag that opens a block of reasoning, with the one that closes it."""

PROMPTED_TAGS = ("<thinking>", "<thought>", "<reasoning>")
"""Programs also ask for these in an answer, and parse them. They are reasoning only if the prompt has none."""


class Block(NamedTuple):
    """A part of a reply that tags enclose."""

    closers: tuple[str, ...]
    is_reasoning: bool


_HARMONY_CHANNELS = {
    "analysis": Block(("<|end|>",), is_reasoning=True),
    "commentary": Block(("<|end|>",), is_reasoning=False),
    "final": Block(("<|return|>", "<|end|>"), is_reasoning=False),
}

SECTIONS = {
    f"{start}<|channel|>{channel}{constraint}<|message|>": block
    for start in ("", "<|start|>assistant")
    for channel, block in _HARMONY_CHANNELS.items()
    for constraint in ("", " <|constrain|>json", "<|constrain|>json", " json")
} | {
    "<|begin_of_solution|>": Block(("<|end_of_solution|>",), is_reasoning=False),
    "<|START_RESPONSE|>": Block(("<|END_RESPONSE|>",), is_reasoning=False),
}
"""The blocks that may also follow another block, by their openers."""


STRIPPED_HARMONY = Block(("assistantfinal", "assistantcommentary"), is_reasoning=True)
"""Harmony's reasoning when an engine drops special tokens. It opens with `analysis`, run into the first word."""


def _deepseek(*tags: str) -> list[str]:
    """DeepSeek's tags have full-width bars, and some have a block for a space. Models also write them in ASCII."""
    wide = [tag.replace("|", "\uff5c") for tag in tags]
    doubled = [tag.replace("|", "\uff5c\uff5c") for tag in tags if "DSML" in tag]
    return [*tags, *wide, *doubled, *(tag.replace("_", "▁") for tag in [*tags, *wide] if "DSML" not in tag)]


_XML_WRAPPERS = (
    *("tool_call", "tool_calls", "function_call", "function_calls", "tools", "TOOLCALL"),
    *("seed:tool_call", "minimax:tool_call", "longcat_tool_call"),
)
_DSML_WRAPPERS = ("|DSML|function_calls", "|DSML|tool_calls", "|DSML| calls")

CALL_OPENERS = (
    *(f"<{name}>" for name in _XML_WRAPPERS),
    *_deepseek("<|tool_calls_begin|>", "<|tool_call_begin|>", *(f"<{name}>" for name in _DSML_WRAPPERS)),
    "<|tool_calls_section_begin|>",  # Kimi
    "[TOOL_CALLS]",  # Mistral
    "[TOOL_REQUEST]",  # LM Studio's own prompt
    "<|python_tag|>",  # Llama 3
    "<|python_start|>",  # Llama 4
    "<|tool_call|>",  # Granite, Phi
    "<|tool_call_start|>",  # LFM
    "<|tool_call>",  # Gemma 4
    "<start_function_call>",  # FunctionGemma
    "<|start|>assistant",  # Harmony
)
"""Tags that come before a call, and say nothing about it."""

CALL_CLOSERS = (
    *(f"</{name}>" for name in (*_XML_WRAPPERS, "function", "invoke")),
    *_deepseek("<|tool_calls_end|>", "<|tool_call_end|>", "</|DSML|invoke>", "</|DSML| invoke>"),
    *_deepseek(*(f"</{name}>" for name in _DSML_WRAPPERS)),
    *("<|tool_calls_section_end|>", "<|python_end|>", "<|/tool_call|>", "<tool_call|>", "<end_function_call>"),
    *("<|call|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "[END_TOOL_REQUEST]"),
    *("</s>", "<|endoftext|>", "<|observation|>", "<|tool_response>", "<turn|>", *_deepseek("<|end_of_sentence|>")),
)
"""Tags that come after a call."""

SELF_OPENERS = (
    *("<function=", "<function name=", "<invoke name=", "<|channel|>"),
    *_deepseek("<|DSML|invoke name=", "<|DSML| invoke name="),
)
"""The starts of the heads below that need no opener before them."""

BARE_HEADS = ("to=", "commentaryto=", "call:")
"""Those that are left when an engine drops special tokens, without their blanks. They count only at the start."""


class Body(Enum):
    """How the arguments are written after a call's head."""

    JSON_OR_TAGS = auto()
    """One JSON object, or each argument between tags."""
    JSON_OR_TEXT = auto()
    """One JSON object, or a custom tool's bare text."""
    GEMMA = auto()
    """An object with bare keys, whose strings are between special tokens."""


_NAME = r"(?P<name>[\w.:/-]{1,128})"
_BAR, _GAP = r"[|\uff5c]", "[_▁]"
_DSML = rf"(?:{_BAR}+DSML{_BAR}+ ?)?"
_SEPARATOR = rf"<{_BAR}tool{_GAP}sep{_BAR}>"
_CHANNEL = r"<\|channel\|>\w+"

CALL_HEADS = tuple(
    (re.compile(head), body)
    for head, body in (
        # Qwen3-Coder, Seed, Llama 3.1
        (rf"""<function=["']?{_NAME}["']?>""", Body.JSON_OR_TAGS),
        # MiniMax, DeepSeek V3.2 and V4
        (rf"""<{_DSML}(?:invoke|function) name=["']?{_NAME}["']?>""", Body.JSON_OR_TAGS),
        # Harmony, with the recipient before the channel or after it
        (
            rf"(?:{_CHANNEL} ?)?to={_NAME}(?: ?(?:{_CHANNEL}|<\|constrain\|> ?\w+|json|code)){{0,3}} ?<\|message\|>",
            Body.JSON_OR_TEXT,
        ),
        # Harmony without its special tokens
        (rf"(?:commentary )?to={_NAME}(?: (?:json|code))?\s*(?=\{{)", Body.JSON_OR_TAGS),
        # DeepSeek V3 and R1
        (rf"function{_SEPARATOR}{_NAME}\s*```(?:json)?", Body.JSON_OR_TAGS),
        # DeepSeek V3.1, Kimi, Mistral
        (
            rf"(?!function<){_NAME}\s*(?:{_SEPARATOR}|<\|tool_call_argument_begin\|>|(?:\[CALL_ID\]\w+)?\[ARGS\])",
            Body.JSON_OR_TAGS,
        ),
        # Gemma
        (rf"call:{_NAME}(?=\{{)", Body.GEMMA),
        # GLM, and Mistral without its special tokens
        (rf"{_NAME}\s*(?=<arg_key>|</tool_call>|\{{)", Body.JSON_OR_TAGS),
    )
)
"""What names the tool at the start of a call. A call with no head is JSON or Python, and holds its own name."""

_END_OF_ARGUMENT = rf"(?=\s*(?:<{_DSML}param|<arg_key>|</{_DSML}(?:function|invoke|[\w:]*tool_call)|\Z))"

ARGUMENT_TAGS = tuple(
    re.compile(rf"\s*{tags}{_END_OF_ARGUMENT}", re.DOTALL)
    for tags in (
        r"<parameter=(?P<key>[^<>\n]{1,128})>(?:\r?\n)?(?P<value>.*?)(?:\r?\n)?</parameter>",
        rf"""<{_DSML}param(?:eter)? name=["']?(?P<key>[^<>\n"']{{1,128}})["']?(?: string="(?P<string>\w+)")?>"""
        rf"(?P<value>.*?)</{_DSML}param(?:eter)?>",
        r"<arg_key>(?P<key>[^<>]{1,128})</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    )
)
"""One argument. Its value may hold the closing tag, so it ends only at one that more markup follows."""

ARGUMENT_OPENER = re.compile(rf"<{_DSML}(?:parameter[= ]|param name|arg_key>|function=|invoke name)")
"""In a value, it shows that the closing tag before it is missing."""

GEMMA_QUOTES = ('<|"|>', "<escape>")
