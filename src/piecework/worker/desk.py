"""The jobs that a worker holds, from their claim until their result or reason is ready to send."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from hashlib import sha256
from typing import Any, Final

from piecework.client.session import Session
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.instructions import FailJob, Instruction, SubmitResult
from piecework.protocol.limits import MAX_PAGE, MIB
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.replies import Records
from piecework.worker.failures import FAILURES_IN_A_ROW, Breaker
from piecework.worker.holders import Holders
from piecework.worker.pace import Pace
from piecework.worker.plan import Plan
from piecework.worker.voice import log, printable

# A job and its payload's attachment.
Work = tuple[Job, bytes | None]

_MOST_UNSENT_BYTES: Final = 32 * MIB


class Desk:
    def __init__(self, plan: Plan, session: Session, holders: Holders, on_change: Callable[[], None]) -> None:
        self.plan = plan
        self.session = session
        self.connection = session.connection
        self.holders = holders
        self.pace = Pace(plan.handlers, plan.concurrency)
        self.breaker = Breaker()
        self.ready: deque[Work] = deque()
        self.unfetched: dict[int, Job] = {}
        # Jobs that are ready, unfetched or in a lane.
        self.held = 0
        # Results and give-backs, each with its attachment.
        self.answers: list[Instruction] = []
        self.attachments: list[bytes] = []
        self.unsent_bytes = 0
        self.idle: list[asyncio.Future[None]] = []
        self.is_draining = self.is_leaving = False
        self.failure: BaseException | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._change_is_noted = self._is_fetching = False
        self._fetched = 0

    @property
    def wants_work(self) -> bool:
        return not (self.is_draining or self.breaker.is_paused)

    @property
    def has_work(self) -> bool:
        """Whether a lane may start a job. Results pile up while the market is away, and memory is not endless."""
        return bool(self.ready) and self.unsent_bytes < _MOST_UNSENT_BYTES

    def running_ms(self) -> int:
        """The time on the clock of `due_ms`."""
        return self.connection.now_ms() - self.connection.outage_ms

    def changed(self) -> None:
        if not self._change_is_noted:
            self._change_is_noted = True
            self._loop.call_soon(self._react)

    def _react(self) -> None:
        self._change_is_noted = False
        self._fetch_if_short()
        self._on_change()
        self.wake_lanes()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task whose error stops the worker."""
        task = self._loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.failure = self.failure or error

    def wake_lanes(self) -> None:
        for _ in range(min(len(self.idle), len(self.ready))):
            if not (lane := self.idle.pop()).done():
                lane.set_result(None)

    # Coming in

    def ours(self, jobs: Iterable[Job]) -> list[Job]:
        """Those that this process holds. Any reply shows current records, which may have moved on."""
        me, names = self.session.address, self.holders.names
        return [job for job in jobs if job.state == "claimed" and job.holder in names and job.worker == me]

    def take(self, jobs: Sequence[Job], page: Records) -> None:
        self.held += len(jobs)
        self._lay_out(jobs, page)
        if self.is_leaving:
            self.give_back_all()
        self.wake_lanes()
        self.changed()

    def take_any(self, jobs: Sequence[Job], page: Records) -> None:
        """For jobs that a dead process may have asked for, with other handlers."""
        strange = [job for job in jobs if job.kind not in self.plan.handlers]
        self.held += len(strange)
        self.give_back(strange, "the worker was restarted without a handler for this kind.")
        self.take([job for job in jobs if job.kind in self.plan.handlers], page)

    def _lay_out(self, jobs: Iterable[Job], page: Records) -> None:
        payloads, task_payloads, append = page.payloads, page.task_payloads, self.ready.append
        for job in jobs:
            payload = task_payloads.get(job.task) if job.task else payloads.get(job.id)
            if payload is None and job.payload_hash is not None:
                self.unfetched[job.id] = job
            else:
                append((job, payload))
        if found := payloads or task_payloads:
            self.pace.payload_bytes = sum(map(len, found.values())) // len(found)

    def _fetch_if_short(self) -> None:
        """Payloads that did not fit the receipt are read as the lanes near them, however many there are."""
        if self.unfetched and not self._is_fetching and len(self.ready) <= max(self.plan.concurrency, self._fetched):
            self._is_fetching = True
            self.spawn(self._fetch(tuple(self.unfetched)[:MAX_PAGE]))

    async def _fetch(self, ids: tuple[int, ...]) -> None:
        page = await self.connection.read(ListJobs(ids=ids, include=("payloads", "task_payloads")))
        asked = {id for id in ids if self.unfetched.pop(id, None)}
        jobs = [job for job in self.ours(page.jobs) if job.id in asked]
        self.held -= len(asked) - len(jobs)
        self._fetched = len(page.payloads) + len(page.task_payloads)
        if self._fetched:
            self._lay_out(jobs, page)
        else:
            self.give_back(jobs, "the market did not serve the payload.")
        self._is_fetching = False
        self.wake_lanes()
        self.changed()

    # Going out

    def deliver(self, job: Job, result: bytes) -> None:
        self.answers.append(SubmitResult(job.id, sha256(result).digest(), job.retry_count + 1))
        self.attachments.append(result)
        self.unsent_bytes += len(result)
        self.held -= 1
        self.breaker.streak = 0
        if not self._change_is_noted:
            self.changed()

    def give_back(self, jobs: Iterable[Job], reason: str) -> None:
        attachment = pack_reason(reason)
        reason_hash = digest(attachment)
        for job in jobs:
            self.answers.append(FailJob(job.id, job.attempt, reason_hash))
            self.attachments.append(attachment)
            self.unsent_bytes += len(attachment)
            self.held -= 1
        self.changed()

    def fail(self, job: Job, reason: str, details: str = "") -> None:
        """Jobs in hand still run in a pause: failing costs a job no more than being given back, and it may succeed."""
        if not self.breaker.is_paused:
            log.warning("Gave back job %d: %s", job.id, printable(f"{reason}\n{details}"))
        self.give_back([job], reason)
        if pause_s := self.breaker.failed(job.id):
            log.warning("%d different jobs failed in a row. Pausing for %d s.", FAILURES_IN_A_ROW, pause_s)

    def waiting(self) -> list[Job]:
        return [*(job for job, _ in self.ready), *self.unfetched.values()]

    def give_back_waiting(self, jobs: list[Job], why: str) -> None:
        """Give back jobs that have not started, which is no failure."""
        if ids := {job.id for job in jobs}:
            log.info("Gave back %d jobs that had not started: %s.", len(jobs), why)
            kept = [work for work in self.ready if work[0].id not in ids]
            self.ready.clear()
            self.ready.extend(kept)
            for id in ids:
                self.unfetched.pop(id, None)
            self.give_back(jobs, f"it was not started: {why}.")

    def give_back_all(self) -> None:
        self.give_back_waiting(self.waiting(), "the worker is shutting down")

    def put_back(self, works: Sequence[Work]) -> None:
        """Return to the head of the line what a lane took and did not start."""
        self.ready.extendleft(reversed(works))
        if self.is_leaving:
            self.give_back_all()
        self.wake_lanes()
