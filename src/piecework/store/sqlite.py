"""SQLite, where the lease is a lock on a file beside the database.

Recent commits are in a second file, the WAL, and SQLite opens a database that has lost its WAL as if they had never
happened. So while a market is served, the main file carries a mark, and the WAL holds the change that clears it. Read
together they show no mark, and neither does the main file once any program has closed the database properly.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final

from filelock import FileLock, Timeout

from piecework.store.database import Database, FormatError, NoMarket, Row, StoreError, Write
from piecework.store.schema import FILE_CONTENTS, LOG, MARKET, ColumnType, Table, definitions

IN_MEMORY: Final = ":memory:"
# The first that takes over 999 parameters in a statement.
LOWEST_VERSION: Final = (3, 32)

_TYPES: Final[dict[ColumnType, str]] = {"int": "INTEGER", "text": "TEXT", "bytes": "BLOB"}
# SQLite's own merging of the WAL would clear the mark, so it is turned off, and `_merge_wal` takes its place.
_SETTINGS: Final = ("synchronous = FULL", "fullfsync = ON", "cache_size = -32000", "wal_autocheckpoint = 0")
_MERGE_PAGES: Final = 1000


def _size(path: str) -> int:
    return Path(path).stat().st_size if Path(path).exists() else 0


def _suffix(table: Table) -> str:
    """An integer key is the row's id already. Any other key would be stored twice, which only large rows are worth."""
    return "" if table.columns[table.key[0]] == "int" or table is FILE_CONTENTS else " WITHOUT ROWID"


class _WalReader:
    """Tells how full the WAL is. The file's size does not, since SQLite reuses the file without shrinking it."""

    def __init__(self, path: str, page_bytes: int) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self._page_bytes = page_bytes

    def has(self, pages: int) -> bool:
        # The file's header has 32 bytes, and each page's has 24. A page is current if it has the file's 8-byte salt.
        at = 32 + (pages - 1) * (24 + self._page_bytes)
        return os.pread(self._descriptor, 8, at + 8) == os.pread(self._descriptor, 8, 16)

    def close(self) -> None:
        os.close(self._descriptor)


