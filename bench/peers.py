"""The other gateways: their pinned versions, and how each is started on loopback with its telemetry off."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.process import ROOT, Failure, free_port
from bench.script import MODEL

KEY = "sk-bench-local"


@dataclass(frozen=True)
class Peer:
    name: str
    requirement: str
    arguments: Callable[[Path, int, str], list[object]]
    """From the working folder, the port and the engine's URL."""
    env: dict[str, str]
    ready_path: str
    model: str = MODEL

    @property
    def program(self) -> Path:
        return ROOT / ".cache" / "peers" / self.name.lower() / "bin" / self.name.lower()

    def install(self, python: str) -> None:
        venv = self.program.parent.parent
        if (receipt := venv / self.requirement).exists():
            return
        print(f"Installing {self.requirement} into {venv}", file=sys.stderr)
        pip = [f"{venv}/bin/pip", "install", "--quiet", "--disable-pip-version-check", self.requirement]
        for command in ([python, "-m", "venv", "--clear", str(venv)], pip):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise Failure(f"cannot install {self.requirement}; if it needs another Python, give --peer-python")
        receipt.touch()


def _codex_relay(folder: Path, port: int, engine: str) -> list[object]:
    return ["--bind", "127.0.0.1", "--port", port, "--upstream", f"{engine}/v1", "--max-sessions", 100_000]


def _litellm(folder: Path, port: int, engine: str) -> list[object]:
    route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{engine}/v1", "use_chat_completions_api": True}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": route}], "general_settings": {"master_key": KEY}}
    (folder / "config.yaml").write_text(json.dumps(config))
    return ["--config", "config.yaml", "--host", "127.0.0.1", "--port", port]


def _ogx(folder: Path, port: int, engine: str) -> list[object]:
    def table(name: str) -> dict[str, object]:
        return {"table_name": name, "backend": "sql_default"}

    def provider(kind: str, **config: object) -> list[object]:
        return [{"provider_id": kind.partition("::")[2], "provider_type": kind, "config": config}]

    providers = {
        "inference": provider("remote::vllm", base_url=f"{engine}/v1"),
        "responses": provider("inline::builtin", persistence={"responses": table("responses")}),
        "files": provider("inline::localfs", storage_dir="files", metadata_store=table("files")),
        "vector_io": [],
        "tool_runtime": [],
    }
    config = {
        "version": 2,
        "distro_name": "bench",
        "server": {"host": "127.0.0.1"},
        "apis": list(providers),
        "providers": providers,
        # It would also store each chat completion, which the others do not.
        "storage": {"stores": {"inference": table("inference_store") | {"enabled": False}}},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return ["run", "config.yaml", "--port", port, "--insecure"]


PEERS = {
    peer.name.lower(): peer
    for peer in (
        Peer("codex-relay", "codex-relay==0.5.8", _codex_relay, {"CODEX_RELAY_HISTORY_STORE": "disk"}, "/v1/models"),
        Peer(
            "LiteLLM",
            "litellm[proxy]==1.108.36",
            _litellm,
            {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY_DISABLED": "true"},
            "/health/liveliness",
        ),
        Peer(
            "ogx",
            "ogx==1.5.0",
            _ogx,
            {"OGX_LOGGING": "all=error", "OTEL_SDK_DISABLED": "true"},
            "/v1/health",
            f"vllm/{MODEL}",
        ),
    )
}


def _smg(folder: Path, port: int, engines: str) -> list[object]:
    listen = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return ["launch", *listen, "--worker-urls", *engines.split(), "--policy", "cache_aware", "--log-level", "error"]


SMG = Peer("smg", "smg==1.13.0", _smg, {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}, "/health")
"""SGLang's router, for the fleet suite. It takes several engines, with spaces between them."""
