"""A handle on a job."""

from decimal import Decimal
from typing import Any, Final

from piecework.client.errors import JobFailed
from piecework.client.handle import UNREAD, Handle
from piecework.client.session import Session
from piecework.protocol.attachments import HEADER_BYTES, digest, pack_reason, unpack
from piecework.protocol.instructions import (
    ApproveResult,
    CancelJob,
    CloseJob,
    CreateJob,
    DisputeResult,
    ExtendDeadline,
    Instruction,
)
from piecework.protocol.records import Job, JobState
from piecework.protocol.replies import Records
from piecework.protocol.units import Seconds, to_ms

UNANSWERED: Final = ("open", "claimed")
FAILED: Final = ("expired", "cancelled")


def posted_record(session: Session, id: int, order: CreateJob, now_ms: int) -> Job:
    """What a job's record is known to be once `order` has made it, which saves reading it."""
    return Job(
        id,
        order.queue,
        order.kind,
        session.address,
        order.reward,
        order.timeout_ms,
        order.review_ms or 0,
        order.max_retries,
        order.priority,
        order.not_before,
        now_ms,
        order.payload_hash,
    )


class AsyncJob(Handle[Job]):
    __slots__ = ("_result", "_verified", "error")

    is_task = False
    noun = "job"

    def __init__(self, session: Session, record: Job, position: int, payload: Any = UNREAD) -> None:
        Handle.__init__(self, session, record, position, payload)
        self._result: bytes | None = None
        # The hash that `_result` has been checked against.
        self._verified: bytes | None = None
        # Why a worker last gave the job back.
        self.error: str | None = None

    @property
    def state(self) -> JobState:
        """The last state seen. `refresh` reads it again."""
        return self.record.state

    @property
    def reward(self) -> Decimal:
        return self._session.token.to_decimal(self.record.reward)

    @property
    def worker(self) -> str | None:
        return self.record.worker

    async def result(self, timeout: Seconds | None = None) -> Any:
        """Wait for the result and check it against its hash. This only reads: it approves nothing."""
        if not self._is_ready:
            async with self._within(timeout):
                await self._until(lambda: self.record.state not in UNANSWERED)
                if self._has_failed:
                    await self._load("errors", lambda: self.error is not None or self.record.error_hash is None)
                else:
                    await self._load("results", lambda: self._result is not None)
        return self._value()

    async def approve(self) -> None:
        """Pay the worker."""
        await self._move(ApproveResult(self.id), "completed")

    async def dispute(self, reason: str | None = None) -> None:
        """Send the result to the queue's arbiters, who then see the payload, the result and `reason`."""
        attachment = None if reason is None else pack_reason(reason)
        await self._move(DisputeResult(self.id, digest(attachment) if attachment else None), "disputed", attachment)

    async def cancel(self) -> None:
        """Take back the reward of a job that no worker holds."""
        await self._move(CancelJob(self.id), "cancelled")

    async def extend(self, by: Seconds) -> None:
        """Give the worker more time."""
        await self._move(ExtendDeadline(self.id, to_ms(by)), "claimed")

    async def close(self) -> None:
        """Take back the rent of a finished job. Its payload and result are deleted."""
        await self._session.do(CloseJob(self.id))
        self.closed = True

    async def _move(self, instruction: Instruction, state: JobState, attachment: bytes | None = None) -> None:
        _, position = await self._session.do(instruction, attachment)
        self._moved(state, position)

    def _moved(self, state: JobState, position: int) -> None:
        if position > self._position:
            self.record.state, self._position = state, position

    def _update(self, record: Job | None, page: Records) -> None:
        self._take(record, page)
        self._take_answer(page)
        if self._payload is UNREAD:
            task = self.record.task
            self._take_payload(page.task_payloads.get(task) if task else page.payloads.get(self.id))
        self._announce()

    def _take_answer(self, page: Records) -> None:
        if self._result is None:
            self._result, self._verified = page.results.get(self.id), None
        if self.id in page.errors:
            self.error = page.errors[self.id][HEADER_BYTES:].decode(errors="replace")

    @property
    def _has_failed(self) -> bool:
        return self.record.state in FAILED

    @property
    def _is_ready(self) -> bool:
        """Whether `_value` needs nothing more from the market."""
        if self.record.state in FAILED:
            return self.error is not None or self.record.error_hash is None
        return self._result is not None and self.record.result_hash is not None

    def _value(self) -> Any:
        if self.record.state in FAILED:
            raise self._failure()
        assert self._result is not None
        hash = self.record.result_hash
        value = unpack(self._result, None if hash is self._verified else hash)
        self._verified = hash
        return value

    def _failure(self) -> JobFailed:
        job = self.record
        if job.state == "cancelled":
            return JobFailed(f"job {job.id} was cancelled.")
        if job.contested:
            return JobFailed(f"job {job.id} expired: its result was disputed, and was not upheld.")
        attempts = f"{job.attempt} attempt{'s' * (job.attempt > 1)}"
        if self.error is None:
            return JobFailed(f"job {job.id} expired after {attempts} with no result. Is its timeout long enough?")
        return JobFailed(f"job {job.id} expired after {attempts}.", self.error)
