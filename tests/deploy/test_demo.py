"""The demo's parts that need no download."""

import socket
import sys

import pytest
from openai import OpenAI

from demo.conversation import ASSISTANT, PIRATE, TURNS, converse
from demo.servers import StartError, serving


def test_the_instructions_change_the_memory_stays_and_an_interrupt_stops_the_server(
    engine, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("RG_API_KEY", "production:key")
    command = [sys.executable, "-m", "proxy", "--upstream", engine.url, "--store", f"sqlite:///{tmp_path}/store.db"]
    with pytest.raises(KeyboardInterrupt), serving(command, "/ready", tmp_path / "log") as url:
        with OpenAI(base_url=f"{url}/v1", api_key="demo") as client:
            converse(client, "m")
        raise KeyboardInterrupt

    last_turn = capsys.readouterr().out.rpartition("The engine was sent")[2]
    assert all(message in last_turn for _, message in TURNS)
    assert PIRATE in last_turn and ASSISTANT not in last_turn
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((client.base_url.host, client.base_url.port))


def test_a_server_that_dies_is_reported_with_its_log(tmp_path):
    command = [sys.executable, "-c", "exit('no such model')"]
    with pytest.raises(StartError, match="no such model"), serving(command, "/ready", tmp_path / "log"):
        pass
