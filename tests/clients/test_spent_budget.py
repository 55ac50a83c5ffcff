"""A client whose budget is spent says so at once, and does not ask again."""

import httpx
import pytest

from tests.clients.page import EXAMPLES, GATEWAY_ON_THE_PAGE, Example
from tests.clients.programs import Workspace
from tests.support.processes import GatewayServer, logged_turns, wait_for

AI_SDK = f"""
import {{ createOpenAI }} from "@ai-sdk/openai";
import {{ generateText }} from "ai";

const gateway = createOpenAI({{ baseURL: "{GATEWAY_ON_THE_PAGE}/v1", apiKey: process.env.GATEWAY_API_KEY }});
await generateText({{ model: gateway.responses("my-model"), prompt: "Hi" }}).catch((e) => console.log(e.message));
"""


@pytest.fixture
def spent(engine, tmp_path):
    (tmp_path / "teams.toml").write_text('tenant.team = {keys = ["my-key"], tokens_per_month = 1}')
    with GatewayServer(tmp_path, "--upstream", engine.url, "--config", tmp_path / "teams.toml") as server:
        turn, key = {"model": "my-model", "input": "a"}, {"authorization": "Bearer my-key"}
        httpx.post(f"{server.url}/v1/responses", json=turn, headers=key, trust_env=False).raise_for_status()
        yield Workspace(tmp_path, server)
        wait_for(lambda: "insufficient_quota" in server.log)
        assert len(logged_turns(server)) == 2


def test_the_ai_sdk_asks_once(spent):
    assert spent.run(Example("js", AI_SDK)).startswith("The team 'team' has spent its budget")


def test_codex_asks_once(spent):
    with pytest.raises(AssertionError, match="Quota exceeded"):
        spent.codex(EXAMPLES["Codex"], "Hi")
