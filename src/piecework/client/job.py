"""A handle on a job."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Final, Self, overload

from piecework.client.copies import Copies, all_or_none
from piecework.client.errors import CheckFailed, EarlierJobFailed, JobFailed, JobRejected, ResultTimeout
from piecework.client.handle import UNREAD, Handle, T, as_type, deadline_in
from piecework.client.news import Progress, log_lines, read_progress
from piecework.client.sandboxing import Awaited
from piecework.client.session import Session
from piecework.protocol.attachments import (
    HEADER_BYTES,
    SALT_BYTES,
    digest,
    header_of,
    pack_reason,
    require_hash,
    unpack,
)
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.files import FileRef, no_content
from piecework.protocol.instructions import (
    ApproveResult,
    CancelJob,
    CloseJob,
    DisputeResult,
    ExtendDeadline,
    Instruction,
)
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.queries import ExplainWait
from piecework.protocol.records import Job, JobState
from piecework.protocol.replies import Records
from piecework.protocol.units import Seconds, to_ms

UNANSWERED: Final = ("open", "claimed")
FAILED: Final = ("expired", "cancelled")
# The review has passed, or another process with the same key was first.
_OVERTAKEN: Final = ("wrong_state", "too_late", "not_found")
_ASK_WHY_S: Final = 5.0

log: Final = logging.getLogger("piecework")


class AsyncJob(Handle[Job]):
    is_task = False
    noun = "job"

    # Why a worker last gave the job back.
    error: str | None = None
    # What the handler that runs it had last reported, when `refresh` was last called.
    progress: Progress | None = None
    _result: bytes | None = None
    # The stored files that `_result` names, with their names, until all of them are in `_copies`.
    _lacking_files: dict[FileRef, str] | None = None
    _copies: Copies | None = None
    _copied_bytes = 0
    # The hash that `_result` has been checked against.
    _verified: bytes | None = None
    # The other jobs that a run bought for the same payload: checks, and results that this one replaces.
    _others: "tuple[AsyncJob, ...]" = ()
    # What a run's `check`, or its spot check, said of the result.
    _passed: bool | None = None

    @property
    def state(self) -> JobState:
        """The last state seen. `refresh` reads it again."""
        return (self._closed_record or self.record).state

    @property
    def reward(self) -> Decimal:
        return self._session.token.to_decimal(self.record.reward)

    @property
    def worker(self) -> str | None:
        return (self._closed_record or self.record).worker

    @property
    def checked(self) -> bool:
        """Whether this very result has passed its run's check, or matched another account's."""
        return self._passed is True

    async def refresh(self) -> Self:
        """Read the current state and progress."""
        await super().refresh()
        is_running = self.state == "claimed" and not self.closed
        self.progress = await read_progress(self._session.connection, self.id) if is_running else None
        return self

    async def logs(self, *, follow: bool = False) -> AsyncGenerator[str, None]:
        """The lines that the handler has sent. With `follow`, also those to come, until the job has an answer."""
        lines, awaited = (
            log_lines(self._session.connection, self.id, follow=follow),
            self._awaited if follow else Awaited,
        )
        with suppress(StopAsyncIteration):
            while True:
                yield await self._session.wait_for_work(lines.asend(None), awaited)

    @overload
    async def result(self, timeout: Seconds | None = None, *, type: type[T]) -> T: ...

    @overload
    async def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any: ...

    async def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any:
        """Wait for the result and its files, and check their hashes. This only reads: it approves nothing."""
        if not self._is_ready:
            deadline = deadline_in(timeout)
            warning = asyncio.create_task(self._warn_of_a_review()) if self.record.waiting_for else None
            try:
                await self._until(lambda: self.record.state not in UNANSWERED, deadline)
            except ResultTimeout as error:
                raise await self._explained(error, deadline) from None
            finally:
                if warning is not None:
                    warning.cancel()
            await (self._load("errors", lambda: self._is_ready) if self.state in FAILED else self._load_result())
        return self._outcome() if type is None else as_type(self._outcome(), type)

    async def _warn_of_a_review(self) -> None:
        """A job starts only when those before it are approved, so its creator may be waiting for itself."""
        with suppress(PieceworkError):
            while True:
                await asyncio.sleep(_ASK_WHY_S)
                waiting = await self._session.connection.read(ExplainWait(job=self.id))
                if waiting.reason == "review":
                    log.warning("Waiting for job %d: %s", self.id, waiting.message)
                if waiting.reason != "after":
                    return

    async def approve(self) -> None:
        """Pay the worker."""
        await self._download_files()
        await self._do(ApproveResult(self.id))

    async def dispute(self, reason: str | None = None) -> None:
        """Send the result to the queue's arbiters, who then see the payload, the result and `reason`."""
        attachment = None if reason is None else pack_reason(reason)
        await self._do(DisputeResult(self.id, digest(attachment) if attachment else None), attachment)

    async def cancel(self, *, running: bool = False) -> None:
        """Take back the reward of an open job. With `running`, also stop a worker, who is paid the queue's share."""
        await self._do(CancelJob(self.id, running))

    async def extend(self, by: Seconds) -> None:
        """Give the worker more time."""
        await self._do(ExtendDeadline(self.id, to_ms(by)))

    async def close(self) -> None:
        """Take back the rent of a finished job and of its checks. Their payloads and results are deleted."""
        await self._download_files()
        (outcome, *_), _ = await self._session.outbox.send([CloseJob(job.id) for job in self._billed])
        outcome.accepted()
        self.closed = True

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
            if self._result and self._result[SALT_BYTES:HEADER_BYTES] == b"p":
                # A header that cannot be read names no file, and `_value` says what is wrong with it.
                with suppress(Refused):
                    self._lacking_files = header_of(self._result).names or None
        if self._lacking_files and self.closed:
            self._drop_result()
        if page.errors and self.id in page.errors:
            self.error = page.errors[self.id][HEADER_BYTES:].decode(errors="replace")

    async def _load_result(self) -> None:
        while self._result is None or self._lacking_files:
            await self._load("results", lambda: self._result is not None)
            await self._download_files()

    async def _download_files(self) -> None:
        """Download the files of the result that is in memory, if there are any."""
        if self._result is None or not (names := self._lacking_files):
            return
        require_hash(self._result, self.record.result_hash)
        copies = self._copies = self._copies or Copies(self._session, "results", self.id)
        await all_or_none(copies.download(ref, name) for ref, name in names.items())
        # A run may have dropped the result meanwhile.
        if copies is self._copies:
            self._lacking_files, self._copied_bytes = None, sum(ref.size for ref in names)

    def _drop_result(self) -> None:
        """Give back the memory and the disk that it takes. It can be read again while the job is in the market."""
        self._result, self._lacking_files, self._copies, self._copied_bytes = None, None, None, 0

    @property
    def _jobs_seen(self) -> Sequence["AsyncJob"]:
        return (self,)

    @property
    def _billed(self) -> Sequence["AsyncJob"]:
        return self, *self._others

    @property
    def _is_ready(self) -> bool:
        if self.record.state in FAILED:
            return self.error is not None or self.record.error_hash is None
        return self._result is not None and self.record.result_hash is not None and not self._lacking_files

    def _outcome(self) -> Any:
        if self.record.state in FAILED:
            raise self._failure()
        if self._passed is False and self.record.state != "disputed":
            raise CheckFailed(self.id, self._value())
        return self._value()

    def _value(self) -> Any:
        """The worker's result, whatever has become of it."""
        if self._result is None:
            self._require_unclosed()
        assert self._result is not None
        hash = self.record.result_hash
        value = unpack(self._result, None if hash is self._verified else hash, self._copies or no_content)
        self._verified = hash
        return value

    @property
    def _failure_reason(self) -> str:
        """Without its id, so that a run can count the jobs that failed alike."""
        return self.error or str(self._failure()).replace(f"job {self.id} ", "it ", 1)

    def _failure(self) -> JobFailed:
        job = self.record
        if job.state == "cancelled" and job.failed_after:
            return EarlierJobFailed(job.id, job.failed_after)
        if job.rejected:
            return JobRejected(f"job {job.id} was rejected as one that can never succeed, and refunded.", self.error)
        if job.state == "cancelled":
            return JobFailed(f"job {job.id} was cancelled.")
        if job.contested:
            return JobFailed(f"job {job.id} expired: its result was disputed, and was not upheld.")
        attempts = f"{job.attempt} attempt{'s' * (job.attempt > 1)}"
        if self.error is None:
            return JobFailed(f"job {job.id} expired after {attempts} with no result. Is its timeout long enough?")
        return JobFailed(f"job {job.id} expired after {attempts}.", self.error)


