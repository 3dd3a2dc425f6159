"""A market's database: appending to the log, writing checkpoints behind it, and reading both back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from hashlib import sha256
from typing import Any, Final, NamedTuple, Self

import msgspec
from msgspec import Struct

from piecework.protocol.attachments import StoredRole
from piecework.protocol.delta import Delta
from piecework.protocol.log import StoredEntry
from piecework.protocol.records import (
    Account,
    Activity,
    Job,
    KeyGrant,
    PublishedKind,
    Queue,
    Relation,
    Schedule,
    Task,
    Totals,
    Worker,
)
from piecework.store import schema
from piecework.store.database import Database, FormatError, NoMarket, Write
from piecework.store.encoding import encode, encode_compressed
from piecework.store.log import Log, log_row
from piecework.store.packed_table import Labels, PackedTable
from piecework.store.pending import CommittedTransaction, Pending, decode_pending, read_pending
from piecework.store.sqlite import SQLite
from piecework.store.tallies import TallyTable

Attached = Mapping[StoredRole, Mapping[int, bytes | None]]

# The kinds of record that have names and stay in memory, each with its field in `Delta` and `Market`, and its type.
RECORD_KINDS: Final[dict[str, tuple[str, type]]] = {
    "account": ("accounts", Account),
    "queue": ("queues", Queue),
    "worker": ("workers", Worker),
    "relation": ("relations", Relation),
    "activity": ("activity", Activity),
    "grant": ("grants", KeyGrant),
    "kind": ("kinds", PublishedKind),
    "schedule": ("schedules", Schedule),
}

# A closed job or task is listed until this many later ones have been made.
CLOSED_KEPT: Final = 5_000_000


class Beat(NamedTuple):
    """What a heartbeat stores: when the market was last known to be serving, and the writer's URL."""

    clock_ms: int
    writer: str


def _database_type(location: str) -> type[Database]:
    if not location.startswith(("postgresql://", "postgres://")):
        if "://" in location:
            raise FormatError(f"a database is a file's path or a postgresql:// URL, not {location.split(':')[0]}://.")
        return SQLite
    try:
        from piecework.store.postgres import Postgres
    except ImportError:
        raise FormatError("PostgreSQL needs its driver. Install Piecework with the extra [postgres].") from None
    return Postgres


def database_name(location: str) -> str:
    """A file's full path, or a description of a URL that has no password in it."""
    return _database_type(location).name_of(location)


def connect(location: str, *, create: bool) -> Database:
    return _database_type(location)(location, create=create)


def _job_labels(job: Job) -> Labels:
    return (job.state, job.queue, job.kind, job.creator, job.worker or "")


def _task_labels(task: Task) -> Labels:
    return (task.state, task.queue, task.kind, task.creator, "resting" if task.at_rest else "live")


def _key_digest(key: str) -> bytes:
    return sha256(key.encode()).digest()[:20]


