"""What the store needs from a database, which SQLite and PostgreSQL each provide."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, Final, TypeVar

from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MIB
from piecework.store.schema import MARKET, Table

T = TypeVar("T")
Row = tuple[Any, ...]

# Both databases take over 30,000 parameters, but long statements are slow to plan and crowd their caches.
_MOST_PER_STATEMENT: Final = 512
_MOST_KEYS: Final = 1024
_PAGE_ROWS: Final = 2048
_PAGE_BYTES: Final = 4 * MIB


class StoreError(PieceworkError):
    """The database failed. It may work again later."""


class FormatError(PieceworkError):
    """The database holds something that this release cannot open."""


class NoMarket(FormatError):
    """The database does not exist, or is empty."""


class Write:
    """Changes that take effect together: first the statements, then the new rows."""

    def __init__(self) -> None:
        self.statements: list[tuple[str, Sequence[Any]]] = []
        self.inserts: list[tuple[Table, list[Row]]] = []

    def execute(self, sql: str, *params: Any) -> None:
        self.statements.append((sql, params))

    def delete(self, table: Table, keys: Sequence[Any]) -> None:
        for some in _key_lists(keys):
            self.execute(f"DELETE FROM {table.name} WHERE {table.key[0]} IN ({marks(len(some))})", *some)

    def insert(self, table: Table, rows: list[Row]) -> None:
        if rows:
            self.inserts.append((table, rows))

    def each_statement(self) -> Iterator[tuple[str, Sequence[Any]]]:
        yield from self.statements
        for table, rows in self.inserts:
            for chunk in chunks(rows):
                yield insert_statement(table, len(chunk)), list(chain.from_iterable(chunk))


class Database(ABC):
    """One connection, which any thread may use. SQL marks parameters with `?`. Failures are `StoreError`."""

    # Whether a second node waits for the lease, or is an error.
    allows_standby: bool
    # The location, with no password.
    name: str

    @abstractmethod
    def __init__(self, location: str, *, create: bool) -> None:
        """Connect. With `create`, a missing file is made."""

    @staticmethod
    @abstractmethod
    def name_of(location: str) -> str:
        """The `name` that a connection to `location` has."""

    @abstractmethod
    def query(self, sql: str, *params: Any) -> list[Row]: ...

    def find(self, table: Table, keys: Sequence[Any]) -> list[Row]:
        """The rows with these keys."""
        select = f"SELECT * FROM {table.name} WHERE {table.key[0]} IN"
        return [row for some in _key_lists(keys) for row in self.query(f"{select} ({marks(len(some))})", *some)]

    def pages(self, table: Table) -> Iterator[list[Row]]:
        """Every row, in order, about 4 MiB at a time however large the rows are. Use it in a `read_transaction`."""
        key = ", ".join(table.key)
        size = " + ".join(["0", *(f"length({name})" for name, kind in table.columns.items() if kind == "bytes")])
        rest, after = f"FROM {table.name} ORDER BY {key} LIMIT ?", list[Any]()
        # Neither database reads a value to tell its length.
        while sizes := self.query(f"SELECT {size} {rest}", *after, _PAGE_ROWS):
            while sizes:
                count = min(len(sizes), 1 + bisect_left(list(accumulate(row[0] for row in sizes)), _PAGE_BYTES))
                rows, sizes = self.query(f"SELECT * {rest}", *after, count), sizes[count:]
                after = [rows[-1][list(table.columns).index(name)] for name in table.key]
                rest = f"FROM {table.name} WHERE ({key}) > ({marks(len(after))}) ORDER BY {key} LIMIT ?"
                yield rows

    @abstractmethod
    def write(self, write: Write) -> None:
        """Commit durably, all or nothing."""

    @contextmanager
    def writing(self, write: Write) -> Iterator[bool]:
        """Like `write`, which is done when the block ends. Gives whether the block runs while the database works."""
        self.write(write)
        yield False

    def write_behind(self, write: Write) -> None:
        """Like `write`, but it may still be under way on return. The next call waits for it, and raises its failure."""
        self.write(write)

    def flush(self) -> None:  # noqa: B027
        """Wait for `write_behind`, so that other connections see it."""

    def require_durable(self) -> None:  # noqa: B027
        """Raise if a commit might not be found after a restart or a power cut."""

    @abstractmethod
    def read_transaction(self) -> AbstractContextManager[None]:
        """Within this, queries see one moment."""

    @abstractmethod
    def tables(self) -> set[str]:
        """The names of the market's tables that exist."""

    def has_schema(self) -> bool:
        return MARKET.name in self.tables()

    @abstractmethod
    def schema(self, tables: Sequence[Table]) -> list[str]:
        """The statements that make these tables."""

    @abstractmethod
    def try_lease(self) -> bool:
        """Become the market's one writer, until this connection closes, if nobody else is."""

    @abstractmethod
    def size(self) -> int:
        """The bytes that the market takes on the disk, unused space included."""

    @abstractmethod
    def compact(self) -> None:
        """Give unused space back to the system. It needs the lease, and room for a copy of what is in use."""

    @abstractmethod
    def another(self) -> "Database":
        """A second connection, for slow reads."""

    @abstractmethod
    def close(self) -> None: ...


@lru_cache(maxsize=64)
def marks(count: int) -> str:
    return ", ".join("?" * count)


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Slices whose lengths are powers of two, so that few distinct statements are ever prepared."""
    start = 0
    while left := len(items) - start:
        size = min(_MOST_PER_STATEMENT, 1 << left.bit_length() - 1)
        yield items[start : start + size]
        start += size


def _key_lists(keys: Sequence[T]) -> Iterator[list[T]]:
    """Like `chunks`, but in fewer round trips: a list is padded to a power of two by repeating a key."""
    for start in range(0, len(keys), _MOST_KEYS):
        some = list(keys[start : start + _MOST_KEYS])
        yield some + some[:1] * ((1 << (len(some) - 1).bit_length()) - len(some))


@lru_cache(maxsize=1024)
def insert_statement(table: Table, row_count: int) -> str:
    values = ", ".join([f"({marks(len(table.columns))})"] * row_count)
    sql = f"INSERT INTO {table.name} VALUES {values}"
    if table.replaces:
        updates = ", ".join(f"{name} = excluded.{name}" for name in table.columns if name not in table.key)
        sql += f" ON CONFLICT ({', '.join(table.key)}) DO " + (f"UPDATE SET {updates}" if updates else "NOTHING")
    return sql
