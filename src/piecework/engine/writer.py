"""Building one log entry, and committing it."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Final

from msgspec.structs import replace

from piecework import rules
from piecework.engine.checkpoint import Checkpointer
from piecework.engine.commit import Commit
from piecework.engine.feed import Feed
from piecework.engine.file_uses import FileUses
from piecework.engine.record_loader import RecordLoader
from piecework.engine.requests import Request
from piecework.engine.transaction_index import TransactionIndex
from piecework.protocol.instructions import Instruction
from piecework.protocol.keys import Key
from piecework.protocol.limits import MINUTE
from piecework.protocol.log import NO_ENTRY, Entry, Head, Logged, Snapshot, StoredEntry, entry_hash, sign_head
from piecework.protocol.transactions import Envelope, Outcome, sign, transaction_id
from piecework.rules.market import Market
from piecework.store.database import Write
from piecework.store.encoding import encode
from piecework.store.files import FileLedger
from piecework.store.pending import CommittedTransaction, Pending, transitions_of
from piecework.store.store import Attached, Store

# While the database writes an entry of this size, there is time to prepare a slice of the checkpoint.
_SLOWLY_WRITTEN_BYTES: Final = 64 * 1024


class Writer:
    """Collects applied transactions and commits them as one entry. Only in between is memory ahead of the disk."""

    def __init__(self, store: Store, market: Market, unwritten: list[Commit], node: Key) -> None:
        self._store = store
        self._market = market
        self.node = node
        self.position, _, self._hash = store.log.last() or (0, 0, NO_ENTRY)
        self._head: Head | None = None
        self._logged: list[Logged] = []
        self._seen: list[CommittedTransaction] = []
        self.attachments: dict[bytes, bytes] = {}
        self.files = FileLedger(store.database)
        self._file_uses = FileUses(self.files, market)
        self.checkpointer = Checkpointer(store, market)
        self.loader = RecordLoader(store, market, self.checkpointer)
        self.feed = Feed(store.log, self.loader, self.position)
        self.committed = TransactionIndex(store, market.now_ms)
        for commit in unwritten:
            self.checkpointer.note(commit)
            self.committed.note(commit.transactions)

    def head(self) -> Head:
        if self._head is None or self._head.position != self.position:
            self._head = self.sign_head(self.position, self._hash)
        return self._head

    def sign_head(self, position: int, hash: bytes) -> Head:
        return sign_head(self.node, self._market.genesis, position, hash)

    def open(self, request: Request, *, needs_attachments: bool) -> None:
        """Decode a transaction, and keep its attachments for the entry. It is refused if one or a file is missing."""
        attachments = request.open(needs_attachments=needs_attachments)
        if request.files:
            self._file_uses.admit(self._market.owner_of(request.message.signer), request.files)
        self.attachments |= attachments

    def include(self, envelope: Envelope, id: bytes, expires_ms: int, outcomes: list[Outcome]) -> int:
        """Put an applied transaction in the entry. Returns the position that the entry will have."""
        self._logged.append(Logged(envelope.message, envelope.signature, outcomes))
        self._seen.append(CommittedTransaction(id, self.position + 1, expires_ms))
        return self.position + 1

    def apply_own(self, instructions: Sequence[Instruction], key: Key | None = None) -> list[Outcome]:
        """Sign, apply and include instructions that the server itself sends, by default as the node."""
        key, expires_ms = key or self.node, self._market.now_ms + MINUTE
        envelope = sign(key, self._market.genesis.id, expires_ms, instructions)
        outcomes = rules.apply(self._market, key.address, list(instructions))
        self.include(envelope, transaction_id(envelope.message), expires_ms, outcomes)
        return outcomes

    def commit(self, snapshot: Snapshot | None = None) -> Commit | None:
        """Put the entry on disk, if it has anything in it."""
        market = self._market
        effects, attachments = market.take_effects(), self.attachments
        logged, seen = self._logged, self._seen
        self._logged, self._seen, self.attachments = [], [], {}
        for hash, schedule in effects.scheduled_payloads.items():
            for payload in self._store.attachments["schedule_payloads"].read([schedule]).values():
                attachments[hash] = payload
                self._file_uses.admit_scheduled(hash, schedule)
        write = Write()
        self._file_uses.write(write, effects.attachments)
        if not logged and self.position and snapshot is None:
            return None

        position = self.position + 1
        genesis = market.genesis if position == 1 else None
        body = encode(Entry(position, market.now_ms, rules.VERSION, self._hash, logged, genesis, snapshot))
        entry = StoredEntry(position, market.now_ms, entry_hash(body), body, encode(effects.events))
        find: Callable[[Any], bytes | None] = attachments.get
        attached: Attached = {
            role: dict(zip(hashes, map(find, hashes.values()), strict=True))
            for role, hashes in effects.attachments.items()
        }
        transitions = transitions_of(effects.transitioned)
        pending = Pending(replace(effects.delta, jobs=effects.rewritten), seen, transitions, effects.tallies)
        self._store.keep_closed(write, effects.closed_jobs, effects.closed_tasks, market.now_ms)
        commit = Commit(position, market.now_ms, effects.delta, effects.events, seen, effects.tallies, effects.removed)
        with self._store.appending(entry, pending, attached, write) as is_under_way:
            # Nobody sees any of this before the step ends, and if the write fails, memory is discarded.
            self.position, self._hash = position, entry.hash
            self.checkpointer.note(commit)
            self.committed.note(seen)
            self.loader.cache_attachments(attached)
            self.feed.publish(commit)
            if is_under_way:
                self.head()
            if is_under_way and len(body) >= _SLOWLY_WRITTEN_BYTES:
                # Writing this entry's records would drop them from memory while `preload` still expects them there.
                self.write_due_slice(skip_newest=True)
        commit.write_s = time.monotonic() - commit.made_at
        return commit

    def write_due_slice(self, *, skip_newest: bool = False) -> None:
        if self.checkpointer.seconds_until_due() <= 0:
            self.checkpointer.write_slice(skip_newest=skip_newest)
            self.committed.forget(self._market.now_ms, self.checkpointer.first_unwritten)