class Store:
    """The market's tables, as typed reads and writes. It holds no rule and no state of the market."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.log = Log(database)
        self.jobs = PackedTable(database, schema.JOBS, Job, _job_labels)
        self.tasks = PackedTable(database, schema.TASKS, Task, _task_labels)
        self.closed_jobs = PackedTable(database, schema.CLOSED_JOBS, Job, _job_labels)
        self.closed_tasks = PackedTable(database, schema.CLOSED_TASKS, Task, _task_labels)
        self.tallies = TallyTable(database)
        self.attachments = {role: PackedTable(database, table, bytes) for role, table in schema.ATTACHMENTS.items()}

    @classmethod
    def open(cls, location: str, *, create: bool = False) -> Self:
        """With `create`, the database may be empty, and `prepare` makes its tables."""
        store = cls(connect(location, create=create))
        try:
            if store.database.has_schema():
                store.require_format()
            elif not create:
                raise NoMarket(f"there is no market in {store.database.name}.")
        except BaseException:
            store.close()
            raise
        return store

    def require_format(self) -> None:
        name = self.database.name
        ((version,),) = self.database.query("SELECT format FROM market")
        if version == schema.UNFINISHED:
            raise FormatError(f"{name} holds an unfinished restore. Run `piecework restore` again.")
        if version > schema.FORMAT_VERSION:
            raise FormatError(
                f"{name} has format {version}, and this release reads up to {schema.FORMAT_VERSION}. Upgrade Piecework."
            )

    def close(self) -> None:
        self.database.close()

    # The writer's side. All of it needs the lease.

    def prepare(self) -> None:
        """Make the tables, or those that an earlier release did not have."""
        present = self.database.tables()
        missing = [table for table in schema.TABLES if table.name not in present]
        if not missing:
            return
        write = Write()
        for sql in self.database.schema(missing):
            write.execute(sql)
        if schema.MARKET in missing:
            write.insert(schema.MARKET, [(1, schema.FORMAT_VERSION, 0, 0, 0, "")])
        self.database.write(write)

    def raise_format(self) -> None:
        """Keep earlier releases out, before anything is written that they would misread."""
        write = Write()
        write.execute("UPDATE market SET format = ?", schema.FORMAT_VERSION)
        self.database.write(write)

    def write_beat(self, beat: Beat) -> None:
        # Settings and files can change at any time.
        self.database.require_durable()
        write = Write()
        write.execute("UPDATE market SET beat = beat + 1, clock_ms = ?, writer = ?", *beat)
        self.database.write(write)

    def appending(
        self, entry: StoredEntry, pending: Pending, attached: Attached, write: Write
    ) -> AbstractContextManager[bool]:
        """The entry is on disk when the block ends. Gives whether the block runs while the database works.

        `write` has what else belongs in the same transaction.
        """
        write.insert(schema.LOG, [log_row(entry)])
        write.insert(schema.PENDING, [(entry.position, encode_compressed(pending))])
        for role, changes in attached.items():
            # A job can fail many times, but has every other attachment once.
            maybe_stored = changes if role == "errors" else [id for id, new in changes.items() if new is None]
            self.attachments[role].save(write, changes, maybe_stored)
        return self.database.writing(write)

    def keep_closed(self, write: Write, jobs: list[Job], tasks: list[Task], now_ms: int) -> None:
        """Add to the lists of closed work. The records have left the market, and are changed in place.

        Their hashes and keys no longer lead anywhere, and would be nearly all of what does not compress.
        """
        for job in jobs:
            job.payload_hash = job.result_hash = job.error_hash = job.reason_hash = job.idempotency_key = None
            job.close_ms = now_ms
        for task in tasks:
            task.payload_hash = task.idempotency_key = None
            task.close_ms = now_ms
        if jobs:
            self.closed_jobs.save(write, {job.id: job for job in jobs}, ())
        if tasks:
            self.closed_tasks.save(write, {task.id: task for task in tasks}, ())

    def checkpoint(self, position: int, delta: Delta, transactions: list[CommittedTransaction], write: Write) -> int:
        """Write records, and delete `pending` up to `position`. Returns the number of packed rows written.

        `write` has what else belongs in the same transaction.
        """
        groups: dict[str, Mapping[str, Struct | None]] = {"totals": {"": delta.totals}}
        groups |= {kind: getattr(delta, field) for kind, (field, _) in RECORD_KINDS.items()}
        named = [(kind, name, record) for kind, group in groups.items() for name, record in group.items()]
        write.insert(schema.RECORDS, [(kind, name, encode(record)) for kind, name, record in named if record])
        for kind, name, record in named:
            if record is None:
                write.execute("DELETE FROM records WHERE kind = ? AND name = ?", kind, name)
        numbered: list[tuple[PackedTable[Any], Mapping[int, Any]]] = [
            (self.jobs, delta.jobs),
            (self.tasks, delta.tasks),
        ]
        for table, changes in numbered:
            if changes:
                table.replace(write, changes)
        row_count = sum(len(rows) for into, rows in write.inserts if into in (schema.JOBS, schema.TASKS))
        for closed, last in (schema.CLOSED_JOBS, delta.totals.last_job), (schema.CLOSED_TASKS, delta.totals.last_task):
            if (oldest := last - CLOSED_KEPT) > 0:
                write.execute(f"DELETE FROM {closed.name} WHERE id <= ? AND last_id <= ?", oldest, oldest)
        write.delete(schema.KEYS, list(map(_key_digest, delta.freed_keys)))
        write.insert(schema.KEYS, [(_key_digest(key), id) for key, id in delta.keys.items() if id])
        write.insert(schema.TRANSACTIONS, [(seen.id, seen.position, seen.expires_ms) for seen in transactions])
        write.execute(
            "DELETE FROM pending WHERE position > (SELECT checkpoint FROM market) AND position <= ?", position
        )
        write.execute("UPDATE market SET checkpoint = ?", position)
        # No reply depends on a checkpoint, and one that is lost is made again from `pending`.
        self.database.write_behind(write)
        return row_count

    # Reading

    def last_beat(self) -> Beat:
        if not self.database.has_schema():
            return Beat(0, "")
        return Beat(*self.database.query("SELECT clock_ms, writer FROM market")[0])

    def has_been_served(self) -> bool:
        """A backup does not copy the count of the writer's beats."""
        return bool(self.database.query("SELECT beat FROM market")[0][0])

    def records(self) -> Delta | None:
        """What the checkpoint has, but for jobs, tasks and idempotency keys."""
        types: dict[str, type] = {"totals": Totals} | {kind: type for kind, (_, type) in RECORD_KINDS.items()}
        groups: dict[str, dict[str, Any]] = {kind: {} for kind in types}
        for kind, name, record in self.database.query("SELECT kind, name, record FROM records"):
            groups[kind][name] = msgspec.msgpack.decode(record, type=types[kind])
        if not groups["totals"]:
            return None
        fields: dict[str, Any] = {field: groups[kind] for kind, (field, _) in RECORD_KINDS.items()}
        return Delta(groups["totals"][""], **fields)

    def pending(self) -> Iterator[tuple[int, Pending]]:
        """What the checkpoint lacks. Install it, in order, on top of the tables."""
        rows = self.database.query("SELECT position, changes FROM pending ORDER BY position")
        return zip([row[0] for row in rows], read_pending([row[1] for row in rows], self.jobs.read), strict=True)

    def totals(self) -> Totals | None:
        """The counters as of the last entry, without loading the market."""
        with self.database.read_transaction():
            for (changes,) in self.database.query("SELECT changes FROM pending ORDER BY position DESC LIMIT 1"):
                return decode_pending(changes).delta.totals
            rows = self.database.query("SELECT record FROM records WHERE kind = 'totals'")
        return msgspec.msgpack.decode(rows[0][0], type=Totals) if rows else None

    def attachment_tables(self) -> dict[StoredRole, PackedTable[bytes]]:
        """A database of an earlier release lacks some until it is served."""
        present = self.database.tables()
        return {role: table for role, table in self.attachments.items() if role in present}

    def find_keys(self, keys: Collection[str]) -> dict[str, int]:
        by_digest = {_key_digest(key): key for key in keys}
        return {by_digest[digest]: id for digest, id in self.database.find(schema.KEYS, list(by_digest))}

    def find_transaction(self, id: bytes) -> int | None:
        rows = self.database.query("SELECT position FROM transactions WHERE id = ?", id)
        return rows[0][0] if rows else None

    def unexpired_transactions(self, now_ms: int) -> list[CommittedTransaction]:
        sql = "SELECT id, position, expires_ms FROM transactions WHERE expires_ms >= ?"
        return [CommittedTransaction(*row) for row in self.database.query(sql, now_ms)]
