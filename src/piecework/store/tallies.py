"""The figures that reports are made from, stored so that any period is summed from a few rows.

A row of level 0 has the tallies of some consecutive entries, each with its time, and their sum. A row of a higher
level has the sum of 32 rows of the level below. A reader takes a row's sum if all of it is in one period, and
otherwise looks at its parts.
"""

from collections.abc import Callable, Iterator
from typing import Final

import msgspec

from piecework.protocol.tally import Tallies, merged
from piecework.store.database import Database, Row, Write
from piecework.store.encoding import decompress, encode_compressed
from piecework.store.schema import TALLIES

# An entry's time and its tallies.
Timed = tuple[int, Tallies]

_PARTS: Final = 32
_TOP_LEVEL: Final = 2
# A row's id is its level times this, plus its number within the level.
_LEVEL: Final = 2**48
# Commits wait while parts are added up. A row whose parts are larger than this gets no sum.
_MOST_SUMMED_BYTES: Final = 256 * 1024

_decode_sums = msgspec.msgpack.Decoder(Tallies).decode
_decode_entries = msgspec.msgpack.Decoder(list[Timed]).decode


class TallyTable:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._written: int | None = None

    def append(self, write: Write, entries: list[Timed]) -> None:
        """Call it once for each write, and commit that before the next call."""
        if not entries:
            return
        number = self._count(0) if self._written is None else self._written
        first_ms, last_ms = entries[0][0], entries[-1][0]
        sums = encode_compressed(merged(tallies for _, tallies in entries))
        rows = [(number, first_ms, last_ms, sums, encode_compressed(entries) if first_ms < last_ms else b"")]
        for level in range(1, _TOP_LEVEL + 1):
            # Each level is one write behind the one below, whose last part it has to read.
            whole, rest = divmod(number - level + 1, _PARTS**level)
            if whole > 0 and not rest:
                rows.append(self._summed(level, whole - 1))
        write.insert(TALLIES, list(rows))
        self._written = number + 1

    def clear(self, write: Write) -> None:
        write.execute("DELETE FROM tallies")
        self._written = 0

    def _count(self, level: int) -> int:
        sql = "SELECT id FROM tallies WHERE id >= ? AND id < ? ORDER BY id DESC LIMIT 1"
        rows = self._database.query(sql, level * _LEVEL, (level + 1) * _LEVEL)
        return int(rows[0][0]) % _LEVEL + 1 if rows else 0

    def _summed(self, level: int, number: int) -> Row:
        first = (level - 1) * _LEVEL + number * _PARTS
        parts = ("FROM tallies WHERE id >= ? AND id < ? ORDER BY id", first, first + _PARTS)
        sizes = self._database.query(f"SELECT first_ms, last_ms, length(sums) {parts[0]}", *parts[1:])
        sums = b""
        if all(size for *_, size in sizes) and sum(size for *_, size in sizes) <= _MOST_SUMMED_BYTES:
            rows = self._database.query(f"SELECT sums {parts[0]}", *parts[1:])
            sums = encode_compressed(merged(_decode_sums(decompress(stored)) for (stored,) in rows))
        return (level * _LEVEL + number, sizes[0][0], sizes[-1][1], sums, b"")

    def between(self, since_ms: int, until_ms: int, period_of: Callable[[int], object]) -> Iterator[Timed]:
        """All that falls in this time, in sums that each lie within one period. Use it in a `read_transaction`."""

        def read(level: int, start: int, end: int) -> Iterator[Timed]:
            for id, first_ms, last_ms, sums in self._rows(level, start, end, since_ms, until_ms):
                if sums and since_ms <= first_ms and last_ms < until_ms and period_of(first_ms) == period_of(last_ms):
                    yield first_ms, _decode_sums(decompress(sums))
                elif level:
                    yield from read(level - 1, id % _LEVEL * _PARTS, (id % _LEVEL + 1) * _PARTS)
                else:
                    ((entries,),) = self._database.query("SELECT entries FROM tallies WHERE id = ?", id)
                    yield from (one for one in _decode_entries(decompress(entries)) if since_ms <= one[0] < until_ms)

        covered = 0
        for level in range(_TOP_LEVEL, -1, -1):
            count = self._count(level)
            yield from read(level, covered, count)
            covered = count * _PARTS

    def _rows(self, level: int, start: int, end: int, since_ms: int, until_ms: int) -> Iterator[Row]:
        sql = (
            "SELECT id, first_ms, last_ms, sums FROM tallies "
            f"WHERE id >= ? AND id < ? AND last_ms >= ? AND first_ms < ? ORDER BY id LIMIT {_PARTS}"
        )
        start, end = level * _LEVEL + start, level * _LEVEL + end
        while start < end and (rows := self._database.query(sql, start, end, since_ms, until_ms)):
            yield from rows
            start = rows[-1][0] + 1
