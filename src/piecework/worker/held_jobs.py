"""The jobs that a worker holds, from their claim until the market has their result or reason."""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Final

from piecework.client.background import Background
from piecework.client.outbox import BATCH_BYTES
from piecework.client.session import Session
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.instructions import FailJob, Instruction, SubmitResult
from piecework.protocol.limits import MAX_PAGE, MIB
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.replies import Records
from piecework.worker.avoided import Avoided
from piecework.worker.disputers import Disputers
from piecework.worker.failures import Failure
from piecework.worker.holders import Holders
from piecework.worker.logs import log, printable
from piecework.worker.pauses import Pauses
from piecework.worker.plan import Plan
from piecework.worker.prefetch import Prefetch

# A job and its payload's attachment.
Work = tuple[Job, bytes | None]

_MOST_UNSENT_BYTES: Final = 32 * MIB


class HeldJobs:
    """Owns every job that this process has to answer for.

    A job waits in `ready`, is taken from there by a slot, and leaves as an answer: its result, or why it is given back.
    """

    def __init__(
        self,
        plan: Plan,
        session: Session,
        holders: Holders,
        disputers: Disputers,
        background: Background,
        on_change: Callable[[], None],
    ) -> None:
        self.plan, self.session, self.holders, self.background = plan, session, holders, background
        self.connection = session.connection
        self.prefetch = Prefetch(plan.handlers, plan.concurrency)
        self._pauses, self._disputers = Pauses(), disputers
        self.avoided = Avoided(plan.avoid)
        self.ready: deque[Work] = deque()
        # Jobs whose payloads did not fit the reply that brought them.
        self._unfetched: dict[int, Job] = {}
        self._count = 0
        self._answers: list[Instruction] = []
        self._attachments: list[bytes] = []
        self._unsent_bytes = self._answers_in_flight = self._fetched = 0
        self._idle_slots: list[asyncio.Future[None]] = []
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._change_is_noted = self._is_fetching = self._is_closed = False

    @property
    def count(self) -> int:
        """The jobs that wait or run."""
        return self._count

    @property
    def unsent(self) -> int:
        return len(self._answers)

    @property
    def undelivered(self) -> int:
        return len(self._answers) + self._answers_in_flight

    @property
    def has_work(self) -> bool:
        """Whether a slot may start a job. Results pile up while the market is away, and memory is not endless."""
        return bool(self.ready) and self._unsent_bytes < _MOST_UNSENT_BYTES

    def running_ms(self) -> int:
        """The time on the clock of `due_ms`."""
        return self.connection.now_ms() - self.connection.outage_ms

    def changed(self) -> None:
        """Have the worker decide what to send next. Many changes in one turn of the loop lead to one decision."""
        if not self._change_is_noted:
            self._change_is_noted = True
            self._loop.call_soon(self._react)

    def _react(self) -> None:
        self._change_is_noted = False
        self.avoided = Avoided(self.plan.avoid + self._disputers.creators, tuple(self._pauses.current()))
        self._fetch_if_short()
        self._on_change()
        self._wake_slots()

    def more_work(self) -> asyncio.Future[None]:
        self._idle_slots.append(woken := self._loop.create_future())
        return woken

    def _wake_slots(self) -> None:
        for _ in range(min(len(self._idle_slots), len(self.ready))):
            if not (slot := self._idle_slots.pop()).done():
                slot.set_result(None)

    # Coming in

    def ours(self, jobs: Iterable[Job]) -> list[Job]:
        """Those that this process holds. A reply shows jobs as they are now, and some may have moved on."""
        me, names = self.session.address, self.holders.names
        return [job for job in jobs if job.state == "claimed" and job.holder in names and job.worker == me]

    def take(self, jobs: Sequence[Job], page: Records) -> None:
        self._count += len(jobs)
        self._line_up(jobs, page)
        self._offer()
        self.changed()

    def take_any(self, jobs: Sequence[Job], page: Records) -> None:
        """Like `take`, for jobs that a dead process with other handlers may have asked for."""
        strange = [job for job in jobs if job.kind not in self.plan.handlers]
        self._count += len(strange)
        self.give_back(strange, "the worker was restarted without a handler for this kind.")
        self.take([job for job in jobs if job.kind in self.plan.handlers], page)

    def put_back(self, works: Sequence[Work]) -> None:
        """Return to the head of the line what a slot took and did not start."""
        self.ready.extendleft(reversed(works))
        self._offer()

    def _offer(self) -> None:
        if self._is_closed:
            self.give_back_waiting(self.waiting(), "the worker is shutting down")
        self._wake_slots()

    def _line_up(self, jobs: Iterable[Job], page: Records) -> None:
        payloads, task_payloads, append = page.payloads, page.task_payloads, self.ready.append
        for job in jobs:
            payload = task_payloads.get(job.task) if job.task else payloads.get(job.id)
            if payload is None and job.payload_hash is not None:
                self._unfetched[job.id] = job
            else:
                append((job, payload))
        if found := payloads or task_payloads:
            self.prefetch.payload_bytes = sum(map(len, found.values())) // len(found)

    def _fetch_if_short(self) -> None:
        """Missing payloads are read only as the slots near them, so that memory holds few at a time."""
        if self._unfetched and not self._is_fetching and len(self.ready) <= max(self.plan.concurrency, self._fetched):
            self._is_fetching = True
            self.background.start(self._fetch(tuple(self._unfetched)[:MAX_PAGE]))

    async def _fetch(self, ids: tuple[int, ...]) -> None:
        page = await self.connection.read(ListJobs(ids=ids, include=("payloads", "task_payloads")))
        asked = {id for id in ids if self._unfetched.pop(id, None)}
        jobs = [job for job in self.ours(page.jobs) if job.id in asked]
        self._count -= len(asked) - len(jobs)
        self._fetched = len(page.payloads) + len(page.task_payloads)
        if self._fetched:
            self._line_up(jobs, page)
        else:
            self.give_back(jobs, "the market did not serve the payload.")
        self._is_fetching = False
        self._wake_slots()
        self.changed()

    # Going out

    def deliver(self, job: Job, result: bytes) -> None:
        self._answers.append(SubmitResult(job.id, sha256(result).digest(), job.retry_count + 1))
        self._attachments.append(result)
        self._unsent_bytes += len(result)
        self._count -= 1
        self._disputers.delivered[job.creator] += job.reward
        if self._pauses.has_failures:
            self._pauses.succeeded(job)
        if not self._change_is_noted:
            self.changed()

    def give_back(self, jobs: Iterable[Job], reason: str) -> None:
        attachment = pack_reason(reason)
        reason_hash = digest(attachment)
        for job in jobs:
            self._answers.append(FailJob(job.id, job.attempt, reason_hash))
            self._attachments.append(attachment)
            self._unsent_bytes += len(attachment)
            self._count -= 1
        self.changed()

    def fail(self, job: Job, failure: Failure) -> None:
        """A pause stops only new claims. Held jobs still run: failing costs them no more than being given back."""
        log.warning("Gave back job %d: %s", job.id, printable(f"{failure.reason}\n{failure.details}"))
        self.give_back([job], failure.reason)
        for (creator, kind), seconds in self._pauses.failed(job).items():
            whose = "several creators" if creator is None else creator
            whom = "everybody" if creator is None else "that creator"
            log.warning("The %s jobs of %s keep failing. Pausing for %d s, for %s.", kind, whose, seconds, whom)

    def waiting(self) -> list[Job]:
        return [*(job for job, _ in self.ready), *self._unfetched.values()]

    def give_back_waiting(self, jobs: list[Job], why: str) -> None:
        """Give back jobs that have not started, which is no failure."""
        if ids := {job.id for job in jobs}:
            log.info("Gave back %d jobs that had not started: %s.", len(jobs), why)
            kept = [work for work in self.ready if work[0].id not in ids]
            self.ready.clear()
            self.ready.extend(kept)
            for id in ids:
                self._unfetched.pop(id, None)
            self.give_back(jobs, f"it was not started: {why}.")

    def close(self) -> None:
        """Give back what is waiting, and from now on whatever arrives."""
        self._is_closed = True
        self._offer()

    def next_answers(self, most: int) -> tuple[list[Instruction], list[bytes]]:
        """As many answers as fit one transaction, with their attachments."""
        sizes = list(accumulate(map(len, self._attachments[:most])))
        count = min(bisect_left(sizes, BATCH_BYTES) + 1, len(sizes))
        batch = self._answers[:count], self._attachments[:count]
        del self._answers[:count], self._attachments[:count]
        self._unsent_bytes -= sizes[count - 1]
        self.prefetch.result_bytes = sizes[count - 1] // count
        return batch

    def add_answers_in_flight(self, count: int) -> None:
        """Count answers as they are sent, and with a negative number, once the market has replied."""
        self._answers_in_flight += count
