"""Chains that keep growing while a test breaks things, and that notice any turn missing from their history."""

import asyncio
import json
from collections import Counter

from tests.support.client import after, text_of
from tests.support.engine import Answer
from tests.support.processes import until


def count_turns(asked):
    return Answer(["turn ", 0.02, str(sum(message["role"] == "user" for message in asked["messages"]))])


class ChainTraffic:
    """The engine's default answer must be `count_turns`. `pick(number)` gives the client for each request."""

    def __init__(self, pick, chains=8):
        self.lengths, self.failures = [0] * chains, Counter()
        self._pick, self._running = pick, True

    async def __aenter__(self):
        self._chains = asyncio.gather(*map(self._grow, range(len(self.lengths))))
        await self.advances()
        return self

    async def __aexit__(self, *_):
        self._running = False
        await self._chains

    async def advances(self, turns=3):
        """Returns once every chain has grown."""
        goals = [length + turns for length in self.lengths]
        await until(lambda: self._chains.done() or all(map(int.__ge__, self.lengths, goals)), 60)

    async def _grow(self, chain):
        link = {}
        while self._running:
            response = await self._turn(self._pick(chain + self.lengths[chain]), chain % 2, link)
            if response:
                self.lengths[chain], link = self.lengths[chain] + 1, after(response)
                assert text_of(response) == f"turn {self.lengths[chain]}"
            await asyncio.sleep(0.05)

    async def _turn(self, client, stream, link):
        reply = await client.ask(input="next", stream=bool(stream), **link)
        if reply.status_code != 200:
            self.failures[reply.status_code, reply.json()["error"]["code"]] += 1
            return None
        response = final_of(reply) if stream else reply.json()
        if response["error"]:
            self.failures["failed", response["error"]["code"]] += 1
            return None
        return response


def final_of(reply):
    *_, terminal, done, _ = reply.text.split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(terminal.partition("data: ")[2])["response"]
