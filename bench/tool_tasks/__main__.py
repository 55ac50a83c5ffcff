"""`python -m bench.tool_tasks`. It needs the `demo` extra, and downloads llama.cpp and 3.4 GB of weights once."""

import argparse
import re
import signal
import sys
import tempfile
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from openai import APIStatusError, DefaultHttpxClient, OpenAI
from prometheus_client.parser import text_string_to_metric_families

from bench.report import progress, table
from bench.tool_tasks.dialogues import ChatDialogue, ResponsesDialogue
from bench.tool_tasks.tasks import TASKS, failure_of
from demo.engine import install_llama_server
from demo.model import Model, fetch_model
from demo.servers import serving

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / ".cache" / "demo"
MODEL = Model("SmolLM2-1.7B-Instruct", "31b70e2e869a7173562077fd711b654946d38674")


def chat_template() -> str:
    card = hf_hub_download(MODEL.repository, "README.md", revision=MODEL.revision, cache_dir=CACHE / "cards")
    [prompt] = re.findall(r'system_prompt = Template\("""(.+?)"""\)', Path(card).read_text("utf-8"), re.DOTALL)
    return (
        (HERE / "chat.jinja").read_text().replace("CARD_PROMPT", prompt.replace("{{ tools }}", "{{ tools | tojson }}"))
    )


def engine_without_parser(llama_server: Path, threads: int, scratch: Path) -> AbstractContextManager[str]:
    (template := scratch / "chat.jinja").write_text(chat_template())
    command = [
        *(llama_server, "--model", fetch_model(MODEL, CACHE), "--alias", MODEL.name),
        *("--chat-template-file", template, "--skip-chat-parsing"),
        *("--ctx-size", "2048", "--parallel", "1", "--threads", str(threads), "--device", "none", "--offline"),
    ]
    return serving(command, "/health", scratch / "engine.log")


def gateway_before(engine: str, scratch: Path) -> AbstractContextManager[str]:
    flags = ["--upstream", engine, "--store", f"sqlite:///{scratch / 'store.db'}", "--drain-delay", "0"]
    return serving([sys.executable, "-m", "proxy", *flags], "/ready", scratch / "gateway.log")


def try_tasks(title: str, url: str, dialogue: type[ChatDialogue | ResponsesDialogue]) -> None:
    failures = []
    with OpenAI(
        base_url=f"{url}/v1", api_key="bench", max_retries=0, http_client=DefaultHttpxClient(trust_env=False)
    ) as client:
        for task in TASKS:
            try:
                failure = failure_of(task, dialogue(client, MODEL.name))
            except APIStatusError as error:
                failure = error.message
            progress(f"{title}: {task.request} {failure or 'completed'}")
            if failure:
                failures.append([task.request, f"`{failure}`".replace("|", r"\|").replace("\n", " ")])
    note = f"{MODEL.name} (Q8_0, greedy) on llama.cpp, with no tool parser."
    table(f"{title}: {len(TASKS) - len(failures)} of {len(TASKS)} completed", note, ["Failed", "It got"], failures)


def show_repairs(gateway: str) -> None:
    repairs: Counter[str] = Counter()
    for family in text_string_to_metric_families(httpx.get(f"{gateway}/metrics", trust_env=False).text):
        for sample in family.samples:
            if sample.name == "rg_repairs_total":
                repairs[sample.labels["kind"]] += int(sample.value)
    rows = [[kind, str(count)] for kind, count in repairs.most_common()]
    table("Repairs", "From the gateway's `rg_repairs_total`.", ["Kind", "Count"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tool_tasks", description=__doc__)
    parser.add_argument("--only", choices=["direct", "gateway"], help="try the tasks in only one way")
    parser.add_argument("--threads", type=int, default=1, help="the engine's threads")
    parser.add_argument(
        "--llama-server", type=Path, help="a build for this CPU, which is several times faster than the portable one"
    )
    options = parser.parse_args()
    llama_server = options.llama_server or install_llama_server(CACHE)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as running:
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
        engine = running.enter_context(engine_without_parser(llama_server, options.threads, scratch))
        if options.only != "gateway":
            try_tasks("Directly", engine, ChatDialogue)
        if options.only != "direct":
            gateway = running.enter_context(gateway_before(engine, scratch))
            try_tasks("Through the gateway", gateway, ResponsesDialogue)
            show_repairs(gateway)


main()
