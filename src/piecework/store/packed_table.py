"""Jobs, tasks and attachments, stored in packed rows: consecutive ids that have the same labels share one row.

An item's labels are its values in the table's indexed columns. Jobs are mostly posted, claimed and finished in order,
so this writes a hundredth of the rows. At worst, each item has a row of its own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import groupby
from types import GenericAlias
from typing import Any, Final, Generic, TypeVar

import msgspec

from piecework.store.database import Database, Row, Write, chunks
from piecework.store.encoding import compress, decompress, encode
from piecework.store.schema import Table

T = TypeVar("T")
S = TypeVar("S")
Labels = tuple[str, ...]

# A row's ids never cross a multiple of this, which bounds both the search for an id and the cost of changing one item.
BLOCK: Final = 128
_PAGE_ROWS: Final = 2000
_SAMPLE_ROWS: Final = 300
_MOST_ROW_BYTES: Final = 128 * 1024

_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class PackedTable(Generic[T]):
    """A table of packed rows, read and written as a mapping from id to item."""

    def __init__(
        self, database: Database, table: Table, item_type: type[T], labels: Callable[[T], Labels] | None = None
    ) -> None:
        self._database = database
        self._table = table
        self._labels = labels
        self._decode = msgspec.msgpack.Decoder(item_type).decode
        self._decode_items = msgspec.msgpack.Decoder(GenericAlias(list, item_type)).decode
        self._highest_id: int | None = None

    def read(self, ids: Collection[int]) -> dict[int, T]:
        return self._items(self._covering(wanted := set(ids)), wanted)

    def read_some(self, ids: Collection[int], room: int) -> dict[int, T]:
        """The lowest of `ids`, reading no further once they fill `room` bytes."""
        wanted, firsts = set(ids), []
        for first, size in sorted(self._covering(wanted, "packed.id, packed.size")):
            firsts.append(first)
            room -= size
            if room <= 0:
                break
        return self._items(self._database.find(self._table, firsts), wanted)

    def _items(self, rows: list[Row], wanted: set[int]) -> dict[int, T]:
        decode = self._decode
        return {
            id: decode(raw)
            for row in rows
            for id, raw in enumerate(_split(decompress(row[-1])), row[0])
            if id in wanted
        }

    def scan(self, column: str | None = None, value: str | None = None) -> Iterator[list[T]]:
        """Every item, or those with this value in an indexed column, a page at a time."""
        condition, params = (f"{column} = ? AND", [value]) if column else ("", [])
        sql = f"SELECT id, items FROM {self._table.name} WHERE {condition} id > ? ORDER BY id LIMIT {_PAGE_ROWS}"
        after = 0
        while rows := self._database.query(sql, *params, after):
            yield [item for _, items in rows for item in self._decode_items(decompress(items))]
            after = rows[-1][0]

    def each(self, summary: Callable[[T], S]) -> Iterator[tuple[int, S]]:
        """Every id with a summary of its item, holding few items at a time, since they may be large."""
        for first, _, items in self._all_rows():
            yield from enumerate(map(summary, self._decode_items(items)), first)

    def checked(self, expected: Mapping[int, T]) -> Iterator[list[T]]:
        """Every row's items. Encoding is quicker than decoding, so a row is decoded only if it is not as `expected`."""
        for first, last, items in self._all_rows():
            members: list[Any] = list(map(expected.get, range(first, min(last + 1, first + BLOCK))))
            yield members if encode(members) == items and all(members) else self._decode_items(items)

    def _all_rows(self) -> Iterator[tuple[int, int, bytes]]:
        for rows in self._database.pages(self._table):
            for first, last, *_, items in rows:
                yield first, last, decompress(items)

    def newest_ids(self, where: Mapping[str, str], before: int, limit: int) -> list[int]:
        """`where` has a state, and any other indexed columns."""
        filters = [column for column in where if column != "state"]
        if len(filters) > 1:
            filters.sort(key=lambda column: self._reach(column, where, before))
        # The database has no statistics to choose by, so all filters but the rarest are hidden from its indexes.
        conditions = "".join(
            f"{column} || '' = ? AND " if column in filters[1:] else f"{column} = ? AND " for column in where
        )
        sql = f"SELECT id, last_id FROM {self._table.name} WHERE {conditions}id < ? ORDER BY id DESC LIMIT ?"
        ids: list[int] = []
        for first, last in self._database.query(sql, *where.values(), before, limit):
            ids += range(min(last, before - 1), first - 1, -1)
            if len(ids) >= limit:
                break
        return ids[:limit]

    def _reach(self, column: str, where: Mapping[str, str], before: int) -> int:
        """How far back a few hundred rows with this column's value go. The further, the rarer it is."""
        sql = f"SELECT id FROM {self._table.name} WHERE {column} = ? AND state = ? AND id < ? ORDER BY id DESC"
        rows = self._database.query(f"{sql} LIMIT 1 OFFSET {_SAMPLE_ROWS}", where[column], where["state"], before)
        return int(rows[0][0]) if rows else 0

    def oldest_id(self, queue: str, state: str) -> int | None:
        sql = f"SELECT id FROM {self._table.name} WHERE queue = ? AND state = ? ORDER BY id LIMIT 1"
        rows = self._database.query(sql, queue, state)
        return int(rows[0][0]) if rows else None

    def replace(self, write: Write, changes: Mapping[int, T | None]) -> None:
        """Like `save`, but works out which ids may be stored already. Nothing else may write to the table."""
        if self._highest_id is None:
            rows = self._database.query(f"SELECT last_id FROM {self._table.name} ORDER BY id DESC LIMIT 1")
            self._highest_id = int(rows[0][0]) if rows else 0
        ids = sorted(changes)
        self.save(write, changes, ids[: bisect_right(ids, self._highest_id)])
        self._highest_id = max(self._highest_id, ids[-1])

    def save(self, write: Write, changes: Mapping[int, T | None], maybe_stored: Collection[int]) -> None:
        """Store the items, and delete those given as None. Only ids in `maybe_stored` can have an older version."""
        rows = self._delete_old(write, changes, maybe_stored) if maybe_stored else []
        present = changes if all(changes.values()) else {id: item for id, item in changes.items() if item is not None}
        for start, stretch in _stretches(present):
            for labels, members in self._divide(stretch):
                rows.append(_row(start, labels, members))
                start += len(members)
        write.insert(self._table, rows)

    def _delete_old(self, write: Write, changes: Collection[int], maybe_stored: Collection[int]) -> list[Row]:
        """Delete the rows that have changed items, and return new rows for the rest of their items."""
        old_rows = self._covering(maybe_stored, "packed.id, packed.last_id")
        write.delete(self._table, [first for first, _ in old_rows])
        # Only rows that are partly kept are read: a thousand large attachments would not fit in memory.
        partly_kept = [first for first, last in old_rows if not all(id in changes for id in range(first, last + 1))]
        return [
            _row(start, row[3:-1], members)
            for row in self._database.find(self._table, partly_kept)
            for start, members in _stretches(
                {id: raw for id, raw in enumerate(_split(decompress(row[-1])), row[0]) if id not in changes}
            )
        ]

    def _divide(self, stretch: list[Any]) -> list[tuple[Labels, list[Any]]]:
        if self._labels is not None:
            return [(labels, list(members)) for labels, members in groupby(stretch, self._labels)]
        return [((), [item]) for item in stretch] if sum(map(len, stretch)) > _MOST_ROW_BYTES else [((), stretch)]

    def _covering(self, ids: Collection[int], columns: str = "packed.*") -> list[Row]:
        """The rows that hold any of `ids`."""
        rows: dict[int, Row] = {}
        for chunk in chunks(_spans(ids)):
            spans = ", ".join(["(CAST(? AS bigint), CAST(? AS bigint))"] * len(chunk))
            sql = (
                f"WITH wanted (low, high) AS (VALUES {spans}) SELECT {columns} FROM wanted JOIN {self._table.name} "
                f"packed ON packed.id BETWEEN low - low % {BLOCK} AND high AND packed.last_id >= low"
            )
            rows.update((row[0], row) for row in self._database.query(sql, *(end for span in chunk for end in span)))
        return list(rows.values())


