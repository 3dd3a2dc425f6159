"""A whole audit, which may go on from the last one, and what it found."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from piecework.audit import sources
from piecework.audit.auditor import Auditor
from piecework.local.home import private_folder
from piecework.protocol.json_form import to_json
from piecework.protocol.log import Head

if TYPE_CHECKING:
    from piecework.engine.reserves import Reserves


@dataclass
class Report:
    """An audit that met no bad entry. It began after entry `start`, and held the log to `heads` signed heads."""

    auditor: Auditor
    start: int
    heads: int
    reserves: "Reserves | None" = None

    def fields(self) -> dict[str, Any]:
        auditor, market, reserves = self.auditor, self.auditor.market, self.reserves
        text = market.genesis.token.to_text
        return {
            "status": "short" if reserves and reserves.shortfall else "not re-run" if auditor.not_rerun else "passed",
            "market": market.genesis.id,
            "position": auditor.position,
            "hash": auditor.hash.hex(),
            "continued_from": self.start,
            "transactions": auditor.transactions,
            "not_rerun": auditor.not_rerun,
            "heads": self.heads,
            "supply": text(market.totals.supply) if auditor.in_step else None,
        } | ({"reserves": to_json(reserves, text)} if reserves else {})

    def objection(self, *, trust_snapshots: bool) -> str | None:
        """Why the market does not pass all the same."""
        auditor = self.auditor
        if self.reserves and self.reserves.shortfall:
            return f"the vault holds {auditor.market.show(self.reserves.shortfall)} less than the market owes."
        if auditor.not_rerun and not (trust_snapshots and auditor.in_step):
            return (
                f"{auditor.not_rerun:,} entries were made under other rules, and were not run again. Audit them with "
                "the release that made them and --continue, or accept the snapshot after them with --trust-snapshots."
            )
        return None


def audit_source(
    source: sources.Source, heads: Sequence[Head], resume: bool, on_progress: Callable[[int], None]
) -> Report:
    """With `resume`, it starts where the last such audit of this market ended, and saves where it ends itself."""
    saved = private_folder("audits") / f"{bytes.fromhex(source.genesis.id).hex()}.state" if resume else None
    auditor = Auditor.load(saved) if saved and saved.exists() else Auditor()
    report = Report(auditor, auditor.position, len(heads))
    # The audit makes no reference cycles, and each collection would walk all that it holds.
    gc.disable()
    try:
        sources.audit(source, auditor, heads, on_progress)
    finally:
        gc.enable()
    if saved:
        auditor.save(saved)
    return report
