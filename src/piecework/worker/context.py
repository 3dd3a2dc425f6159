"""What a handler can learn about the job that it is running."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime
from decimal import Decimal
from typing import Final, NamedTuple

from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import SECOND
from piecework.protocol.records import Job
from piecework.protocol.units import Token

LONGEST_MARGIN_MS: Final = 5 * SECOND
_SHORTEST_MARGIN_MS: Final = 1500
_ASK_EVERY_S: Final = 1.0


class CurrentJob(NamedTuple):
    """`deadline` is when the worker gives the job back, by this machine's clock. `task` is set for a won bid."""

    id: int
    kind: str
    attempt: int
    reward: Decimal
    deadline: datetime
    task: int | None


def margin_ms(job: Job) -> int:
    """The time that is kept before the deadline, to give the job back in."""
    return min(max(job.timeout_ms // 10, _SHORTEST_MARGIN_MS), LONGEST_MARGIN_MS, job.timeout_ms // 2)


def give_up_ms(job: Job) -> int:
    """When a handler's time is up, on the clock of `due_ms`."""
    return job.due_ms - margin_ms(job)


class JobContext:
    """A handler's link to the worker. One serves job after job, so a job costs nothing here unless its handler asks."""

    def __init__(self, token: Token) -> None:
        self.token = token
        self.job: Job | None = None
        self._asked_at = float("-inf")

    def clock_offset_ms(self) -> float:
        """What to add to a `due_ms` for the time on this machine's wall clock."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Take in what the worker has learnt of the job, and have it ask the market again. This never waits."""
        raise NotImplementedError

    def is_time_to_ask(self) -> bool:
        if is_time := time.monotonic() > self._asked_at + _ASK_EVERY_S:
            self._asked_at = time.monotonic()
        return is_time


class ThisProcess:
    # Set in a handler's process, where the handler's threads have to find the job too.
    context: JobContext | None = None
    # Whether `piecework worker` is importing the user's module, whose own `worker.run()` must then not start.
    is_loading = False


async_context: ContextVar[JobContext | None] = ContextVar("async_context", default=None)


def current_job() -> CurrentJob:
    """The job that the calling handler is running."""
    context = async_context.get() or ThisProcess.context
    if context is None or (job := context.job) is None:
        raise PieceworkError("no job is running here. Call current_job() inside a handler.")
    context.refresh()
    deadline = datetime.fromtimestamp((give_up_ms(job) + context.clock_offset_ms()) / SECOND, UTC)
    return CurrentJob(job.id, job.kind, job.attempt, context.token.to_decimal(job.reward), deadline, job.task or None)
