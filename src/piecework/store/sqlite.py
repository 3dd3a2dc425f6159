"""SQLite, where the lease is a lock on a file beside the database."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from filelock import FileLock, Timeout

from piecework.store.database import Database, FormatError, Row, StoreError, Write
from piecework.store.schema import LOG, MARKET, TABLES, ColumnType, definitions

IN_MEMORY: Final = ":memory:"

_TYPES: Final[dict[ColumnType, str]] = {"int": "INTEGER", "text": "TEXT", "bytes": "BLOB"}
_SETTINGS: Final = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "cache_size = -32000")


class SQLite(Database):
    allows_standby = False

    def __init__(self, location: str, *, create: bool) -> None:
        self.name = location if location == IN_MEMORY else str(Path(location).expanduser().resolve())
        self._guard = threading.RLock()
        self._lease = None if location == IN_MEMORY else FileLock(f"{self.name}.lock", thread_local=False, mode=0o600)
        with self._errors():
            if location != IN_MEMORY and not Path(self.name).exists():
                if not create:
                    raise FormatError(f"there is no database at {self.name}.")
                Path(self.name).parent.mkdir(parents=True, exist_ok=True)
                # It holds every payload and result. SQLite gives its journal files the same mode.
                Path(self.name).touch(mode=0o600)
            self._connection = sqlite3.connect(
                self.name, isolation_level=None, check_same_thread=False, cached_statements=512
            )
        try:
            self.has_schema()
            for setting in _SETTINGS:
                self.query(f"PRAGMA {setting}")
        except BaseException:
            self._connection.close()
            raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._guard:
                yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise FormatError(f"{self.name} is not a SQLite database. Name another file.") from None
            raise StoreError(f"{self.name}: {error}") from error

    def query(self, sql: str, *params: Any) -> list[Row]:
        with self._errors():
            return self._connection.execute(sql, params).fetchall()

    def write(self, write: Write) -> None:
        execute = self._connection.execute
        with self._errors(), self._connection:
            execute("BEGIN IMMEDIATE")
            for sql, params in write.each_statement():
                execute(sql, params)

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        with self._errors(), self._connection:
            self._connection.execute("BEGIN")
            yield

    def has_schema(self) -> bool:
        names = {name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if names and not names >= {MARKET.name, LOG.name}:
            raise FormatError(f"{self.name} is another program's database. Name another file.")
        return bool(names)

    def schema(self) -> list[str]:
        # An integer key is the row's id already. Any other key would be stored twice.
        return [
            sql
            for table in TABLES
            for sql in definitions(table, _TYPES, "" if table.columns[table.key[0]] == "int" else " WITHOUT ROWID")
        ]

    def try_lease(self) -> bool:
        if self._lease is None:
            return True
        with self._errors():
            try:
                self._lease.acquire(blocking=False)
            except Timeout:
                return False
        return True

    def another(self) -> "SQLite":
        return self if self.name == IN_MEMORY else SQLite(self.name, create=False)

    def close(self) -> None:
        with self._guard:
            self._connection.close()
        if self._lease is not None:
            self._lease.release(force=True)
