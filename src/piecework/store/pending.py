"""The `pending` table: the records that each recent entry changed, kept until a checkpoint has them."""

from collections.abc import Callable, Iterable, Iterator
from types import GenericAlias
from typing import Any, Final

import msgspec
from msgspec import Struct
from msgspec.structs import fields, replace

from piecework.protocol.delta import Delta
from piecework.protocol.records import Job
from piecework.protocol.tally import Tallies
from piecework.store.encoding import decompress

# A job that was only claimed, submitted or approved is stored as a transition, which halves the bytes. A transition has
# these fields, and then every field that was added to `Job` after format 3, so that recovery cannot lose a new one.
_FORMAT_3_TRANSITION: Final = ("id", "state", "due_ms", "worker", "holder", "slash", "result_hash", "heartbeats")
_NEWER_FIELDS: Final = Job.__struct_fields__[Job.__struct_fields__.index("schedule") + 1 :]
_TYPES: Final = {field.name: field.type for field in fields(Job)}


def transitions_of(jobs: list[Job]) -> list[Any]:
    # Spelled out, since `attrgetter` takes over twice as long.
    rows: list[Any] = [
        (j.id, j.state, j.due_ms, j.worker, j.holder, j.slash, j.result_hash, j.heartbeats) for j in jobs
    ]
    for name in _NEWER_FIELDS:
        rows = [(*row, getattr(job, name)) for row, job in zip(rows, jobs, strict=True)]
    return rows


class CommittedTransaction(Struct, array_like=True, gc=False):
    id: bytes
    position: int
    expires_ms: int


class Pending(Struct, forbid_unknown_fields=True):
    """One entry's changes. A job in `transitions` need not be in `delta`."""

    delta: Delta
    transactions: list[CommittedTransaction]
    transitions: list[Any] = msgspec.field(default=[], name="progress")
    tallies: Tallies = {}


_decode = msgspec.msgpack.Decoder(Pending).decode


def decode_pending(row: bytes) -> Pending:
    return _decode(decompress(row))


def _typed(transitions: list[Any]) -> Iterator[dict[str, Any]]:
    """One entry's transitions, by field. Those that an earlier release wrote lack the newer fields."""
    names = (*_FORMAT_3_TRANSITION, *_NEWER_FIELDS)[: len(transitions[0])] if transitions else ()
    row_type = GenericAlias(tuple, tuple(_TYPES[name] for name in names))
    return (dict(zip(names, row, strict=True)) for row in msgspec.convert(transitions, GenericAlias(list, row_type)))


def read_pending(rows: Iterable[bytes], stored: Callable[[list[int]], dict[int, Job]]) -> Iterator[Pending]:
    """Each row, with the jobs of its transitions put in `delta`.

    A transition is applied to the stored job, which may be newer than the row. So only a job's last value is exact.
    """
    latest: dict[int, Job | None] = {}
    for row in rows:
        pending = decode_pending(row)
        changed = pending.delta.jobs
        latest |= stored([id for id, *_ in pending.transitions if id not in latest and id not in changed])
        for values in _typed(pending.transitions):
            # A job that the tables lack was closed later.
            job = latest.get(id := values["id"])
            changed.setdefault(id, job and replace(job, **values))
        latest |= changed
        yield pending
