"""The tables, declared once for both databases."""

from dataclasses import dataclass, replace
from typing import Final, Literal

from piecework.protocol.attachments import STORED_ROLES

# Raise this, and migrate, with any change to a table or to a stored record that an earlier release cannot read.
FORMAT_VERSION: Final = 3
# The format of a database while it is being copied into, so that half a market is never served.
UNFINISHED: Final = 0

ColumnType = Literal["int", "text", "bytes"]


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: dict[str, ColumnType]
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...] = ()
    # Whether a row replaces one with the same key. In the other tables that is an error.
    replaces: bool = False


def _packed(name: str, labels: tuple[str, ...] = (), indexes: tuple[tuple[str, ...], ...] = ()) -> Table:
    described: dict[str, ColumnType] = dict.fromkeys(labels, "text")
    return Table(name, {"id": "int", "last_id": "int", "size": "int", **described, "items": "bytes"}, ("id",), indexes)


def _by_state(*labels: str) -> tuple[tuple[str, ...], ...]:
    return (("state", "id"), *((label, "state", "id") for label in labels))


MARKET = Table(
    "market",
    {"id": "int", "format": "int", "checkpoint": "int", "clock_ms": "int", "beat": "int", "writer": "text"},
    ("id",),
)
LOG = Table(
    "log", {"position": "int", "time_ms": "int", "hash": "bytes", "history": "bytes", "body": "bytes"}, ("position",)
)
PENDING = Table("pending", {"position": "int", "changes": "bytes"}, ("position",))
RECORDS = Table("records", {"kind": "text", "name": "text", "record": "bytes"}, ("kind", "name"), replaces=True)
JOBS = _packed("jobs", ("state", "queue", "kind", "creator", "worker"), _by_state("queue", "kind", "creator", "worker"))
TASKS = _packed(
    "tasks",
    ("state", "queue", "kind", "creator", "activity"),
    (*_by_state("queue", "kind", "creator"), ("activity", "id")),
)
CLOSED_JOBS = replace(JOBS, name="closed_jobs")
CLOSED_TASKS = replace(TASKS, name="closed_tasks", indexes=_by_state("queue", "kind", "creator"))
TALLIES = Table(
    "tallies", {"id": "int", "first_ms": "int", "last_ms": "int", "sums": "bytes", "entries": "bytes"}, ("id",)
)
KEYS = Table("idempotency_keys", {"digest": "bytes", "id": "int"}, ("digest",))
TRANSACTIONS = Table(
    "transactions", {"id": "bytes", "position": "int", "expires_ms": "int"}, ("id",), (("expires_ms",),)
)
SUBJECTS = Table("subjects", {"subject": "text", "position": "int", "positions": "bytes"}, ("subject", "position"))
SAMPLES = Table("samples", {"slot": "text", "sample": "bytes"}, ("slot",), replaces=True)
RUNS = Table("runs", {"name": "text", "run": "bytes"}, ("name",), replaces=True)
CLOSINGS = Table(
    "closings", {"due_ms": "int", "position": "int", "ids": "bytes"}, ("due_ms", "position"), replaces=True
)
ATTACHMENTS = {role: _packed(role) for role in STORED_ROLES}
FILES = Table(
    "files",
    {"name": "text", "blob": "text", "size": "int", "charged_to": "text", "is_stored": "int", "due_ms": "int"},
    ("name",),
    (("blob",), ("due_ms",), ("charged_to", "due_ms"), ("is_stored",)),
    replaces=True,
)
FILE_USES = Table("file_uses", {"holder": "text", "name": "text"}, ("holder", "name"), (("name",),))
FILE_LOCATION = Table("file_location", {"id": "int", "location": "text"}, ("id",), replaces=True)
FILE_CONTENTS = Table("file_contents", {"blob": "text", "start": "int", "piece": "bytes"}, ("blob", "start"))
DISCARDED_BLOBS = Table("discarded_blobs", {"blob": "text"}, ("blob",), replaces=True)

TABLES: Final = (
    MARKET,
    LOG,
    PENDING,
    RECORDS,
    JOBS,
    TASKS,
    CLOSED_JOBS,
    CLOSED_TASKS,
    TALLIES,
    KEYS,
    TRANSACTIONS,
    SUBJECTS,
    SAMPLES,
    RUNS,
    CLOSINGS,
    *ATTACHMENTS.values(),
    FILES,
    FILE_USES,
    FILE_LOCATION,
    FILE_CONTENTS,
    DISCARDED_BLOBS,
)


def definitions(table: Table, types: dict[ColumnType, str], suffix: str = "") -> list[str]:
    columns = ", ".join(f"{name} {types[kind]} NOT NULL" for name, kind in table.columns.items())
    return [
        f"CREATE TABLE {table.name} ({columns}, PRIMARY KEY ({', '.join(table.key)})){suffix}",
        *(f"CREATE INDEX {table.name}_by_{index[0]} ON {table.name} ({', '.join(index)})" for index in table.indexes),
    ]
