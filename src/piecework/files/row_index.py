"""The checked rows, and which line of the output answers each. It is kept in a temporary database, not in memory."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from hashlib import sha256
from itertools import count
from typing import Final

from piecework.files.lines import Line

# A row's key, its input as JSON, and its payload as an attachment if JSON cannot hold that.
Checked = tuple[str, bytes, bytes | None]
# The same, after the row's number.
Pending = tuple[int, str, bytes, bytes | None]
# A row's number, and its line's id, whether that is done, its offset, its size, its cost and its worker.
Place = tuple[int, int, int, int, int, str, str | None]

_TABLES: Final = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (n INTEGER PRIMARY KEY, key TEXT, input BLOB, packed BLOB);
-- What earlier runs wrote, in the output or `aside` in its file of dropped results.
CREATE TABLE lines (key TEXT, id INTEGER, done, aside, offset, size, cost, state, worker, others);
-- The best line of each row that has one.
CREATE TABLE places (n INTEGER PRIMARY KEY, id INTEGER, done, offset, size, cost, worker, aside DEFAULT 0);
"""
# The second of two equal rows is told from the first by a suffix, wherever in the input they stand.
_NUMBER_COPIES: Final = """
CREATE INDEX rows_by_key ON rows (key);
CREATE TABLE copies (n INTEGER PRIMARY KEY, copy);
INSERT INTO copies SELECT n, row_number() OVER (PARTITION BY key ORDER BY n) FROM rows
    WHERE key IN (SELECT key FROM rows GROUP BY key HAVING count(*) > 1);
UPDATE rows SET key = key || '.' || (SELECT copy FROM copies WHERE copies.n = rows.n)
    WHERE n IN (SELECT n FROM copies WHERE copy > 1);
"""
_MATCH: Final = """
DELETE FROM places;
UPDATE lines SET done = 0, state = 'distrusted' WHERE id IN (SELECT id FROM lines WHERE state = 'distrusted');
INSERT OR REPLACE INTO places SELECT n, id, done, offset, size, cost, worker, aside
    FROM lines CROSS JOIN rows USING (key) WHERE done OR NOT aside ORDER BY n, done, NOT aside, offset;
"""
_PAGE_ROWS: Final = 1000
_PAGE_BYTES: Final = 1 << 20


