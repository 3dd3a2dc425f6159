"""What rides along with a log entry until a checkpoint has it."""

from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from piecework.protocol.delta import PROGRESS, Delta, Progress
from piecework.protocol.records import Job
from piecework.store.encoding import decompress


class CommittedTransaction(Struct, array_like=True, gc=False):
    """A committed transaction."""

    id: bytes
    position: int
    expires_ms: int


class Pending(Struct, forbid_unknown_fields=True):
    """A job that has only made `progress` can be left out of `delta`, which saves half of the bytes."""

    delta: Delta
    transactions: list[CommittedTransaction]
    progress: list[Progress] = []


_decode = msgspec.msgpack.Decoder(Pending).decode


def read_pending(rows: Iterable[bytes], stored: Callable[[list[int]], dict[int, Job]]) -> Iterator[Pending]:
    """With every changed job in `delta`. The tables may be ahead of a row, so only a job's last value is sure."""
    latest: dict[int, Job | None] = {}
    for row in rows:
        pending = _decode(decompress(row))
        changed = pending.delta.jobs
        latest |= stored([id for id, *_ in pending.progress if id not in latest and id not in changed])
        for progress in pending.progress:
            # One that the tables lack was closed later.
            job = latest.get(id := progress[0])
            changed.setdefault(id, job and replace(job, **dict(zip(PROGRESS, progress, strict=True))))
        latest |= changed
        yield pending
