import signal
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

from openai import DefaultHttpxClient, OpenAI

from demo.conversation import converse
from demo.engine import install_llama_server
from demo.model import Model, fetch_model
from demo.servers import StartError, serving

CACHE = Path(__file__).resolve().parent.parent / ".cache" / "demo"
GATEWAY = Path(sysconfig.get_path("scripts")) / "responses-gateway"
MODEL = Model("SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951")
CLOSING = """
Each request held one message, and the gateway's store supplied the rest. From turn 3 the engine
saw the same conversation under the new instructions alone, so its cache had to start again there.

Everything has stopped. The downloads stay in .cache/demo. For an engine of your own: make run UPSTREAM=URL"""


def run(llama_server: Path, weights: Path) -> None:
    with ExitStack() as running:
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--alias", MODEL.name, "--ctx-size", "4096", "--device", "none", "--offline"]
        engine = running.enter_context(
            serving([llama_server, "--model", weights, *flags], "/health", scratch / "engine.log")
        )
        print(f"llama.cpp serves {MODEL.name} at {engine}")
        flags = ["--upstream", engine, "--store", f"sqlite:///{scratch / 'store.db'}", "--drain-delay", "0"]
        gateway = running.enter_context(serving([GATEWAY, *flags], "/ready", scratch / "gateway.log"))
        print(f"The gateway is in front of it at {gateway}")
        # An HTTP_PROXY in the environment has no way to reach this machine's loopback.
        client = OpenAI(base_url=f"{gateway}/v1", api_key="demo", http_client=DefaultHttpxClient(trust_env=False))
        converse(running.enter_context(client), MODEL.name)


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        run(*download())
    except StartError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nStopped.")
    print(CLOSING)


def download() -> tuple[Path, Path]:
    try:
        return install_llama_server(CACHE), fetch_model(MODEL, CACHE)
    # The two downloaders' network and disk errors share no narrower class.
    except Exception as error:
        raise StartError(f"A download failed: {error}\nRun `make demo` again to carry on.") from error


main()
