"""vLLM and SGLang as real processes, from the environments that `install` makes."""

import json
import re
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.real_engines.loopback_only import is_inside
from tests.support.processes import Server, free_port, wait_for

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1] / ".cache/real-engines"
ENGINES = ["vllm", "sglang"]
ENGINE_KEY = "engine-key"
CONTEXT_LENGTH = 4096
CACHE_BLOCK = 16  # vLLM caches only whole blocks of this many tokens.
START_SECONDS = 600


def environment_of(kind):
    """The folder of an environment with the engine's packages, and the gateway installed beside them."""
    return INSTALLED / f"{kind}-with-gateway"


class EngineServer(Server):
    """An engine that serves SmolLM2-135M-Instruct as the model `m`, to callers that have `ENGINE_KEY`."""

    kind: str

    def __init__(self, folder, arguments, env):
        assert is_inside(), "The engines need a network of their own, which `make test-engines` gives them."
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [
            *(environment_of(self.kind) / "bin/python", HERE / f"{self.kind}_cpu.py", *arguments),
            *("--host", "127.0.0.1", "--port", port, "--api-key", ENGINE_KEY),
            *("--served-model-name", "m", "--dtype", "float32", "--chat-template", HERE / "chat.jinja"),
            # The model reasons only in a turn that names an effort.
            *("--reasoning-parser", "qwen3", "--default-chat-template-kwargs", json.dumps({"enable_thinking": False})),
        ]
        no_telemetry = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        own_files = {"HOME": str(folder), "XDG_CACHE_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
        super().__init__(command, port, folder, no_telemetry | own_files | {"OMP_NUM_THREADS": "1"} | env)

    def _listens(self):
        """An engine takes longer to start than other servers are given, so this does the waiting itself."""
        return wait_for(super()._listens, START_SECONDS)

    def ask(self, path, body=None):
        """Asks the engine directly, past the gateway."""
        options = {"headers": {"authorization": f"Bearer {ENGINE_KEY}"}, "trust_env": False, "follow_redirects": True}
        reply = httpx.request("POST" if body else "GET", self.url + path, json=body, timeout=60, **options)
        return reply.raise_for_status()

    def count_tokens(self, *messages):
        return self.ask("/tokenize", {"model": "m", "messages": messages}).json()["count"]

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == f"{self.kind}:{name}")

    def generated_tokens(self):
        return self.metric("generation_tokens_total")


class Vllm(EngineServer):
    """vLLM, with the gateway inside it as middleware. A standalone gateway uses only routes that stay vLLM's own."""

    kind = "vllm"

    def __init__(self, folder, middleware_store, *more):
        arguments = [
            *("serve", INSTALLED / "model", "--enforce-eager", "--max-model-len", CONTEXT_LENGTH),
            *("--block-size", CACHE_BLOCK, "--middleware", "proxy.ResponsesMiddleware"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-prompt-tokens-details"),
            *more,
        ]
        super().__init__(folder, arguments, {"RG_STORE": middleware_store})

    def running_requests(self):
        return self.metric("num_requests_running")

    def saying(self, text):
        """The request fields that make the model say exactly this. The engine's parsers then read it as usual."""
        return {"vllm_xargs": {"say": text}}

    def reasoning(self, thought, answer):
        """The request fields that make the model reason and then answer, in exactly these words."""
        return {"reasoning": {"effort": "low"}, **self.saying(f"{thought}</think>{answer}")}


class Sglang(EngineServer):
    """SGLang, on its own CPU backend."""

    kind = "sglang"

    def __init__(self, folder):
        arguments = [
            *("--model-path", INSTALLED / "model", "--context-length", CONTEXT_LENGTH, "--max-total-tokens", 16384),
            *("--device", "cpu", "--attention-backend", "torch_native"),
            *("--skip-server-warmup", "--disable-overlap-schedule"),
            *("--tool-call-parser", "qwen", "--enable-cache-report", "--enable-metrics"),
        ]
        super().__init__(folder, arguments, {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"})

    def running_requests(self):
        return sum(load["num_running_reqs"] for load in self.ask("/v1/loads").json()["loads"])

    def saying(self, text):
        """The request fields that make the model say exactly this: a grammar that allows nothing else."""
        return {"regex": re.sub(r"[^\w\s<>/\":,]", r"\\\g<0>", text).replace("\n", r"\n")}

    def reasoning(self, thought, answer):
        """With an effort, SGLang would hold the grammar back until the reasoning ends. So the model opens the tag."""
        return self.saying(f"<think>{thought}</think>{answer}")
