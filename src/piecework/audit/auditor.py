"""Going through the log: the hash chain, every signature, and the rules once more."""

from collections import deque
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from piecework import rules
from piecework.audit.conservation import Holdings, vault_complaint
from piecework.local.atomic import write_file
from piecework.protocol.delta import Delta, job_key, task_key
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_LIFETIME_MS
from piecework.protocol.log import NO_ENTRY, Entry, Logged, Snapshot, StoredEntry, entry_hash
from piecework.protocol.records import Genesis
from piecework.protocol.tally import Group, Sums
from piecework.protocol.transactions import MALFORMED, Message, open_message, transaction_id
from piecework.rules.market import Market
from piecework.rules.versions import EARLIER_VERSIONS, read_logged, with_history_of
from piecework.store.encoding import decompress, encode, encode_compressed
from piecework.store.log import decode_entry


class AuditFailure(PieceworkError):
    """The first thing found wrong, and the entry at which it is."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(f"the audit failed at entry {position}: {reason}")
        self.position = position
        self.reason = reason


class _State(Struct):
    """All that an auditor knows besides the market's records."""

    position: int = 0
    hash: bytes = NO_ENTRY
    time_ms: int = 0
    rules: int = 0
    transactions: int = 0
    not_rerun: int = 0
    # Whether the records are the state at `position`. They are not after an entry that could not be run again.
    in_step: bool = True
    # Whether the records have what version 1 did not store. They do not, if its release saved them.
    has_history: bool = False


class _Saved(Struct):
    progress: _State
    genesis: Genesis
    records: Delta
    unexpired: list[tuple[int, bytes]]
    lasting: set[bytes]


def _whole(market: Market) -> Delta:
    return replace(market.standing_records(), jobs={**market.jobs}, tasks={**market.tasks})


