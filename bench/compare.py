"""CPU per unit of work, for the gateway and its peers side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import median

import aiohttp

from bench import report
from bench.dialogue import Agent
from bench.lab import Server, open_lab
from bench.peers import Peer
from bench.process import Failure, metered
from bench.workloads import CALL, Workload, first_turn, together


@dataclass
class Result:
    workload: Workload
    cpu: dict[str, list[float]] = field(default_factory=dict)
    """Seconds per unit in each run, by server."""
    failures: dict[str, str] = field(default_factory=dict)

    def share_of(self, peer: str) -> list[float]:
        """Run by run, since neighbouring runs met the machine in the same state."""
        return [ours / theirs for ours, theirs in zip(self.cpu["gateway"], self.cpu[peer], strict=True)]


async def compare(workloads: Mapping[str, Workload], peers: Sequence[Peer], runs: int, seed: int) -> list[Result]:
    async with open_lab() as lab:
        engine = await lab.engine()
        # A real engine tells its room, which puts the scheduler to work. This one's is large, so that no turn waits.
        gateway = await lab.gateway([engine], await lab.redis(), kv_cache_tokens="100000000")
        servers = [gateway, *[await lab.peer(peer, engine) for peer in peers]]
        for server in servers:
            await _warm_up(server)
        return [
            await _measure(workload, servers if workload.for_peers else servers[:1], runs, f"{seed}/{name}")
            for name, workload in workloads.items()
        ]


async def _warm_up(server: Server) -> None:
    rng = Random("warm-up")
    await together([partial(first_turn, send, rng) for send in (server.client.json, server.client.sse)] * 8, 8)
    await together([partial(Agent(rng).begin(store=False).recall(20).round, server.client.sse, CALL)], 8)


async def _measure(workload: Workload, servers: Sequence[Server], runs: int, seed: str) -> Result:
    result = Result(workload, {server.name: [] for server in servers})
    for run in range(runs):
        for server in servers[:: -1 if run % 2 else 1]:
            if server.name in result.failures:
                continue
            try:
                async with workload.prepare(server.client, Random(f"{seed}/{run}")) as (work, units):
                    with metered(server.processes) as cost:
                        await work()
            except (Failure, aiohttp.ClientError) as failure:
                if server is servers[0]:
                    raise Failure(f"{workload.title}: {failure}") from failure
                result.failures[server.name] = str(failure)
                del result.cpu[server.name]
            else:
                result.cpu[server.name].append(cost.cpu / units)
        latest = ", ".join(f"{name} {report.quantity(samples[-1:])}" for name, samples in result.cpu.items())
        report.progress(f"{workload.title}, run {run + 1} of {runs}: {latest}")
    return result


def print_results(title: str, results: Sequence[Result], peers: Sequence[Peer], runs: int) -> None:
    header = ["Work", "gateway and Redis"]
    for peer in peers:
        header += peer.name, f"Share of {peer.name}"
    rows = [
        [result.workload.title, report.quantity(result.cpu["gateway"])]
        + [cell for peer in peers for cell in _peer_cells(result, peer.name)]
        for result in results
    ]
    note = f"CPU per unit of work: the median of {runs} runs (least–most). A share is the median of each run's ratio."
    report.table(title, note, header, rows)
    for result in results:
        for peer_name, reason in result.failures.items():
            print(f"{peer_name} fails “{result.workload.title}”: `{' '.join(reason.split())}`\n")


def _peer_cells(result: Result, peer: str) -> tuple[str, str]:
    if peer not in result.cpu:
        return "fails" if peer in result.failures else "not run", ""
    share = median(result.share_of(peer))
    target = result.workload.targets.get(peer)
    judged = f", at most {target}: {report.verdict(share, target)}" if target else ""
    return report.quantity(result.cpu[peer]), report.rounded(share, 2) + judged
