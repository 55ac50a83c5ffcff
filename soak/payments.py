"""The tool's own record of its runs, which owes nothing to what the gateway says."""

from dataclasses import dataclass, field
from typing import TextIO

from soak.ledger import Ledger, Violation


@dataclass
class Payments:
    url: str
    journal: TextIO
    _receipts: dict[str, list[str]] = field(default_factory=dict)

    def _read(self) -> dict[str, list[str]]:
        for invoice, receipt in map(str.split, self.journal.readlines()):
            self._receipts.setdefault(invoice, []).append(receipt)
        return self._receipts

    def receipts(self, invoice: str) -> list[str]:
        """One for each run so far."""
        return self._read().get(invoice, [])

    def audit(self, ledger: Ledger) -> None:
        for invoice, receipts in self._read().items():
            ledger.tools["runs"] += len(receipts)
            ledger.tools["runs too many"] += len(receipts) - 1
            if (warrant := ledger.warrants.get(invoice)) is None:
                ledger.record(Violation("a call that is not approved never runs", invoice))
            elif len(receipts) > 1:
                ledger.record(Violation(f"a tool runs once for each {warrant}", (invoice, receipts)))