async def send_verdicts(
    session: Session, jobs: Sequence[AsyncJob], complaints: Sequence[str | None]
) -> dict[AsyncJob, Refused]:
    """Dispute each job that has a complaint, and approve the others. Returns the refusals that leave one unjudged."""
    refused: dict[AsyncJob, Refused] = {}
    for start in range(0, len(jobs), MAX_INSTRUCTIONS):
        part = slice(start, start + MAX_INSTRUCTIONS)
        refused |= await _send_together(session, jobs[part], complaints[part])
    return refused


async def _send_together(
    session: Session, jobs: Sequence[AsyncJob], complaints: Sequence[str | None]
) -> dict[AsyncJob, Refused]:
    reasons = {complaint: pack_reason(complaint) for complaint in set(complaints) if complaint}
    verdicts: list[Instruction] = [
        DisputeResult(job.id, digest(reasons[complaint])) if complaint else ApproveResult(job.id)
        for job, complaint in zip(jobs, complaints, strict=True)
    ]
    # Approvals come by the thousand and change two known fields, so their records are not sent back.
    outcomes, receipt = await session.outbox.send(verdicts, list(reasons.values()), records=bool(reasons))
    position, overtaken, refused = receipt.committed_at or 0, [], {}
    for job, outcome in zip(jobs, outcomes, strict=True):
        if outcome.code in _OVERTAKEN:
            overtaken.append(job)
        elif outcome.code is not None:
            refused[job] = outcome.refusal()
        elif reasons:
            job._take_from(receipt)
        elif position > job._position:
            job.record.state, job.record.due_ms, job._position = "completed", 0, position
    await session.tracker.refresh(overtaken)
    return refused