class SQLite(Database):
    allows_standby = False

    @staticmethod
    def name_of(location: str) -> str:
        return location if location == IN_MEMORY else str(Path(location).expanduser().resolve())

    def __init__(self, location: str, *, create: bool) -> None:
        if sqlite3.sqlite_version_info < LOWEST_VERSION:
            raise FormatError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and Piecework needs "
                f"{'.'.join(map(str, LOWEST_VERSION))} or later. Use a Python that has a newer one, or PostgreSQL."
            )
        self.name = self.name_of(location)
        self._wal = f"{self.name}-wal"
        self._guard = threading.RLock()
        self._lease = None if location == IN_MEMORY else FileLock(f"{self.name}.lock", thread_local=False, mode=0o600)
        self._open_files: dict[str, os.stat_result] = {}
        self._wal_reader: _WalReader | None = None
        self._merge_at_pages = _MERGE_PAGES
        # When this connection last changed the main file.
        self._merged_ns: int | None = None
        with self._errors():
            if location != IN_MEMORY:
                self._find_file(create=create)
            self._connection = sqlite3.connect(
                self.name, isolation_level=None, check_same_thread=False, cached_statements=512
            )
        try:
            has_schema = self.has_schema()
            for setting in _SETTINGS:
                self.query(f"PRAGMA {setting}")
            self._require_wal(has_schema=has_schema)
        except BaseException:
            self._connection.close()
            raise

    def _find_file(self, *, create: bool) -> None:
        path = Path(self.name)
        # SQLite would delete such a WAL.
        if _size(self._wal) and not _size(self.name):
            raise FormatError(
                f"{self._wal} has a market's latest commits, but its database {path.name} is gone. Put that back, "
                f"or move {path.name}-wal to where it is now. If the database is lost, delete {path.name}-wal."
            )
        if not path.exists():
            if not create:
                raise NoMarket(f"there is no database at {self.name}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            # It holds every payload and result. SQLite gives its journal files the same mode.
            path.touch(mode=0o600)
        self._watch(self.name)

    def _require_wal(self, *, has_schema: bool) -> None:
        is_marked = has_schema and self.query("PRAGMA user_version") == [(1,)]
        if _size(self._wal):
            if is_marked:
                # The writer was killed during a merge.
                self.query("PRAGMA user_version = 0")
        # Version 0.1 set no mark, but a young market of its making has even its tables in the WAL.
        elif is_marked or (not has_schema and self.query("PRAGMA journal_mode") == [("wal",)]):
            accept = f"run: sqlite3 {self.name} 'PRAGMA user_version = 0'" if is_marked else "delete it."
            raise FormatError(
                f"{self.name} was moved or copied without its -wal file, which has the latest commits. Put that beside "
                f"it as {Path(self._wal).name}, or restore a backup. To go on without those commits, {accept}"
            )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._guard:
                yield
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_CORRUPT:
                way_out = "If it was moved without its -wal file, put that beside it. Otherwise restore a backup."
                raise StoreError(f"{self.name} is damaged. {way_out}") from error
            if code == sqlite3.SQLITE_NOTADB:
                raise FormatError(f"{self.name} is not a SQLite database. Name another file.") from None
            raise StoreError(f"{self.name}: {error}") from error

    def query(self, sql: str, *params: Any) -> list[Row]:
        with self._errors():
            return self._connection.execute(sql, params).fetchall()

    def write(self, write: Write) -> None:
        execute = self._connection.execute
        with self._errors():
            with self._connection:
                execute("BEGIN IMMEDIATE")
                for sql, params in write.each_statement():
                    execute(sql, params)
            if self.name != IN_MEMORY:
                # A commit to a deleted file succeeds. Checking after it, not before, leaves no gap for the deletion.
                self._require_files()
                if self._wal_reader is None or self._wal_reader.has(self._merge_at_pages):
                    self._merge_wal()

    def _merge_wal(self) -> None:
        """Copy the WAL into the main file along with the mark, and begin a new WAL by clearing the mark."""
        self.query("PRAGMA journal_mode = WAL")
        # The copying syncs the mark, and the next commit syncs its clearing.
        self.query("PRAGMA synchronous = NORMAL")
        try:
            self.query("PRAGMA user_version = 1")
            ((_, pages, _),) = self.query("PRAGMA wal_checkpoint(PASSIVE)")
            self.query("PRAGMA user_version = 0")
        finally:
            self.query("PRAGMA synchronous = FULL")
        self._merged_ns = Path(self.name).stat().st_mtime_ns
        if self._wal_reader is None:
            self._watch(self._wal, f"{self.name}-shm")
            self._wal_reader = _WalReader(self._wal, self.query("PRAGMA page_size")[0][0])
        # A long read, such as a backup, keeps the old WAL going. Trying again at every commit would only slow them.
        self._merge_at_pages = _MERGE_PAGES + (pages if self._wal_reader.has(_MERGE_PAGES) else 0)

    def _watch(self, *paths: str) -> None:
        self._open_files = {path: Path(path).stat() for path in paths} | self._open_files

    def _require_files(self) -> None:
        """A quicker `require_durable`, for each commit. On Linux, a `stat` of the WAL would slow the next sync."""
        with suppress(OSError):
            main = os.stat(self.name)  # noqa: PTH116
            is_unchanged = self._merged_ns is None or (
                main.st_mtime_ns == self._merged_ns and os.access(self._wal, os.F_OK)
            )
            if is_unchanged and os.path.samestat(main, self._open_files[self.name]):
                return
        raise StoreError(f"{self.name} or its WAL was deleted, moved or overwritten while in use.")

    def require_durable(self) -> None:
        with suppress(OSError):
            if all(os.path.samestat(Path(path).stat(), known) for path, known in self._open_files.items()):
                return
        raise StoreError(f"{self.name}, or a file that goes with it, was deleted, moved or replaced while in use.")

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        with self._errors(), self._connection:
            self._connection.execute("BEGIN")
            yield

    def tables(self) -> set[str]:
        names = {name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if names and not names >= {MARKET.name, LOG.name}:
            raise FormatError(f"{self.name} is another program's database. Name another file.")
        return names

    def schema(self, tables: Sequence[Table]) -> list[str]:
        return [sql for table in tables for sql in definitions(table, _TYPES, _suffix(table))]

    def try_lease(self) -> bool:
        if self._lease is None:
            return True
        with self._errors():
            try:
                self._lease.acquire(blocking=False)
            except Timeout:
                return False
            self._watch(self._lease.lock_file)
        return True

    def size(self) -> int:
        return _size(self.name) + _size(self._wal)

    def compact(self) -> None:
        # The copy passes through the WAL, and the file shrinks only when that is merged, which a reader prevents.
        self._empty_wal()
        self.query("VACUUM")
        self._empty_wal()

    def _empty_wal(self) -> None:
        ((is_busy, _, _),) = self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_busy:
            raise StoreError(f"{self.name} is being read, by a backup or an audit. Try again when that has ended.")

    def another(self) -> "SQLite":
        self.require_durable()
        return self if self.name == IN_MEMORY else SQLite(self.name, create=False)

    def close(self) -> None:
        with self._guard:
            try:
                self.require_durable()
            except StoreError:
                # SQLite would leave the WAL as it is: lost to a main file that was moved, and applied to any other
                # that takes its place. The open files can still be merged, whatever became of their names.
                with suppress(StoreError):
                    self.query("PRAGMA wal_checkpoint(TRUNCATE)")
            self._connection.close()
            reader, self._wal_reader = self._wal_reader, None
            if reader is not None:
                reader.close()
        if self._lease is not None:
            self._lease.release(force=True)
