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
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import Int8BinaryDumper

from piecework.store.database import Database, FormatError, Row, StoreError, Write, insert_statement
from piecework.store.postgres_pipeline import Pipeline, Statement
from piecework.store.schema import TABLES, ColumnType, Table, definitions

# How long a standby waits before it deposes a writer, which should beat every second.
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
# Every query has an index made for it, and tables grow too fast for the planner's statistics to keep up.
# Below `on`, a commit returns before it is on disk here or on the synchronous standby. It is set even where it is `on`
# already, so that a change to the server's configuration cannot lower it.
_SESSION: Final = """
    SELECT set_config('search_path', ?, false), set_config('jit', 'off', false),
           set_config('enable_seqscan', 'off', false), set_config('enable_bitmapscan', 'off', false),
           set_config('synchronous_commit',
                      CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END,
                      false)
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
def _insert_all(shape: tuple[tuple[Table, int], ...]) -> bytes:
    *others, last = [insert_statement(table, row_count) for table, row_count in shape]
    ahead = ", ".join(f"t{number} AS ({sql})" for number, sql in enumerate(others))
    return _numbered(f"WITH {ahead} {last}" if others else last)


def _statements(write: Write) -> list[Statement]:
    shape = tuple([(table, len(rows)) for table, rows in write.inserts])
    if shape and not write.statements and max([row_count for _, row_count in shape]) <= _FEW_ROWS:
        # One statement costs PostgreSQL less than one for each table.
        return [(_insert_all(shape), [value for _, rows in write.inserts for row in rows for value in row])]
    return [(_numbered(sql), params) for sql, params in write.each_statement()]


def _parse(url: str) -> tuple[dict[str, Any], str]:
    """libpq's reading of the URL, and the name in its `market` parameter. Nothing else in the URL is touched."""
    # As in libpq, the user and password run to the first @, and may have a ? in them.
    base, query = re.findall(r"(?s)\A(\w+://(?:[^@/]*@)?[^?]*)\??(.*)", url)[0]
    params = [param for param in query.split("&") if param and not param.startswith("market=")]
    market = unquote(["default", *re.findall(r"(?:^|&)market=([^&]*)", query)][-1])
    if not re.fullmatch(r"[a-z0-9_]{1,48}", market):
        raise FormatError(f"{market!r} cannot name a market. Use up to 48 lower-case letters, digits and _.")
    with suppress(psycopg.ProgrammingError):
        given = conninfo_to_dict(f"{base}?{'&'.join(params)}" if params else base)
        # With a bare @ or / in the password, libpq takes a part of it for the host or the database, and prints it.
        if "@" not in re.sub(r"\A\w+://[^@/]*@", "", base):
            return given, market
    # libpq's own message would repeat the password.
    raise FormatError(
        "the PostgreSQL URL is malformed. Write: postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with %40 for any other @, and in the password %2F for / and %25 for %."
    )


def _backend_pid(connection: psycopg.Connection[Row]) -> int:
    return int(connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])


