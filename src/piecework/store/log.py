"""Reading the log, and the index of its history."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Final

import msgspec

from piecework.protocol.events import Event, Moment
from piecework.protocol.limits import MAX_INLINE_BYTES
from piecework.protocol.log import Entry, StoredEntry
from piecework.protocol.records import Genesis
from piecework.store.database import Database, Row, Write
from piecework.store.encoding import compress, decompress, encode
from piecework.store.packed_table import BLOCK
from piecework.store.schema import SUBJECTS

_PAGE_ROWS: Final = 32
RARE_EVENTS: Final = {"slashed": "losses", "voted_for_worker": "rulings", "voted_for_creator": "rulings"}

decode_entry = msgspec.msgpack.Decoder(Entry).decode
decode_events = msgspec.msgpack.Decoder(list[Event]).decode
_decode_positions = msgspec.msgpack.Decoder(list[int]).decode


def job_subject(id: int) -> str:
    return f"jobs {id // BLOCK}"


def task_subject(id: int) -> str:
    return f"tasks {id // BLOCK}"


def event_subjects(events: list[Event]) -> set[str]:
    """The subjects under which an account's losses and rulings are found."""
    return {f"{RARE_EVENTS[event.what]} {event.address}" for event in events if event.what in RARE_EVENTS}


def log_row(entry: StoredEntry) -> Row:
    return (entry.position, entry.time_ms, entry.hash, compress(entry.history), compress(entry.body))


def index_subjects(write: Write, subjects: Mapping[str, list[int]]) -> None:
    write.insert(SUBJECTS, [(subject, at[-1], encode(at)) for subject, at in subjects.items()])


class Log:
    def __init__(self, database: Database) -> None:
        self._query = database.query

    def last(self) -> tuple[int, int, bytes] | None:
        """The last entry's position, time and hash."""
        rows = self._query("SELECT position, time_ms, hash FROM log ORDER BY position DESC LIMIT 1")
        return rows[0] if rows else None

    def size(self) -> int:
        """The stored bytes of all entries and their history. This reads the whole log."""
        return int(self._query("SELECT COALESCE(SUM(LENGTH(body) + LENGTH(history)), 0) FROM log")[0][0])

    def genesis(self) -> Genesis | None:
        first = self.entry(1)
        return first.genesis if first else None

    def hash_at(self, position: int) -> bytes | None:
        rows = self._query("SELECT hash FROM log WHERE position = ?", position)
        return rows[0][0] if rows else None

    def entry(self, position: int) -> Entry | None:
        rows = self._query("SELECT body FROM log WHERE position = ?", position)
        return decode_entry(decompress(rows[0][0])) if rows else None

    def page(self, after: int, limit: int) -> list[StoredEntry]:
        """The entries after a position, until they pass 4 MiB."""
        page, size = [], 0
        for position, time_ms, hash, history, body in self._rows("time_ms, hash, history, body", after):
            entry = StoredEntry(position, time_ms, hash, decompress(body), decompress(history))
            page.append(entry)
            size += len(entry.body) + len(entry.history)
            if len(page) == limit or size > MAX_INLINE_BYTES:
                break
        return page

    def moments(self, after: int) -> Iterator[Moment]:
        for position, time_ms, history in self._rows("time_ms, history", after):
            yield Moment(position, time_ms, decode_events(decompress(history)))

    def moment(self, position: int) -> Moment:
        ((time_ms, history),) = self._query("SELECT time_ms, history FROM log WHERE position = ?", position)
        return Moment(position, time_ms, decode_events(decompress(history)))

    def positions_about(self, subject: str, after: int) -> Iterator[int]:
        """The checkpointed entries that may have events about an address, or a block of jobs or tasks."""
        sql = "SELECT position, positions FROM subjects WHERE subject = ? AND position > ? ORDER BY position LIMIT 100"
        while rows := self._query(sql, subject, after):
            for _, positions in rows:
                yield from (position for position in _decode_positions(positions) if position > after)
            after = rows[-1][0]

    def latest_about(self, subject: str, before: int) -> Iterator[int]:
        """Like `positions_about`, but from the newest back."""
        # A row's own position is its last, so the first row past `before` can have earlier ones too.
        sql = "SELECT position FROM subjects WHERE subject = ? AND position >= ? ORDER BY position LIMIT 1"
        ((last,),) = self._query(sql, subject, before) or [(before,)]
        sql = "SELECT position, positions FROM subjects WHERE subject = ? AND position <= ? ORDER BY position DESC"
        while rows := self._query(f"{sql} LIMIT 100", subject, last):
            for _, positions in rows:
                yield from (position for position in reversed(_decode_positions(positions)) if position < before)
            last = rows[-1][0] - 1

    def position_before(self, time_ms: int) -> int:
        """The last position whose time is earlier than `time_ms`, or 0."""
        last = self.last()
        return bisect_left(
            range(1, last[0] + 1 if last else 1),
            time_ms,
            key=lambda position: self._query("SELECT time_ms FROM log WHERE position = ?", position)[0][0],
        )

    def _rows(self, columns: str, after: int) -> Iterator[Row]:
        sql = f"SELECT position, {columns} FROM log WHERE position > ? ORDER BY position LIMIT {_PAGE_ROWS}"
        while rows := self._query(sql, after):
            yield from rows
            after = rows[-1][0]
