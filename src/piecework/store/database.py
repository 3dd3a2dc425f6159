"""The little that the store asks of a database."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, Final, TypeVar

from piecework.protocol.errors import PieceworkError
from piecework.store.schema import Table

T = TypeVar("T")
Row = tuple[Any, ...]

# Both databases take over 30,000 parameters, but long statements are slow to plan and crowd their caches.
_MOST_PER_STATEMENT: Final = 512


class StoreError(PieceworkError):
    """The database failed. It may work again later."""


class FormatError(PieceworkError):
    """The database holds something that this release cannot open."""


class Write:
    """Changes that take effect together: first the statements, then the new rows."""

    def __init__(self) -> None:
        self.statements: list[tuple[str, Sequence[Any]]] = []
        self.inserts: list[tuple[Table, list[Row]]] = []

    def execute(self, sql: str, *params: Any) -> None:
        self.statements.append((sql, params))

    def delete(self, table: Table, keys: Sequence[Any]) -> None:
        for chunk in chunks(keys):
            self.execute(f"DELETE FROM {table.name} WHERE {table.key[0]} IN ({marks(len(chunk))})", *chunk)

    def insert(self, table: Table, rows: list[Row]) -> None:
        if rows:
            self.inserts.append((table, rows))


class Database(ABC):
    """One connection, which any thread may use. SQL marks parameters with `?`. Failures are `StoreError`."""

    # Whether a second node waits for the lease, or is an error.
    allows_standby: bool
    # The location, with no password.
    name: str

    @abstractmethod
    def query(self, sql: str, *params: Any) -> list[Row]: ...

    def find(self, table: Table, keys: Sequence[Any]) -> list[Row]:
        """The rows with these keys."""
        select = f"SELECT * FROM {table.name} WHERE {table.key[0]} IN"
        return [row for chunk in chunks(keys) for row in self.query(f"{select} ({marks(len(chunk))})", *chunk)]

    @abstractmethod
    def write(self, write: Write) -> None:
        """Commit durably, all or nothing."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Within this, queries see one moment."""

    @abstractmethod
    def has_schema(self) -> bool: ...

    @abstractmethod
    def schema(self) -> list[str]:
        """The statements that make the tables."""

    @abstractmethod
    def try_lease(self) -> bool:
        """Become the market's one writer, until this connection closes, if nobody else is."""

    @abstractmethod
    def another(self) -> "Database":
        """A second connection, for slow reads."""

    @abstractmethod
    def close(self) -> None: ...


def marks(count: int) -> str:
    return ", ".join("?" * count)


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Slices whose lengths are powers of two, so that few distinct statements are ever prepared."""
    start = 0
    while left := len(items) - start:
        size = min(_MOST_PER_STATEMENT, 1 << left.bit_length() - 1)
        yield items[start : start + size]
        start += size


@lru_cache(maxsize=1024)
def insert_statement(table: Table, row_count: int) -> str:
    values = ", ".join([f"({marks(len(table.columns))})"] * row_count)
    sql = f"INSERT INTO {table.name} VALUES {values}"
    if table.replaces:
        updates = ", ".join(f"{name} = excluded.{name}" for name in table.columns if name not in table.key)
        sql += f" ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {updates}"
    return sql


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))
