"""Replicas are killed, stalled and drained mid-turn. A lease takes seconds to lapse, so the tests share one scene."""

import asyncio
import contextlib
import os
import signal
import threading
from collections import Counter

import pytest

from tests.support import raw_store
from tests.support.client import KEY, TENANT_FLAGS, after, client_of, items_of, text_of, user
from tests.support.conversations import Conversation
from tests.support.engine import Answer, ScriptedEngine, thought
from tests.support.mcp_server import mcp_calls
from tests.support.polling import wait_until_finished
from tests.support.processes import GatewayServer, RedisServer, until
from tests.support.shapes import final_response
from tests.support.streams import stream_path, wait_until_logged


class LostReplicas:
    """A turn's input is its name. Its first attempt waits for `resume`, and any later one answers at once."""

    def __init__(self, stack, folder, stores, mcp_server):
        self.engine = stack.enter_context(ScriptedEngine())
        self.engine.default = self._answer
        self.mcp_server, self.store, self.own_store = mcp_server, *stores
        self.attempts, self.first_answers, self.turns, self.resume = Counter(), {}, {}, threading.Event()

        def replica(*flags, store=self.store):
            common = ("--upstream", self.engine.url, "--store", store, "--mcp-allow", mcp_server.allowed)
            return stack.enter_context(GatewayServer(folder, *common, *flags, ready=False))

        self.survivor, self.killed, self.stalled = (replica(*TENANT_FLAGS) for _ in range(3))
        self.drained = replica(*TENANT_FLAGS, "--max-background", 1, "--drain-delay", 0, "--drain-timeout", 0)
        self.keyless = replica(store=self.own_store)

    def _answer(self, request):
        name = request["messages"][-1]["content"]
        self.attempts[name] += 1
        return self.first_answers.pop(name, Answer(["again"]))

    async def begin(self, server, name, *steps, key=KEY, answer=None, wait="in_progress", **body):
        self.first_answers[name] = answer or Answer([*steps, self.resume, " late"])
        async with client_of(server, key) as client:
            self.turns[name] = await client.create(input=name, background=True, **body)
            await wait_until_logged(client, self.turns[name], wait)
        await until(lambda: wait == "queued" or self.attempts[name.replace("\ud83d", "\ufffd")])

    async def set_up(self):
        self.first_answers["torn \ufffd"] = Answer([self.resume])
        async with client_of(self.killed) as client:
            earlier = await client.create(input="earlier")
            self.conversation = (
                await Conversation.start(client, user("opening"), {"role": "assistant", "content": "hi"})
            ).fields
        await self.begin(self.killed, "silent", instructions="Rule. " * 200, **after(earlier))
        await self.begin(self.killed, "torn \ud83d")
        await self.begin(self.killed, "conversing", conversation=self.conversation["id"])
        await self.begin(self.killed, "speaking", thought("Hm."), "half", wait="output_text.delta")
        await self.begin(self.killed, "trusted", tools=[self.mcp_server.tool(authorization="mcp-token")])
        await self.begin(
            self.killed,
            "paying",
            answer=mcp_calls(("pay", {"to": "Ada", "seconds": 50})),
            tools=[self.mcp_server.tool()],
        )
        await until(lambda: self.mcp_server.ran)
        await self.begin(self.stalled, "stalled silent")
        await self.begin(self.stalled, "stalled speaking", "half", wait="output_text.delta")
        about_to_pay = Answer([self.resume, *mcp_calls(("pay", {"to": "Bob"})).steps], "tool_calls")
        await self.begin(self.stalled, "stalled paying", answer=about_to_pay, tools=[self.mcp_server.tool()])
        await self.begin(self.drained, "drained speaking", "half", wait="output_text.delta")
        await self.begin(self.drained, "drained queued", wait="queued")
        del self.first_answers["drained queued"]
        await self.begin(self.keyless, "forwarded")
        await self.begin(self.keyless, "anonymous", key=None)

    def reader(self, name):
        keyless = name in ("forwarded", "anonymous")
        return client_of(self.keyless if keyless else self.survivor, None if name == "anonymous" else KEY)

    async def read_all(self):
        async def read(name, response):
            async with self.reader(name) as client:
                with contextlib.suppress(TimeoutError):
                    return await asyncio.wait_for(
                        client.all_events(stream_path(response)), 40
                    ), await wait_until_finished(client, response)

        return dict(zip(self.turns, await asyncio.gather(*(read(*turn) for turn in self.turns.items())), strict=True))

    def stall(self):
        """Never within a SQLite write, whose lock would stop the other replicas too."""
        with contextlib.ExitStack() as stack:
            if self.store.startswith("sqlite"):
                stack.enter_context(raw_store.database(self.store)).execute("BEGIN IMMEDIATE")
            self.stalled.process.send_signal(signal.SIGSTOP)
            os.waitpid(self.stalled.process.pid, os.WUNTRACED)

    async def play(self):
        await self.set_up()
        self.stall()
        self.drained.process.terminate()
        self.killed.kill()
        self.keyless.kill()
        self.keyless.start()
        self.before_waking = await self.read_all()
        self.resume.set()
        self.stalled.process.send_signal(signal.SIGCONT)
        # It reports each turn once it has tried its last write.
        names = [name for name in self.turns if name.startswith("stalled")]
        await until(lambda: all(self.turns[name]["id"] in self.stalled.log for name in names))
        self.after_waking, self.ran = await self.read_all(), self.mcp_server.ran

    def outcome(self, name):
        assert self.after_waking[name], "it never finished"
        events, response = self.after_waking[name]
        assert final_response(events) == response
        assert response["created_at"] == self.turns[name]["created_at"]
        return response


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def lost_replicas(request, shared_mcp_server, tmp_path_factory):
    """The outcome of one run in which replicas were killed, stalled and drained, on each kind of store in turn."""
    folder = tmp_path_factory.mktemp("lost")
    shared_mcp_server.reset()
    with contextlib.ExitStack() as stack:
        base = stack.enter_context(RedisServer(folder)).url if request.param == "redis" else f"sqlite:///{folder}"
        scene = LostReplicas(stack, folder, (f"{base}/0", f"{base}/1"), shared_mcp_server)
        asyncio.run(scene.play())
        yield scene


