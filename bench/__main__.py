"""Measures the gateway on loopback, and prints Markdown tables. It needs Linux and redis-server."""

import argparse
import os
import platform
import resource
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import TypeVar

import aiohttp
import uvloop

from bench import chart, features, width, workloads
from bench.affinity import SLOTS, affinity
from bench.compare import compare, print_results
from bench.fleet import chart as fleet_chart
from bench.fleet import comparison as fleet
from bench.fleet.runs import generated, recorded
from bench.footprint import footprint
from bench.peers import PEERS, SMG
from bench.process import Failure
from bench.replicas import replicas
from bench.storage import storage

T = TypeVar("T")
SUITES: dict[str, Mapping[str, object]] = {
    "targets": workloads.TARGETS,
    "features": workloads.FEATURES,
    "footprint": {},
    "replicas": {},
    "storage": {},
    "width": features.FEATURES,
    "affinity": {},
    "fleet": {},
}


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {suite:<10} {' '.join(parts)}" for suite, parts in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog=f"suites, and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", default=["targets"], metavar="NAME", help="suites or workloads (default: targets)")
    add("--peers", nargs="*", choices=PEERS, default=["codex-relay"], help="default: codex-relay; may be empty")
    add("--peer-python", default=sys.executable, metavar="PATH", help="the Python on which peers are installed")
    add("--runs", type=int, default=5, metavar="N", help="measurements of each figure (default: 5)")
    add("--seed", type=int, default=0, metavar="N", help="chooses the text")
    add("--chart", type=Path, metavar="PATH", help="write the targets, or the fleet suite, as an SVG chart")
    add("--engines", nargs=2, metavar="URL", help=f"for affinity: llama.cpp servers with --parallel {SLOTS}")
    add("--agents", nargs="+", type=int, default=fleet.LOADS, metavar="N", help="for fleet: agents for each engine")
    add("--recorded", type=Path, metavar="FOLDER", help="for fleet: recorded runs, in place of generated ones")
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(SUITES, *SUITES.values()):
        parser.error(f"no such suite or workload: {', '.join(sorted(unknown))}")
    if "affinity" in arguments.names and not arguments.engines:
        parser.error("affinity needs --engines URL URL")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


async def run(arguments: argparse.Namespace) -> None:
    def chosen(suite: str, parts: Mapping[str, T]) -> dict[str, T]:
        return {name: part for name, part in parts.items() if {suite, name} & set(arguments.names)}

    runs, seed = arguments.runs, arguments.seed
    peers = [PEERS[name] for name in arguments.peers]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, seed {seed}\n")
    for suite, parts in (("targets", workloads.TARGETS), ("features", workloads.FEATURES)):
        if selection := chosen(suite, parts):
            for peer in peers:
                peer.install(arguments.peer_python)
            results = await compare(selection, peers, runs, seed)
            print_results(suite.title(), results, peers, runs)
            if arguments.chart and suite == "targets":
                arguments.chart.write_text(chart.svg(results), "utf-8")
    if "footprint" in arguments.names:
        await footprint(runs, seed)
    if "replicas" in arguments.names:
        await replicas(runs, seed)
    if "storage" in arguments.names:
        await storage(seed)
    if wide := chosen("width", features.FEATURES):
        await width.width(wide, runs, seed)
    if "affinity" in arguments.names:
        await affinity([url.rstrip("/").removesuffix("/v1") for url in arguments.engines], seed)
    if "fleet" in arguments.names:
        agent_runs = recorded(arguments.recorded) if arguments.recorded else generated(Random(seed))
        SMG.install(arguments.peer_python)
        outcomes = await fleet.compare(agent_runs, arguments.agents, seed)
        fleet.print_results(outcomes)
        if arguments.chart:
            arguments.chart.write_text(fleet_chart.svg(outcomes), "utf-8")


def main() -> None:
    arguments = parse_arguments()
    # Thousands of streams are open at once, and the servers inherit this limit.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Being terminated must stop the servers too, as Ctrl-C does.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(run(arguments))
    except (Failure, aiohttp.ClientError, OSError) as failure:
        sys.exit(f"bench: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