class RowIndex:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)
        self.rows = 0
        # For an output that is a CSV file. An input with semicolons shows that the user's spreadsheet expects them.
        self.delimiter = ","
        # Whether the rows are a table's, and so have keys that the line ends in their cells do not change.
        self.has_cells = False

    def close(self) -> None:
        self._db.close()

    # The input

    def take_rows(self, rows: Iterable[Checked]) -> None:
        # sqlite3 binds these types directly, and looks for an adapter for each bytes or bool.
        bound = ((key, bytearray(input), packed) for key, input, packed in rows)
        self.rows = self._db.executemany("INSERT INTO rows (key, input, packed) VALUES (?, ?, ?)", bound).rowcount
        self._db.executescript(_NUMBER_COPIES)

    def first_input(self) -> bytes:
        return bytes(self._db.execute("SELECT input FROM rows WHERE n = 1").fetchone()[0])

    def fingerprint(self) -> str:
        """The same for the same rows in the same order."""
        whole = sha256()
        for (key,) in self._db.execute("SELECT key FROM rows ORDER BY n"):
            whole.update(key.encode())
        return whole.hexdigest()

    # What earlier runs did

    def take_lines(self, lines: Iterable[tuple[str, Line, bool, bool, int, int]]) -> None:
        """Each with its row's key, whether it is done, whether it is aside, its offset and its size."""
        self._db.execute("DELETE FROM lines")
        self._db.executemany(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (key, line.id, done, aside, at, size, line.cost, line.state, line.worker, _joined(line.other_jobs))
                for key, line, done, aside, at, size in lines
            ),
        )
        self._db.executescript(_MATCH)

    def count(self, *, done: bool) -> int:
        return int(self._db.execute("SELECT count(*) FROM places WHERE done = ?", (done,)).fetchone()[0])

    def costs_of_done(self) -> Iterator[tuple[Decimal, int]]:
        """Each amount, and how many rows cost that."""
        found = self._db.execute("SELECT cost, count(*) FROM places WHERE done GROUP BY cost")
        return ((Decimal(cost), rows) for cost, rows in found)

    def paid_failures(self) -> Iterator[tuple[int, Decimal]]:
        """Each job or task that cost money and did not answer its row: its id and its latest cost."""
        found = self._db.execute(
            """SELECT id, cost, max(lines.rowid) FROM lines CROSS JOIN rows USING (key)
            WHERE NOT done AND id NOT IN (SELECT id FROM places WHERE done) GROUP BY id HAVING cost != '0'"""
        )
        return ((id, Decimal(cost)) for id, cost, _ in found)

    def recorded(self, ids: Iterable[int]) -> dict[int, tuple[bool, bool, int, int]]:
        """The latest line of each of these jobs or tasks: whether it is done and aside, its offset and its size."""
        wanted = set(ids)
        found = self._db.execute("SELECT id, others, done, aside, offset, size FROM lines ORDER BY rowid")
        return {
            id: tuple(line)
            for first, others, *line in (found if wanted else ())
            for id in (first, *map(int, (others or "").split()))
            if id in wanted
        }

    def jobs_with_no_worker(self) -> list[int]:
        """The jobs of the results that do not say whose they are, as release 0.1.0 wrote them."""
        return [id for (id,) in self._db.execute("SELECT DISTINCT id FROM lines WHERE done AND id AND worker IS NULL")]

    def set_workers(self, workers: Mapping[int, str | None]) -> None:
        """`workers` is by job id."""
        self._db.create_function("worker_of", 1, workers.get)
        for table in ("lines", "places"):
            self._db.execute(f"UPDATE {table} SET worker = worker_of(id) WHERE worker IS NULL")

    def done_by(self, workers: Collection[str]) -> list[tuple[int, int, int]]:
        """Some of the rows whose results came from these workers, with their lines' offsets and sizes."""
        query = f"SELECT n, offset, size FROM places WHERE done AND worker IN ({_marks(workers)}) LIMIT ?"
        return self._db.execute(query, (*workers, _PAGE_ROWS)).fetchall()

    def aside_by(self, workers: Collection[str]) -> list[tuple[int, int]]:
        """The same for results that no row needs now, which would otherwise come back with their rows."""
        query = f"SELECT offset, size FROM lines WHERE done AND aside AND worker IN ({_marks(workers)}) LIMIT ?"
        return self._db.execute(query, (*workers, _PAGE_ROWS)).fetchall()

    def distrust(self, ids: Iterable[int]) -> None:
        self._db.execute(f"UPDATE lines SET done = 0, state = 'distrusted' WHERE id IN ({', '.join(map(str, ids))})")

    def unused(self) -> Iterator[tuple[int, int, bool, bool]]:
        """Paid lines of the output that answer no row: offset, size, whether done, and whether also kept aside."""
        return self._db.execute(
            """SELECT offset, size, done, (id, state) IN (SELECT id, state FROM lines WHERE aside) FROM lines
            WHERE NOT aside AND cost != '0' AND state != 'distrusted' AND id NOT IN (SELECT id FROM places)"""
        )

    def revivable(self) -> list[tuple[int, int, int]]:
        """Some of the rows that a line aside answers, with its offset and size."""
        return self._db.execute("SELECT n, offset, size FROM places WHERE aside LIMIT ?", (_PAGE_ROWS,)).fetchall()

    def spare_key(self, key: str) -> str:
        """The first copy of `key` that is neither a row nor done, which it then counts as."""
        self._db.execute("CREATE INDEX IF NOT EXISTS lines_by_key ON lines (key)")
        taken = "SELECT 1 FROM rows WHERE key = :key UNION ALL SELECT 1 FROM lines WHERE key = :key AND done"
        copies = (key if copy == 1 else f"{key}.{copy}" for copy in count(1))
        spare = next(copy for copy in copies if not self._db.execute(taken, {"key": copy}).fetchone())
        self._db.execute("INSERT INTO lines (key, id, done, aside) VALUES (?, 0, 1, 1)", (spare,))
        return spare

    # This run

    def pending(self, only: Iterable[int] | None = None) -> Iterator[Pending]:
        """New rows first, so that rows which always fail cannot stop every run before it reaches the others."""
        self._db.executescript("DROP TABLE IF EXISTS pending; CREATE TABLE pending (n INTEGER);")
        if only is None:
            self._db.executescript(
                """INSERT INTO pending SELECT n FROM rows WHERE n NOT IN (SELECT n FROM places) ORDER BY n;
                INSERT INTO pending SELECT n FROM places WHERE NOT done ORDER BY n;"""
            )
        else:
            self._db.executemany("INSERT INTO pending VALUES (?)", ((n,) for n in only))
        after = 0
        while True:
            page, size = [], 0
            found = self._db.execute(
                "SELECT n, key, input, packed FROM pending CROSS JOIN rows USING (n) WHERE pending.rowid > ? "
                "ORDER BY pending.rowid LIMIT ?",
                (after, _PAGE_ROWS),
            )
            for row in found:
                page.append(row)
                size += len(row[2])
                if size > _PAGE_BYTES:
                    break
            found.close()
            if not page:
                return
            after += len(page)
            yield from page

    def place(self, places: Iterable[Place]) -> None:
        self._db.executemany("INSERT OR REPLACE INTO places VALUES (?, ?, ?, ?, ?, ?, ?, 0)", places)

    def in_order(self, after: int = 0) -> Iterator[tuple[int, bool, int, int]]:
        """The rows after this one that have a line in the output: number, whether done, offset and size."""
        return self._db.execute(
            "SELECT n, done, offset, size FROM places WHERE n > ? AND NOT aside ORDER BY n", (after,)
        )

    def rows_and_places(self) -> Iterator[tuple[bytes, int | None, int]]:
        """Each row's input, and its line's offset and size if it has one in the output."""
        return self._db.execute(
            "SELECT input, offset, size FROM rows LEFT JOIN places ON places.n = rows.n AND NOT aside ORDER BY rows.n"
        )


def _joined(ids: tuple[int, ...]) -> str | None:
    return " ".join(map(str, ids)) if ids else None


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
