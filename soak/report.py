"""What a run prints at its end."""

from collections import Counter

from soak.faults import Fault
from soak.ledger import Ledger
from soak.script import CAPPED, GREEDY, METERED, QUIET, TENANTS

_TOOL_FIGURES = ("runs", "runs too many", "repeats answered", "unknown outcomes", "keyed requests that failed")


def report(ledger: Ledger, faults: list[Fault], notes: list[str]) -> str:
    kinds = Counter(fault.kind for fault in faults)
    teams = (QUIET, GREEDY, CAPPED, METERED, *TENANTS)
    lines = [
        f"{ledger.acknowledged.total():,} turns acknowledged: {_tally(ledger.acknowledged)}",
        f"along the way: {_tally(ledger.deeds)}",
        f"{len(faults)} faults, {sum(fault.is_long for fault in faults)} long: {_tally(kinds)}",
        f"{ledger.setbacks.total():,} failures that clients saw: {_tally(ledger.setbacks)}",
        f"the tool: {', '.join(f'{ledger.tools[name]:,} {name}' for name in _TOOL_FIGURES)}",
        f"refusals: {', '.join(f'{ledger.refusals[team]:,} {team}' for team in teams)}",
        f"read back and continued: {_tally(ledger.audited)}",
        *notes,
    ]
    for violations in ledger.violations.values():
        lines += [f"BROKEN {len(violations):,} times: {violations[0].promise}", *(f"  {v}" for v in violations[:3])]
    return "\n".join(lines if ledger.violations else [*lines, "No promise was broken."])


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.most_common()) or "none"
