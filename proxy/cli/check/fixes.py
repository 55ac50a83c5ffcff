"""What to change on each kind of engine, by the name of the check that it failed or of the cause."""

from proxy.settings import EngineKind

_FIXES: dict[str, dict[EngineKind, str]] = {
    "streaming": {
        "generic": "Turn off response buffering in any proxy between the gateway and the engine.",
    },
    "token counts": {
        "generic": "Use a release that honours stream_options.include_usage. Until then, usage reads 0.",
    },
    "context length": {
        "vllm": "Raise vLLM's --max-model-len.",
        "sglang": "Raise SGLang's --context-length.",
        "llama.cpp": "Raise llama-server's --ctx-size, which its --parallel slots may have to share.",
        "ollama": "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
        "generic": "Give the engine a longer context.",
    },
    "tool calls": {
        "vllm": "Start vLLM with --enable-auto-tool-choice and the --tool-call-parser for this model.",
        "sglang": "Start SGLang with the --tool-call-parser for this model.",
        "llama.cpp": "Start llama-server with --jinja and the model's own template, and without --skip-chat-parsing.",
        "ollama": "Use a model for which `ollama show` lists tools.",
        "tensorrt-llm": "Start trtllm-serve with the --tool_parser for this model.",
        "generic": "Turn on the engine's tool-call parser for this model.",
    },
    "template": {
        "vllm": "Give vLLM a --chat-template that renders tools. No parser helps until then.",
        "sglang": "Give SGLang a --chat-template that renders tools. No parser helps until then.",
        "llama.cpp": "Start llama-server with --jinja, and a --chat-template-file that renders tools.",
        "ollama": "Use a model whose TEMPLATE renders .Tools.",
        "generic": "Give the engine a chat template that renders tools.",
    },
    "no call": {
        "generic": "Use a model trained for tools, with the chat template that its makers give for them.",
    },
    "call in reasoning": {
        "vllm": "Start vLLM with both the --reasoning-parser and the --tool-call-parser for this model.",
        "sglang": "Start SGLang with both the --reasoning-parser and the --tool-call-parser for this model.",
        "generic": "Use a release of the engine whose parser of reasoning stops at this model's calls.",
    },
    "reasoning": {
        "vllm": "Start vLLM with the --reasoning-parser for this model.",
        "sglang": "Start SGLang with the --reasoning-parser for this model.",
        "llama.cpp": "Start llama-server with --reasoning-format deepseek, and without --skip-chat-parsing.",
        "ollama": "Use a model for which `ollama show` lists thinking.",
        "tensorrt-llm": "Start trtllm-serve with the --reasoning_parser for this model.",
        "generic": "Turn on the engine's reasoning parser.",
    },
    "schema": {
        "vllm": "For a model that reasons, start vLLM with its --reasoning-parser.",
        "sglang": "Start SGLang with a --grammar-backend other than none, and the model's --reasoning-parser.",
        "tensorrt-llm": "Set guided_decoding_backend in trtllm-serve's options.",
        "generic": "Use a release of the engine that enforces response_format.",
    },
    "cached tokens": {
        "vllm": "Start vLLM with --enable-prompt-tokens-details, and without --no-enable-prefix-caching.",
        "sglang": "Start SGLang with --enable-cache-report, and without --disable-radix-cache.",
        "llama.cpp": "Start llama-server without --no-cache-prompt.",
        "ollama": "None: Ollama caches, but does not say so. cached_tokens reads 0.",
        "generic": "Turn on the engine's prefix cache and its reporting. Until then, cached_tokens reads 0.",
    },
}


def fix_for(topic: str, kind: EngineKind) -> str:
    fixes = _FIXES[topic]
    return fixes.get(kind, fixes["generic"])