class Auditor:
    """Rebuilds a market from its log, checking each entry. Give it them in order, and stop at an `AuditFailure`."""

    # Every account, queue and worker, and every job and task that has not been closed.
    market: Market

    def __init__(self) -> None:
        self._state = _State(has_history=True)
        self._unexpired: deque[tuple[int, bytes]] = deque()
        self._seen: set[bytes] = set()
        # The ids of the transactions that have no expiry.
        self.lasting: set[bytes] = set()
        self._snapshot: list[Delta] = []
        # The sum of all entries' tallies, or None unless this auditor has itself run every entry.
        self.tallies: Sums[Group] | None = Sums()

    @property
    def position(self) -> int:
        return self._state.position

    @property
    def hash(self) -> bytes:
        return self._state.hash

    @property
    def transactions(self) -> int:
        return self._state.transactions

    @property
    def not_rerun(self) -> int:
        """How many entries were made under other rules. Only their signatures and hashes were checked."""
        return self._state.not_rerun

    @property
    def in_step(self) -> bool:
        """Whether `market` is the state at `position`."""
        return self._state.in_step

    @property
    def awaits_upgrade(self) -> bool:
        """Whether the market's own records may still be as an earlier release stored them."""
        return self._state.rules in EARLIER_VERSIONS

    def check(self, stored: StoredEntry) -> Entry:
        state = self._state
        entry = self._linked(stored)
        messages = [self._signed(entry, logged) for logged in entry.transactions]
        if entry.rules < state.rules:
            raise self.failure(f"it goes back from version {state.rules} of the rules to version {entry.rules}.")
        if not rules.can_run(entry.rules):
            state.not_rerun += 1
            state.in_step = False
            self.tallies = None
        elif entry.snapshot is not None:
            self._take_snapshot(entry, entry.snapshot)
        elif not state.in_step or self._snapshot or state.rules not in (0, entry.rules):
            raise self.failure("the rules changed before it, and no whole snapshot was logged.")
        else:
            self._rerun(entry, messages, stored.history)
        state.position, state.hash = entry.position, stored.hash
        state.time_ms, state.rules = entry.time_ms, entry.rules
        state.transactions += len(messages)
        while self._unexpired and self._unexpired[0][0] < entry.time_ms:
            self._seen.remove(self._unexpired.popleft()[1])
        return entry

    def failure(self, reason: str) -> AuditFailure:
        """A failure of the entry that is being checked."""
        return AuditFailure(self.position + 1, reason)

    def _linked(self, stored: StoredEntry) -> Entry:
        if stored.position != self.position + 1:
            raise self.failure(f"it is missing: the log goes on with entry {stored.position}.")
        if entry_hash(stored.body) != stored.hash:
            raise self.failure("its bytes do not have the hash that is stored with them.")
        try:
            entry = decode_entry(stored.body)
        except MALFORMED as error:
            raise self.failure(f"it cannot be read: {error}") from None
        if (entry.position, entry.time_ms) != (stored.position, stored.time_ms):
            raise self.failure(f"it says that it is entry {entry.position}, made at {entry.time_ms}.")
        if entry.previous != self.hash:
            raise self.failure("it does not follow the entry before it: the hash chain is broken.")
        if (entry.genesis is not None) != (entry.position == 1):
            raise self.failure("the first entry, and no other, says what the market is.")
        if entry.genesis is not None:
            self._adopt(Market(entry.genesis))
            self._state.time_ms = entry.genesis.started_ms
        if entry.time_ms < self._state.time_ms:
            raise self.failure("the market's clock ran backwards.")
        return entry

    def _signed(self, entry: Entry, logged: Logged) -> Message:
        id = transaction_id(logged.message)
        try:
            message = open_message(logged.message, logged.signature, self.market.genesis.id)
        except Refused as refusal:
            raise self.failure(f"transaction {id.hex()} is not genuine: {refusal}") from None
        if not (message.lasts or entry.time_ms <= message.expires_ms <= entry.time_ms + MAX_LIFETIME_MS):
            raise self.failure(f"transaction {id.hex()} was taken outside the 5 minutes before its expiry.")
        if id in self._seen or id in self.lasting:
            raise self.failure(f"transaction {id.hex()} is in the log twice.")
        if message.lasts:
            self.lasting.add(id)
        else:
            self._seen.add(id)
            self._unexpired.append((message.expires_ms, id))
        return message

    def _rerun(self, entry: Entry, messages: list[Message], history: bytes) -> None:
        market = self.market
        market.advance(entry.time_ms)
        for logged, message in zip(entry.transactions, messages, strict=True):
            outcomes = rules.apply(market, message.signer, read_logged(entry.rules, logged.message, message))
            if outcomes == logged.outcomes:
                continue
            # The wording of a refusal is no part of the rules.
            given, claimed = ([replace(one, message=None) for one in each] for each in (outcomes, logged.outcomes))
            if given != claimed:
                at = next((at for at, pair in enumerate(zip(given, claimed, strict=False)) if pair[0] != pair[1]), 0)
                raise self.failure(
                    f"for instruction {at + 1} of transaction {transaction_id(logged.message).hex()}, the log has "
                    f"{msgspec.to_builtins(claimed[at : at + 1])} and the rules give {msgspec.to_builtins(given[at])}."
                )
        effects = market.take_effects()
        market.take_openings()
        if encode(effects.events) != history:
            raise self.failure("its history, from which timelines and statements are made, is not what the rules give.")
        if self.tallies is not None:
            for group, tally in effects.tallies.items():
                self.tallies.add(group, tally)
        self._holdings.update(effects.delta)
        self._require_conservation()

    def _require_conservation(self) -> None:
        held, supply, show = self._holdings.total, self.market.totals.supply, self.market.show
        if held != supply:
            raise self.failure(f"wallets and vaults hold {show(held)}, and the supply is {show(supply)}.")

    def _take_snapshot(self, entry: Entry, snapshot: Snapshot) -> None:
        if entry.transactions or snapshot.part not in (0, len(self._snapshot)):
            raise self.failure("it is not the next part of a snapshot.")
        self._snapshot[snapshot.part :] = [snapshot.records]
        if not snapshot.is_last:
            return
        stated = self._rebuilt(self.market.genesis, self._snapshot, entry.time_ms)
        self._snapshot = []
        given, claimed = _whole(self.market), _whole(stated)
        for field in () if self._state.has_history else ("accounts", "queues", "workers", "jobs"):
            own, theirs = getattr(given, field), getattr(claimed, field)
            setattr(given, field, {name: with_history_of(theirs.get(name), record) for name, record in own.items()})
        if self.in_step and claimed != given:
            raise self.failure("its snapshot is not the state that the entries before it give.")
        self._adopt(stated)
        self._state.in_step = self._state.has_history = True
        self._require_conservation()
        if complaint := vault_complaint(stated):
            raise self.failure(f"in its snapshot, {complaint}")

    @staticmethod
    def _rebuilt(genesis: Genesis, parts: list[Delta], now_ms: int) -> Market:
        market = Market(genesis)
        for part in parts:
            market.install(part)
        for key_of, records in ((job_key, market.jobs), (task_key, market.tasks)):
            for record in records.values():
                if record.idempotency_key is not None:
                    market.keys[key_of(record.queue, record.creator, record.idempotency_key)] = record.id
        market.now_ms = now_ms
        market.book.rebuild(now_ms)
        return market

    def _adopt(self, market: Market) -> None:
        self.market = market
        self._holdings = Holdings(market)

    def save(self, path: Path) -> None:
        """Write down where the audit stands, for `load`. In the middle of a snapshot, the earlier file stays."""
        if self._snapshot or not self.position:
            return
        records, unexpired = _whole(self.market), list(self._unexpired)
        write_file(path, encode_compressed(_Saved(self._state, self.market.genesis, records, unexpired, self.lasting)))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = msgspec.msgpack.decode(decompress(path.read_bytes()), type=_Saved)
        except (PieceworkError, *MALFORMED):
            raise PieceworkError(f"{path} is damaged. Delete it to audit from the first entry.") from None
        auditor = cls()
        auditor._state, auditor.lasting, auditor.tallies = saved.progress, saved.lasting, None
        auditor._unexpired.extend(saved.unexpired)
        auditor._seen.update(id for _, id in saved.unexpired)
        auditor._adopt(cls._rebuilt(saved.genesis, [saved.records], saved.progress.time_ms))
        return auditor
