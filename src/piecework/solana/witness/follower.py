"""Following the log: the audit, the log's clock, and the root at every mark."""

import asyncio
import time
from contextlib import suppress
from typing import Final

import msgspec
from msgspec import Struct

from piecework import rules
from piecework.audit import AuditFailure, Auditor
from piecework.client.connection import Connection
from piecework.protocol.limits import MINUTE, SECOND
from piecework.protocol.log import StoredEntry
from piecework.protocol.queries import GetLog
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import MALFORMED
from piecework.protocol.units import show_duration
from piecework.solana import backing
from piecework.solana.accounts import VaultState
from piecework.solana.clock import Moment
from piecework.solana.documents import dump_leaves
from piecework.solana.errors import VaultError
from piecework.solana.tree import Root, Tree
from piecework.solana.witness.journal import Journal, Mark
from piecework.solana.witness.memory import MemoryLimit
from piecework.solana.witness.relays import Relays
from piecework.solana.witness.view import View, clocks_ms

CLOCK_TOLERANCE_MS: Final = MINUTE


class _Versioned(Struct):
    rules: int


class Follower:
    """Audits each new entry of the log, and works out the root at every mark."""

    def __init__(self, view: View, journal: Journal, relays: Relays, memory: MemoryLimit) -> None:
        self._view = view
        self._memory = memory
        self._journal = journal
        self._relays = relays
        self._saved = journal.path.with_name("audit.state")
        if not journal.seen.position:
            self._saved.unlink(missing_ok=True)
        self.auditor = Auditor.load(self._saved) if self._saved.exists() else Auditor()
        self._started_ms = time.time_ns() // 1_000_000
        self._final: VaultState | None = None
        # Why the log is followed no further. Only a wrong time is saved, since a restart finds other faults again.
        self.fault = journal.seen.clock_fault

    def credited(self, owner: str) -> int:
        account = self.auditor.market.accounts.get(owner) if self.auditor.position else None
        return account.credited if account else 0

    async def catch_up(self, connection: Connection) -> None:
        if self.fault is not None:
            raise VaultError(self.fault)
        try:
            while not await self._take_page(connection):
                pass
        except AuditFailure as failure:
            self.fault = str(failure)
            raise

    async def _take_page(self, connection: Connection) -> bool:
        """Returns whether the log's end was reached."""
        auditor, seen = self.auditor, self._journal.seen
        asked_ms = min(clocks_ms(self._final or await self._view.state()))
        self._memory.require_room()
        page = await connection.read(GetLog(auditor.position))
        final = self._final = await self._view.state()
        if page.entries:
            latest = await self._view.state(final=False)
            for stored in page.entries:
                self._memory.require_room()
                await self._take(stored, connection.genesis, final, latest)
        elif page.head.position != auditor.position:
            raise VaultError(f"the server says that its log ends at {page.head.position}, but gives no more entries.")
        at_end = page.head.position <= auditor.position
        if auditor.position >= seen.position:
            seen.quiet_ms = max(seen.quiet_ms, asked_ms if at_end else 0)
            if page.entries:
                self._journal.save()
                self._relays.drop_settled(auditor)
        return at_end

    async def _take(self, stored: StoredEntry, served: Genesis, final: VaultState, latest: VaultState) -> None:
        auditor, seen = self.auditor, self._journal.seen
        is_new = auditor.position >= seen.position
        self._require_own_rules(stored)
        if is_new:
            self._require_timely(stored, latest)
        elif stored.position == seen.position and stored.hash != seen.hash:
            raise auditor.failure("it is not the entry that this witness saw before. History was rewritten.")
        marks = auditor.market.totals.marks if auditor.position else 0
        # The server decides how long an entry takes to check, and must not be able to hold up a veto with one.
        entry = await asyncio.to_thread(auditor.check, stored)
        if entry.genesis not in (None, served):
            raise AuditFailure(1, "it describes another market than the one that is served.")
        if not is_new:
            return
        if auditor.market.totals.marks > marks and auditor.position >= final.root.position:
            # A server that never says that its log has ended would get past the `quiet_ms` check with old marks.
            # So a mark that is served late counts as that much older.
            late_s = max(0, min(clocks_ms(latest)) - entry.time_ms - CLOCK_TOLERANCE_MS) // SECOND
            made = latest.now.plus(-late_s)
            # By the clock of a stuck node or a halted chain, a mark that is new would later seem to be old.
            made = Moment(max(made.s, entry.time_ms // SECOND), made.slot)
            was_away = entry.time_ms + CLOCK_TOLERANCE_MS < self._started_ms
            await self._note_mark(made, was_away, [final.root, final.pending, latest.root, latest.pending])
        seen.position, seen.hash = auditor.position, auditor.hash

    def _require_own_rules(self, stored: StoredEntry) -> None:
        # The auditor would skip an entry of other rules. One that cannot be decoded is left for it to report.
        with suppress(*MALFORMED):
            version = msgspec.msgpack.decode(stored.body, type=_Versioned).rules
            if not rules.can_run(version):
                self._journal.save()
                self.auditor.save(self._saved)
                raise self.auditor.failure(
                    f"it was made under version {version} of the rules, and this witness has {rules.VERSION}. "
                    "If you accept the change, restart the witness with that release."
                )

    def _require_timely(self, stored: StoredEntry, state: VaultState) -> None:
        seen = self._journal.seen
        ahead_ms, behind_ms = stored.time_ms - max(clocks_ms(state)), seen.quiet_ms - stored.time_ms
        if max(ahead_ms, behind_ms) > CLOCK_TOLERANCE_MS:
            side = "ahead of" if ahead_ms > behind_ms else "behind"
            failure = self.auditor.failure(f"it is {show_duration(max(ahead_ms, behind_ms))} {side} the chain's clock.")
            # Waiting would make a time in the future true, after it has ended reviews and deadlines early.
            seen.clock_fault = str(failure)
            self._journal.save()
            raise failure

    async def _note_mark(self, made: Moment, was_away: bool, on_chain: list[Root | None]) -> None:
        auditor, journal = self.auditor, self._journal
        # While this witness was away, nobody sent the server what it had been handed.
        lacking = [
            (relay.since, f"the transaction {id.hex()}, which was handed to this witness")
            for id, relay in self._relays.owed(auditor).items()
            if not was_away
        ] + [
            (deposit.since, f"a final deposit by {owner}")
            for owner, deposit in journal.seen.uncredited.items()
            if self.credited(owner) < deposit.total
        ]

        def write() -> Root:
            tree = Tree(backing.balances(auditor.market), position=auditor.position, head=auditor.hash)
            journal.files.put(tree.root, dump_leaves(tree))
            return tree.root

        since, lacks = min([*lacking, (made, None)], key=lambda cause: cause[0].s)
        journal.add(Mark(await asyncio.to_thread(write), lacks, since_s=since.s, since_slot=since.slot), on_chain)
        await asyncio.to_thread(auditor.save, self._saved)