def _row(first: int, labels: Labels, members: list[Any]) -> Row:
    items = encode(members)
    return (first, first + len(members) - 1, len(items), *labels, compress(items))


def blocks(ids: Collection[int]) -> list[int]:
    """One id from each block that has any of `ids`."""
    ordered, found, at = sorted(ids), [], 0
    while at < len(ordered):
        found.append(id := ordered[at])
        at = bisect_left(ordered, id - id % BLOCK + BLOCK, at)
    return found


def _spans(ids: Collection[int]) -> list[list[int]]:
    """Distinct ids, as the ends of their consecutive stretches."""
    ordered = sorted(ids)
    if ordered and ordered[-1] - ordered[0] + 1 == len(ordered):
        return [[ordered[0], ordered[-1]]]
    spans: list[list[int]] = []
    following = -1
    for id in ordered:
        if id == following:
            spans[-1][1] = id
        else:
            spans.append([id, id])
        following = id + 1
    return spans


def _stretches(items: Mapping[int, Any]) -> Iterator[tuple[int, list[Any]]]:
    """The items by consecutive ids within a block, each stretch with its first id."""
    ids = sorted(items)
    values, at = list(map(items.__getitem__, ids)), 0
    for low, high in _spans(ids):
        for start in (low, *range(low - low % BLOCK + BLOCK, high + 1, BLOCK)):
            count = min(start - start % BLOCK + BLOCK, high + 1) - start
            yield start, values[at : at + count]
            at += count
