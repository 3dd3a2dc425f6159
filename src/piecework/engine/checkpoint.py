"""Writing the tables, a little behind the log.

When the checkpoint reaches a job's first change, it writes the job's current value. So a job that lives for less than
the lag is written only once, and a later transition in `pending` always has a stored job to apply to. A task or an
idempotency key is written when the checkpoint reaches its last change. Until then, recovery finds it in `pending`.
"""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import filterfalse
from typing import Final, TypeVar

from piecework.engine.closings import Closings
from piecework.engine.commit import Commit
from piecework.protocol.delta import Delta
from piecework.protocol.records import TERMINAL
from piecework.rules.market import Market
from piecework.store.database import Write
from piecework.store.log import event_subjects, index_subjects, job_subject, task_subject
from piecework.store.packed_table import blocks
from piecework.store.pending import CommittedTransaction
from piecework.store.store import RECORD_KINDS, Store
from piecework.store.tallies import Timed

K = TypeVar("K")
V = TypeVar("V")

LAG_S: Final = 1.0
# Commits wait while a slice is written, so it is kept short.
_SLICE_RECORDS: Final = 1000
# Records that share packed rows are cheap to write, so a slice takes this many times as many of them.
_PACKED_FACTOR: Final = 3


class Checkpointer:
    """Brings the tables up to date, a slice of the commits at a time, and drops finished records from memory."""

    def __init__(self, store: Store, market: Market) -> None:
        self._store = store
        self._market = market
        self._unwritten: deque[Commit] = deque()
        self._is_packed = False
        self.closings = Closings(store.database, market)
        # The records that are not written yet. Tasks and keys map to the position of their last change.
        self.jobs: set[int] = set()
        self.tasks: dict[int, int] = {}
        self.keys: dict[str, int] = {}

    def note(self, commit: Commit) -> None:
        self._unwritten.append(commit)
        self.jobs.update(commit.delta.jobs)
        self.tasks.update(dict.fromkeys(commit.delta.tasks, commit.position))
        # A key that is freed before it was written has no row to delete. Recovery repeats this from `pending`.
        commit.delta.freed_keys = list(filterfalse(self.keys.__contains__, commit.delta.freed_keys))
        self.keys.update(dict.fromkeys(commit.delta.keys, commit.position))

    @property
    def first_unwritten(self) -> int | None:
        return self._unwritten[0].position if self._unwritten else None

    def seconds_until_due(self) -> float:
        return self._unwritten[0].made_at + LAG_S - time.monotonic() if self._unwritten else float("inf")

    def write_all(self) -> None:
        """Afterwards every connection finds the tables up to date."""
        while self._unwritten:
            self.write_slice(lag_s=0)
        self._store.database.flush()

    def write_slice(self, lag_s: float = LAG_S / 2, *, skip_newest: bool = False) -> None:
        market, cutoff = self._market, time.monotonic() - lag_s
        delta, transactions = Delta(market.totals), list[CommittedTransaction]()
        subjects: defaultdict[str, list[int]] = defaultdict(list)
        tallies: list[Timed] = []
        position, most = 0, _SLICE_RECORDS * (_PACKED_FACTOR if self._is_packed else 1)
        while len(self._unwritten) > skip_newest and self._unwritten[0].made_at <= cutoff:
            commit = self._unwritten.popleft()
            position, changed = commit.position, commit.delta
            for field, _ in RECORD_KINDS.values():
                getattr(delta, field).update(getattr(changed, field))
            ids = list(filter(self.jobs.__contains__, changed.jobs))
            self.jobs.difference_update(ids)
            delta.jobs.update(zip(ids, map(market.jobs.get, ids), strict=True))
            _take_last_changed(changed.tasks, self.tasks, position, into=delta.tasks)
            _take_last_changed(changed.keys, self.keys, position, into=delta.keys)
            delta.freed_keys += changed.freed_keys
            transactions += commit.transactions
            if commit.tallies:
                tallies.append((commit.time_ms, commit.tallies))
            for subject in _subjects(commit):
                subjects[subject].append(position)
            if len(delta.jobs) + len(delta.tasks) + len(delta.keys) + len(transactions) >= most:
                break
        if not position:
            return
        # A delta that was read during recovery has old copies of these, so take the current ones.
        for field, _ in RECORD_KINDS.values():
            current = getattr(market, field)
            setattr(delta, field, {name: current.get(name) for name in getattr(delta, field)})
        write = Write()
        index_subjects(write, subjects)
        self._store.tallies.append(write, tallies)
        if any(queue.terms.close_after_ms is not None for queue in market.queues.values()):
            self.closings.plan(write, position, delta.jobs.values(), delta.tasks.values())
        rows = self._store.checkpoint(position, delta, transactions, write)
        self._is_packed = 10 * rows < len(delta.jobs) + len(delta.tasks)
        self._forget(delta)

    def _forget(self, written: Delta) -> None:
        market = self._market
        for id, job in written.jobs.items():
            if job is not None and job.state in TERMINAL:
                del market.jobs[id]
        for id, task in written.tasks.items():
            if task is not None and task.at_rest:
                del market.tasks[id]
        for key in written.keys:
            del market.keys[key]


def _take_last_changed(changes: Mapping[K, V], latest: dict[K, int], position: int, *, into: dict[K, V]) -> None:
    for key, value in changes.items():
        if latest[key] == position:
            into[key] = value
            del latest[key]


def _subjects(commit: Commit) -> list[str]:
    """What to index the entry under. Every account whose money moved is in the delta, so no history misses it."""
    delta = commit.delta
    subjects = [*delta.accounts, *map(job_subject, blocks(delta.jobs)), *map(task_subject, blocks(delta.tasks))]
    # A queue that has never had a slash or a dispute is spared the search.
    if any(q.slashes or q.disputes_open or q.disputes_ruled or q.disputes_lapsed for q in delta.queues.values()):
        subjects += event_subjects(commit.events)
    return subjects
