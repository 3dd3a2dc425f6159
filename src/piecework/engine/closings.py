"""Closing finished jobs and tasks once their queue's `close_after_ms` has passed.

By then they have left memory, so the checkpoint that writes them also notes, in a table, when each is due.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import Final

import msgspec

from piecework.protocol.instructions import CloseJob, CloseTask, Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS, MINUTE, SECOND
from piecework.protocol.records import Job, Task
from piecework.rules.market import Market
from piecework.store.database import Database, Write
from piecework.store.encoding import encode
from piecework.store.schema import CLOSINGS

# The ids of jobs, and of tasks.
Ids = tuple[list[int], list[int]]

_ROWS_AT_ONCE: Final = 64
_TRY_AGAIN_MS: Final = MINUTE

_decode = msgspec.msgpack.Decoder(Ids).decode


class Closings:
    """A row is only a reminder: the records themselves say whether they may be closed, so a repeat does no harm."""

    def __init__(self, database: Database, market: Market) -> None:
        self._database, self._market = database, market
        self._due_ms = self._earliest_ms()
        # The rows that are being worked through, what is left of their ids, and the jobs that have to wait.
        self._rows: list[tuple[int, int]] = []
        self._left: Ids = ([], [])
        self._put_off: list[int] = []

    def _earliest_ms(self) -> float:
        rows = self._database.query("SELECT due_ms FROM closings ORDER BY due_ms LIMIT 1")
        return int(rows[0][0]) if rows else inf

    def plan(self, write: Write, position: int, jobs: Iterable[Job | None], tasks: Iterable[Task | None]) -> None:
        """Add to the checkpoint at `position` the times of the records that it writes."""
        due: defaultdict[int, Ids] = defaultdict(lambda: ([], []))
        for which, records in enumerate((jobs, tasks)):
            for record in records:
                if record is not None and record.close_ms:
                    due[record.close_ms + -record.close_ms % SECOND][which].append(record.id)
        write.insert(CLOSINGS, [(due_ms, position, encode(ids)) for due_ms, ids in due.items()])
        self._due_ms = min([self._due_ms, *due])

    def next_ms(self) -> float:
        """When there is something to do, on the market's clock."""
        return self._due_ms + self._market.totals.outage_ms + 1

    def take(self) -> list[Instruction]:
        """Up to one transaction of what may be due. Commit those that are `allowed` before the next call."""
        if self.next_ms() > self._market.now_ms:
            return []
        jobs, tasks = self._left
        if not (jobs or tasks):
            self._delete_rows()
            self._read_rows()
        orders: list[Instruction] = [*map(CloseJob, jobs[:MAX_INSTRUCTIONS])]
        orders += map(CloseTask, tasks[: MAX_INSTRUCTIONS - len(orders)])
        self._left = jobs[MAX_INSTRUCTIONS:], tasks[max(0, MAX_INSTRUCTIONS - len(jobs)) :]
        return orders

    def allowed(self, orders: list[Instruction]) -> list[Instruction]:
        """Those that the rules will accept, so that no refusal is logged. Their records have to be loaded."""
        return list(filter(self._may_close, dict.fromkeys(orders)))

    def _may_close(self, order: Instruction) -> bool:
        market = self._market
        if isinstance(order, CloseTask):
            # A task that is not at rest will change again, and then gets a new row.
            task = market.tasks.get(order.task)
            return task is not None and task.at_rest and bool(task.close_ms) and market.has_passed(task.close_ms)
        assert isinstance(order, CloseJob)
        if order.job in market.book.dependents:
            self._put_off.append(order.job)
            return False
        return order.job in market.jobs

    def _read_rows(self) -> None:
        sql = f"SELECT due_ms, position, ids FROM closings WHERE due_ms < ? ORDER BY due_ms LIMIT {_ROWS_AT_ONCE}"
        for due_ms, position, ids in self._database.query(sql, self._market.due_in(0)):
            self._rows.append((due_ms, position))
            for left, more in zip(self._left, _decode(ids), strict=True):
                left += more
        if not self._rows:
            self._due_ms = self._earliest_ms()

    def _delete_rows(self) -> None:
        if not self._rows:
            return
        write = Write()
        for key in self._rows:
            write.execute("DELETE FROM closings WHERE due_ms = ? AND position = ?", *key)
        if self._put_off:
            # No checkpoint has the position 0. Another row may have been put off in this same millisecond.
            due_ms = self._market.due_in(_TRY_AGAIN_MS)
            for (ids,) in self._database.query("SELECT ids FROM closings WHERE due_ms = ? AND position = 0", due_ms):
                self._put_off += _decode(ids)[0]
            write.insert(CLOSINGS, [(due_ms, 0, encode((self._put_off, [])))])
        self._database.write(write)
        self._rows, self._put_off = [], []
