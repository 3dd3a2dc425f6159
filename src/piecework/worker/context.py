"""What a handler can learn about the job that it is running."""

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


class Spot:
    """Where jobs run one after another. A job is described only when its handler asks."""

    def __init__(self, token: Token) -> None:
        self.token = token
        self.job: Job | None = None

    def clock_offset_ms(self) -> float:
        """What to add to a `due_ms` for the time on this machine's wall clock."""
        raise NotImplementedError


class ThisProcess:
    # In a child process, where the handler's threads have to find the job too.
    spot: Spot | None = None
    # Whether the user's module is being imported only for its handlers, so that its `worker.run()` must not start.
    is_loading = False


task_spot: ContextVar[Spot | None] = ContextVar("task_spot", default=None)


def current_job() -> CurrentJob:
    """The job that the calling handler is running."""
    spot = task_spot.get() or ThisProcess.spot
    if spot is None or (job := spot.job) is None:
        raise PieceworkError("no job is running here. Call current_job() inside a handler.")
    deadline = datetime.fromtimestamp((give_up_ms(job) + spot.clock_offset_ms()) / SECOND, UTC)
    return CurrentJob(job.id, job.kind, job.attempt, spot.token.to_decimal(job.reward), deadline, job.task or None)
