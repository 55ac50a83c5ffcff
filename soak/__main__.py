"""Runs mixed traffic on two replicas while it kills and stalls them, their engines and the store, and then checks
that nothing acknowledged was lost, that no tool ran twice and that a greedy team locked nobody out. It stays on
loopback, and needs Linux and redis-server or PostgreSQL."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from soak.cluster import running
from soak.report import report
from soak.run import Run


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    add = parser.add_argument
    add("--turns", type=positive, default=100_000, metavar="N", help="at least this many turns (default: %(default)s)")
    add("--faults", type=int, default=100, metavar="N", help="kills, stalls and failovers (default: %(default)s)")
    add("--users", type=positive, default=64, metavar="N", help="clients at once (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="chooses the faults and the traffic, though not their timing")
    add("--seconds", type=positive, default=1800, metavar="N", help="fail after this long (default: %(default)s)")
    add("--store", choices=("redis", "postgres"), default="redis", help="the kind of store (default: %(default)s)")
    add("--no-persistence", action="store_true", help="let a killed Redis forget, to see the ledger catch it")
    add("--quiet", action="store_true", help="do not print each fault")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped then too.
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    with running(folder, users=given.users, kind=given.store, persistence=not given.no_persistence) as cluster:
        run = Run(
            cluster, seed=given.seed, turns=given.turns, faults=given.faults, users=given.users, verbose=not given.quiet
        )
        uvloop.run(run.run(given.seconds))
    print(report(run.ledger, run.inflicted, run.notes))
    if run.ledger.violations:
        print(f"The logs and the store's files are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
