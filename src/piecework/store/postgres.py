"""PostgreSQL, where a market is a schema and the lease is an advisory lock.

The writer holds the lock on the one connection that it writes through. To depose it, a standby ends that connection,
so a writer that was only frozen wakes up unable to commit.
"""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from hashlib import sha256
from itertools import count
from typing import Any, Final
from urllib.parse import parse_qsl, quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper

from piecework.store.database import Database, FormatError, Row, StoreError, Write, insert_statement
from piecework.store.schema import TABLES, ColumnType, Table, definitions

# The writer beats every second.
SILENCE_S: Final = 3.0

_TYPES: Final[dict[ColumnType, str]] = {"int": "bigint", "text": 'text COLLATE "C"', "bytes": "bytea"}
_FEW_ROWS: Final = 32
_DEFAULTS: Final = {
    "application_name": "piecework",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "tcp_user_timeout": "10000",
    "target_session_attrs": "read-write",
}
_SESSION: Final = """
    SELECT set_config('search_path', ?, false), set_config('jit', 'off', false),
           set_config('enable_seqscan', 'off', false), set_config('enable_bitmapscan', 'off', false),
           CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""
_LEASE_HOLDER: Final = """
    SELECT pid, state_change, state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND classid::bigint = ? AND objid::bigint = ? AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


@lru_cache(maxsize=1024)
def _insert_all(shape: tuple[tuple[Table, int], ...]) -> str:
    *others, last = [insert_statement(table, row_count) for table, row_count in shape]
    ahead = ", ".join(f"t{number} AS ({sql})" for number, sql in enumerate(others))
    return f"WITH {ahead} {last}" if others else last


def _statements(write: Write) -> list[tuple[str, Sequence[Any]]]:
    if write.inserts and not write.statements and all(len(rows) <= _FEW_ROWS for _, rows in write.inserts):
        sql = _insert_all(tuple((table, len(rows)) for table, rows in write.inserts))
        return [(sql, [value for _, rows in write.inserts for row in rows for value in row])]
    return list(write.each_statement())


def _split_market(url: str) -> tuple[str, str]:
    """The URL as libpq takes it, and the name in its `market` parameter."""
    base, _, query = url.partition("?")
    params = dict(parse_qsl(query))
    market = params.pop("market", "default")
    if not re.fullmatch(r"[a-z0-9_]{1,48}", market):
        raise FormatError(f"{market!r} cannot name a market. Use up to 48 lower-case letters, digits and _.")
    return f"{base}?{urlencode(params, quote_via=quote)}" if params else base, market


