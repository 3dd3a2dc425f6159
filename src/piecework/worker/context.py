"""What a handler can learn about the job that it is running, and tell its creator."""

import math
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from piecework.local import waits
from piecework.protocol.attachments import unpack
from piecework.protocol.errors import PieceworkError
from piecework.protocol.http import MAX_LINE_CHARS, MAX_NOTE_CHARS
from piecework.protocol.limits import SECOND
from piecework.protocol.records import Job
from piecework.protocol.units import Token
from piecework.worker.messages import Logged, Message, Progress, Waiting
from piecework.worker.scratch import CallFolder

LONGEST_MARGIN_MS: Final = 5 * SECOND
_SHORTEST_MARGIN_MS: Final = 1500
_ASK_EVERY_S: Final = 1.0


def margin_ms(job: Job) -> int:
    """The time that is kept before the deadline, to give the job back in."""
    return min(max(job.timeout_ms // 10, _SHORTEST_MARGIN_MS), LONGEST_MARGIN_MS, job.timeout_ms // 2)


def give_up_ms(job: Job) -> int:
    """When a handler's time is up, on the clock of `due_ms`."""
    return job.due_ms - margin_ms(job)


class JobContext:
    """A handler's link to the worker. One serves job after job, so a job costs nothing here unless its handler asks."""

    folder: CallFolder

    def __init__(self, token: Token) -> None:
        self.token = token
        self.job: Job | None = None
        # For a handler of batches, the job of each payload. `job` is the first.
        self.batch: Sequence[Job] = ()
        # No further job starts after this, on the monotonic clock, before the worker has had its turn.
        self.until = 0.0
        # The programs that async handlers have started, each with its job.
        self.programs: list[tuple[Job, Any]] = []
        self._asked_at = float("-inf")

    def clock_offset_ms(self) -> float:
        """What to add to a `due_ms` for the time on this machine's wall clock."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Take in what the worker has learnt of the job, and have it ask the market again. This never waits."""
        raise NotImplementedError

    def tell(self, message: Message) -> None:
        """Send something to the worker. Any thread may call it."""
        raise NotImplementedError

    def is_time_to_ask(self) -> bool:
        if is_time := time.monotonic() > self._asked_at + _ASK_EVERY_S:
            self._asked_at = time.monotonic()
        return is_time

    def __reduce__(self) -> tuple[Any, ...]:
        # A handler may pass its job to a pool of processes. A forked one has its own copy of this.
        return _find_context, ()


@dataclass(frozen=True)
class CurrentJob:
    """`deadline` is when the worker gives the job back, by this machine's clock. `task` is set for a won bid."""

    id: int
    kind: str
    attempt: int
    reward: Decimal
    deadline: datetime
    task: int | None
    creator: str
    _context: JobContext | None = field(repr=False, compare=False)
    _folder: CallFolder = field(repr=False, compare=False)
    _after: tuple[int, ...] = field(repr=False, compare=False)
    _batch: tuple["CurrentJob", ...] = field(repr=False, compare=False)

    @property
    def batch(self) -> tuple["CurrentJob", ...]:
        """The job of each payload that the handler was given, in their order."""
        return self._batch or (self,)

    @property
    def folder(self) -> Path:
        """An empty folder of the job's own. It is removed when the job has ended and its files are uploaded."""
        if self._context is not None:
            # So that the worker removes it as soon as this job ends.
            self._context.until = 0
        return self._folder.made(self.id)

    @cached_property
    def inputs(self) -> list[Any]:
        """The results of the jobs that this one was posted `after`, in that order."""
        return [unpack(self._folder.result_of(id).read_bytes(), files=self._folder.find) for id in self._after]

    def progress(self, fraction: float, note: str = "") -> None:
        """Show the creator how far the job is, from 0 to 1."""
        # An estimate that is a little off is no reason to fail a job.
        share = 0.0 if math.isnan(fraction) else min(max(float(fraction), 0.0), 1.0)
        self._tell(Progress(self._ids, share, _sendable(str(note)[:MAX_NOTE_CHARS])))

    def log(self, line: object) -> None:
        """Add to the log that the creator can follow."""
        for each in str(line).splitlines() or [""]:
            self._tell(Logged(self._ids, _sendable(each[:MAX_LINE_CHARS])))

    @property
    def _ids(self) -> tuple[int, ...]:
        return tuple(job.id for job in self.batch)

    def _tell(self, message: Message) -> None:
        if self._context is not None:
            self._context.tell(message)


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()


class ThisProcess:
    # Set in a handler's process, where the handler's threads have to find the job too.
    context: JobContext | None = None
    # Whether `piecework worker` is importing the user's module, whose own `worker.run()` must then not start.
    is_loading = False


async_context: ContextVar[JobContext | None] = ContextVar("async_context", default=None)


def _find_context() -> JobContext | None:
    return async_context.get() or ThisProcess.context


def _find_wait_listener() -> waits.Listener | None:
    if (context := _find_context()) is None:
        return None
    return lambda step: context.tell(Waiting(step))


waits.Handlers.find_listener = _find_wait_listener


def folder_for_values() -> Path:
    context = _find_context()
    assert context is not None
    context.until = 0
    return context.folder.for_values()


def current_job() -> CurrentJob:
    """The job that the calling handler is running. For a batch it is the first, and its news goes to all of them."""
    if (context := _find_context()) is None or (running := context.job) is None:
        raise PieceworkError("no job is running here. Call current_job() inside a handler.")
    context.refresh()

    def shown(job: Job, batch: tuple[CurrentJob, ...] = ()) -> CurrentJob:
        deadline = datetime.fromtimestamp((give_up_ms(job) + context.clock_offset_ms()) / SECOND, UTC)
        facts = (job.id, job.kind, job.attempt, context.token.to_decimal(job.reward), deadline, job.task or None)
        return CurrentJob(*facts, job.creator, context, context.folder, job.after, batch)

    return shown(running, tuple(map(shown, context.batch)))
