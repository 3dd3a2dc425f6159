"""What a worker and a handler say to each other. Either side may send at any time, also while a job runs."""

from typing import NamedTuple

import msgspec

from piecework.protocol.files import FileRef
from piecework.protocol.records import Job
from piecework.protocol.units import Token
from piecework.worker.failures import Failure

# A job and its payload's attachment.
Work = tuple[Job, bytes | None]


class Outcome(NamedTuple):
    """What became of one job: its result's attachment and the paths of the files in that, or a failure.

    With `is_shared`, a whole batch failed, and another of its jobs may be the cause.
    """

    result: bytes = b""
    files: tuple[tuple[FileRef, bytes], ...] = ()
    failure: Failure | None = None
    is_shared: bool = False


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class SetUp(Message):
    """To the process: run the setups."""

    token: Token


class Order(Message):
    """To the process: jobs to run, and the path of their `CallFolder`."""

    works: list[Work]
    clock_offset_ms: float
    folder: bytes


class Chunk(Order):
    """Run these jobs in turn, and put their results in the shared buffer.

    No job but the first starts after `until`, on the monotonic clock, so the worker may then take the rest back.
    Nor does one start once the results have more than `room_bytes`.
    """

    until: float
    room_bytes: int


class Call(Order):
    """Call the handler once, for one job or a batch. What they need from the market is in the folder."""


class Deadline(Message):
    """To the process: a running job's deadline, as the market has it now."""

    job: int
    due_ms: int
    clock_offset_ms: float


class Loaded(Message):
    """To the worker: the process has its handlers."""


class DeadlineWanted(Message):
    """To the worker: the handler has looked at its deadline, which may have moved."""


class Progress(Message):
    """To the worker, for the creator of these jobs."""

    jobs: tuple[int, ...]
    fraction: float
    note: str


class Logged(Message):
    """To the worker, for the creator of these jobs."""

    jobs: tuple[int, ...]
    line: str


class Waiting(Message):
    """To the worker: the handler begins (1) or ends (-1) a wait for other jobs."""

    step: int


class Done(Message):
    """To the worker: an order has ended.

    A call has an outcome for each job. A chunk has one if it ended on a job whose outcome is not in the buffer, and the
    setups have one if they failed.
    """

    outcomes: list[Outcome]


AnyMessage = SetUp | Chunk | Call | Deadline | Loaded | DeadlineWanted | Progress | Logged | Waiting | Done