class Postgres(Database):
    allows_standby = True

    def __init__(self, url: str) -> None:
        self._url = url
        conninfo, market = _split_market(url)
        try:
            given = conninfo_to_dict(conninfo)
        except psycopg.ProgrammingError:
            # libpq's own message would repeat the password.
            raise FormatError("the PostgreSQL URL is malformed. Write: postgresql://USER@HOST:PORT/DATABASE") from None
        self.name = f"market {market} in PostgreSQL at {given.get('host', 'localhost')}/{given.get('dbname', '')}"
        self._schema = f"piecework_{market}"
        self._lock_key = int.from_bytes(sha256(self._schema.encode()).digest()[:8]) >> 1
        self._guard = threading.RLock()
        self._unflushed: ExitStack | None = None
        self._last_sign: object = None
        self._silent_since = 0.0
        options: dict[str, Any] = {**_DEFAULTS, **given}
        with self._errors():
            self._connection = psycopg.connect(**options, autocommit=True, prepare_threshold=1)
            self._connection.prepared_max = 512
            # Otherwise an integer's type follows its size, and each mix of sizes is a statement to prepare.
            self._connection.adapters.register_dumper(int, Int8BinaryDumper)
            self._cursor = psycopg.RawCursor(self._connection)
        # Every query has an index made for it, and tables grow too fast for the planner's statistics to keep up.
        self.query(_SESSION, self._schema)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._guard:
                yield
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {str(error).strip()}") from error

    def query(self, sql: str, *params: Any) -> list[Row]:
        with self._errors():
            self.flush()
            return self._cursor.execute(_numbered(sql), params, binary=True).fetchall()

    def write(self, write: Write) -> None:
        with self._errors():
            self.flush()
            match _statements(write):
                case [(sql, params)]:
                    # A single statement is a transaction by itself, and the cheapest that there is.
                    self._cursor.execute(_numbered(sql), params)
                case statements:
                    self._send(statements)
                    self.flush()

    @contextmanager
    def writing(self, write: Write) -> Iterator[bool]:
        # The guard is held throughout, or another thread could be the one to hear of a failure.
        with self._errors():
            self.write_behind(write)
            sent = self._unflushed
            yield True
            if self._unflushed is sent:
                self.flush()

    def write_behind(self, write: Write) -> None:
        with self._errors():
            self.flush()
            self._send(_statements(write))

    def _send(self, statements: list[tuple[str, Sequence[Any]]]) -> None:
        execute = self._cursor.execute
        with ExitStack() as sent:
            sent.enter_context(self._pipelined_transaction())
            execute(b"BEGIN")
            for sql, params in statements:
                execute(_numbered(sql), params)
            execute(b"COMMIT")
            self._unflushed = sent.pop_all()

    @contextmanager
    def _pipelined_transaction(self) -> Iterator[None]:
        try:
            with self._connection.pipeline():
                yield
        finally:
            if self._connection.info.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                self._connection.rollback()

    def flush(self) -> None:
        if self._unflushed is not None:
            with self._errors():
                unflushed, self._unflushed = self._unflushed, None
                unflushed.close()

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        self.flush()
        with self._errors(), self._connection.transaction():
            self._cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield

    def has_schema(self) -> bool:
        return bool(self.query("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'market'", self._schema))

    def schema(self) -> list[str]:
        return [
            f"CREATE SCHEMA IF NOT EXISTS {self._schema}",
            *(sql for table in TABLES for sql in definitions(table, _TYPES)),
            # The store has compressed these already.
            *(
                f"ALTER TABLE {table.name} ALTER {column} SET STORAGE EXTERNAL"
                for table in TABLES
                for column, kind in table.columns.items()
                if kind == "bytes" and column not in table.key
            ),
            # Given statistics, the planner expects a common value soon, and walks the whole table where it is not.
            *(
                f"ALTER TABLE {table.name} " + ", ".join(f"ALTER {name} SET STATISTICS 0" for name in table.columns)
                for table in TABLES
            ),
        ]

    def try_lease(self) -> bool:
        if self.query("SELECT pg_try_advisory_lock(?::bigint)", self._lock_key)[0][0]:
            # The writer looks up by key alone, and planning a list of 500 keys costs more than finding them.
            self.query("SELECT set_config('plan_cache_mode', 'force_generic_plan', false)")
            return True
        # Taken before the queries, so that a stall of this node is never counted as the writer's silence.
        asked_at = time.monotonic()
        holders = self.query(_LEASE_HOLDER, *divmod(self._lock_key, 1 << 32))
        sign_of_life = (holders, self.has_schema() and self.query("SELECT beat FROM market"))
        # A writer that waits for the database is not at fault, and its successor would only wait as well.
        if sign_of_life != self._last_sign or any(is_waiting for _, _, is_waiting in holders):
            self._last_sign, self._silent_since = sign_of_life, time.monotonic()
        elif holders and asked_at - self._silent_since > SILENCE_S:
            self.query("SELECT pg_terminate_backend(?::int)", holders[0][0])
        return False

    def another(self) -> "Postgres":
        return Postgres(self._url)

    def close(self) -> None:
        with self._guard:
            with suppress(StoreError):
                self.flush()
            self._connection.close()
