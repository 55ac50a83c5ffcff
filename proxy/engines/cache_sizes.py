"""Reads the size of an engine's KV cache, in tokens, from what each kind of engine tells of itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from proxy.settings import EngineKind
from proxy.wire.codec import decode


class Source(NamedTuple):
    """The route to ask, and how to read its reply. That gives 0 for an engine that keeps no prefixes."""

    path: str
    read: Callable[[bytes], int]


def _of_vllm(metrics: bytes) -> int:
    lines = [line for line in metrics.decode().splitlines() if line.startswith("vllm:cache_config_info{")]
    families = text_string_to_metric_families("\n".join(lines))
    ranks = [sample.labels for family in families for sample in family.samples]  # One for each data-parallel engine.
    if ranks[0].get("enable_prefix_caching") == "False":
        return 0
    if ranks[0].get("kv_cache_size_tokens", "").isdigit():  # It allows for a hybrid model's layers.
        return sum(int(rank["kv_cache_size_tokens"]) for rank in ranks)
    return int(ranks[0]["num_gpu_blocks"]) * int(ranks[0]["block_size"])  # Those are the blocks of all the ranks.


def _of_sglang(server_info: bytes) -> int:
    info: dict[str, Any] = decode(server_info)
    return 0 if info.get("disable_radix_cache") else int(info["max_total_num_tokens"]) * int(info.get("dp_size") or 1)


def _of_llama_cpp(props: bytes) -> int:
    info: dict[str, Any] = decode(props)
    return int(info["default_generation_settings"]["n_ctx"]) * int(info["total_slots"])


SOURCES: dict[EngineKind, Source] = {
    "vllm": Source("/metrics", _of_vllm),
    "sglang": Source("/server_info", _of_sglang),
    "llama.cpp": Source("/props", _of_llama_cpp),
}


def cache_tokens(source: Source, reply: bytes) -> int | None:
    """None if the reply does not say, or says that there is no prefix cache."""
    try:
        return max(source.read(reply), 0) or None
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
        return None