@pytest.mark.parametrize("name", ["silent", "torn \ud83d", "anonymous", "stalled silent", "drained queued"], ids=ascii)
def test_a_turn_that_produced_nothing_and_needs_no_credentials_starts_again(lost_replicas, name):
    response = lost_replicas.outcome(name)
    assert (response["status"], text_of(response)) == ("completed", "again")


def test_a_restarted_turn_asks_the_engine_the_same(lost_replicas):
    first, second = (asked for asked in lost_replicas.engine.requests if asked["messages"][-1]["content"] == "silent")
    assert (first, len(first["messages"])) == (second, 4)


async def test_a_restarted_turn_joins_its_conversation_once(lost_replicas):
    async with client_of(lost_replicas.survivor) as client:
        assert await Conversation(client, lost_replicas.conversation).texts() == [
            "opening",
            "hi",
            "conversing",
            "again",
        ]


@pytest.mark.parametrize("name", ["speaking", "stalled speaking", "drained speaking"])
def test_a_turn_that_has_spoken_fails_and_keeps_what_it_said(lost_replicas, name):
    response = lost_replicas.outcome(name)
    assert (response["status"], text_of(response), lost_replicas.attempts[name]) == ("failed", "half", 1)


@pytest.mark.parametrize("name", ["forwarded", "trusted"])
def test_a_turn_that_needs_credentials_fails_since_they_were_never_stored(lost_replicas, name):
    assert (lost_replicas.outcome(name)["status"], lost_replicas.attempts[name]) == ("failed", 1)
    assert not raw_store.copies(lost_replicas.store, "mcp-token") + raw_store.copies(lost_replicas.own_store, KEY)


def test_a_tool_is_never_run_twice_nor_by_a_replica_that_lost_its_turn(lost_replicas):
    assert lost_replicas.ran == ["pay Ada"]
    assert [call["status"] for call in items_of(lost_replicas.outcome("paying"), "mcp_call")] == ["incomplete"]
    assert (
        lost_replicas.outcome("paying")["status"],
        items_of(lost_replicas.outcome("stalled paying"), "mcp_call"),
    ) == ("failed", [])


def test_a_replica_that_wakes_changes_nothing(lost_replicas):
    assert lost_replicas.after_waking == lost_replicas.before_waking
    assert not raw_store.copies(lost_replicas.store, " late")