class Postgres(Database):
    allows_standby = True

    @staticmethod
    def name_of(location: str) -> str:
        given, market = _parse(location)
        server = given.get("host", "localhost") + (f":{given['port']}" if "port" in given else "")
        return f"market {market} in PostgreSQL at {server}/{given.get('dbname', '')}"

    def __init__(self, location: str, *, create: bool = False, check_pooling: bool = True) -> None:
        self._url = location
        self.name = self.name_of(location)
        given, market = _parse(location)
        self._schema = f"piecework_{market}"
        self._lock_key = int.from_bytes(sha256(self._schema.encode()).digest()[:8]) >> 1
        self._guard = threading.RLock()
        self._last_sign: object = None
        self._silent_since = 0.0
        # In a database whose encoding is SQL_ASCII, text would otherwise come back as bytes.
        options: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8", "autocommit": True}
        with self._errors(), ExitStack() as on_failure:
            self._connection = psycopg.connect(**options)
            on_failure.callback(self._connection.close)
            if check_pooling:
                self._require_own_session(options)
            # Otherwise an integer's type follows its size, and each mix of sizes is a statement to prepare.
            self._connection.adapters.register_dumper(int, Int8BinaryDumper)
            self._pipeline = Pipeline(self._connection)
            self.query(_SESSION, self._schema)
            on_failure.pop_all()

    def _require_own_session(self, options: dict[str, Any]) -> None:
        """The lease, the schema and `synchronous_commit` belong to a session, so it must not be shared or swapped."""
        pid = _backend_pid(self._connection)
        # Only a pooler makes up the process id that it announces.
        if pid == self._connection.info.backend_pid:
            return
        with psycopg.connect(**options) as other:
            # A pooler hands out its sessions in rotation, which changes ours, or newest first, which shares it.
            if _backend_pid(self._connection) != pid or _backend_pid(other) == pid:
                raise FormatError(
                    f"{self.name} is behind a pooler that shares sessions between clients, which could give the "
                    "market two writers. Connect to PostgreSQL directly, or set the pooler to session mode."
                )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._guard:
                yield
        except psycopg.Error as error:
            raise StoreError(f"{self.name}: {str(error).strip()}") from error

    def query(self, sql: str, *params: Any) -> list[Row]:
        with self._errors():
            return self._pipeline.rows((_numbered(sql), params))

    def write(self, write: Write) -> None:
        with self.writing(write):
            pass

    @contextmanager
    def writing(self, write: Write) -> Iterator[bool]:
        # The lock is held throughout. Otherwise another thread's query could flush this write, and take its error.
        with self._errors():
            self._pipeline.send(_statements(write))
            sends = self._pipeline.sends
            yield True
            # A later send has waited for this one already.
            if self._pipeline.sends == sends:
                self._pipeline.finish()

    def write_behind(self, write: Write) -> None:
        with self._errors():
            self._pipeline.send(_statements(write))

    def flush(self) -> None:
        with self._errors():
            self._pipeline.finish()

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        with self._guard:
            self.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            try:
                yield
            finally:
                # A connection that is lost has ended its transaction.
                with suppress(StoreError):
                    self.query("ROLLBACK")

    def tables(self) -> set[str]:
        return {name for (name,) in self.query("SELECT tablename FROM pg_tables WHERE schemaname = ?", self._schema)}

    def schema(self, tables: Sequence[Table]) -> list[str]:
        return [
            f"CREATE SCHEMA IF NOT EXISTS {self._schema}",
            *(sql for table in tables for sql in definitions(table, _TYPES)),
            # The store has compressed these already.
            *(
                f"ALTER TABLE {table.name} ALTER {column} SET STORAGE EXTERNAL"
                for table in tables
                for column, kind in table.columns.items()
                if kind == "bytes" and column not in table.key
            ),
            # With statistics, the planner scans by id for a common value, which reads the whole table if it is far.
            *(
                f"ALTER TABLE {table.name} " + ", ".join(f"ALTER {name} SET STATISTICS 0" for name in table.columns)
                for table in tables
            ),
        ]

    def require_durable(self) -> None:
        if self.query("SELECT current_setting('fsync')") != [("on",)]:
            raise StoreError(
                f"{self.name}: the server has fsync = off, so a power cut would lose payments. Turn it on: "
                "ALTER SYSTEM SET fsync = on; SELECT pg_reload_conf();"
            )

    def try_lease(self) -> bool:
        self.require_durable()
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

    def size(self) -> int:
        sql = "SELECT SUM(pg_total_relation_size(format('%I.%I', schemaname, tablename))) FROM pg_tables"
        return int(self.query(f"{sql} WHERE schemaname = ?", self._schema)[0][0])

    def compact(self) -> None:
        # Waiting behind a backup for a table's lock would keep every server out for as long as the backup takes.
        self.query("SELECT set_config('lock_timeout', '5s', false)")
        with self._errors():
            for table in TABLES:
                if table.name in self.tables():
                    try:
                        self._pipeline.rows((f"VACUUM FULL {table.name}".encode(), ()))
                    except psycopg.errors.LockNotAvailable:
                        raise StoreError(
                            f"{self.name} is being read, by a backup or an audit. Try again when that has ended."
                        ) from None

    def another(self) -> "Postgres":
        return Postgres(self._url, check_pooling=False)

    def close(self) -> None:
        with self._guard:
            with suppress(StoreError):
                self.flush()
            self._connection.close()
