"""The jobs that a worker holds, from their claim until the market has their result or reason."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from piecework.client.background import Background
from piecework.client.session import Session
from piecework.protocol.attachments import digest, files_of, pack_reason
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ReleaseJob
from piecework.protocol.limits import MAX_PAGE, SECOND
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.replies import Records
from piecework.worker.answers import Answers
from piecework.worker.avoided import Avoided
from piecework.worker.backlog import BACKLOG_S, Backlog
from piecework.worker.batches import Batches
from piecework.worker.context import give_up_ms
from piecework.worker.disputers import Disputers
from piecework.worker.failures import Failure
from piecework.worker.holders import Holders
from piecework.worker.job_files import JobFiles
from piecework.worker.link import SMALL_BYTES, Link
from piecework.worker.logs import log, printable
from piecework.worker.pauses import Pauses
from piecework.worker.plan import Plan
from piecework.worker.prefetch import Prefetch
from piecework.worker.rates import RateLimit
from piecework.worker.unsent_news import UnsentNews

T = TypeVar("T")
# A job and its payload's attachment.
Work = tuple[Job, bytes | None]

_MOST_UPLOADS: Final = 32
_LONGEST_NEWS_WAIT_S: Final = 3.0
_SLOW_REPLY_MS: Final = 500
_FETCH_S: Final = 1.0


class _Delayed(NamedTuple):
    """A job whose handler has ended, and whose answer waits for its files or its last log lines."""

    job: Job
    task: asyncio.Task[None]
    file_bytes: int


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
        avoid: tuple[str, ...],
        background: Background,
        on_change: Callable[[], None],
    ) -> None:
        self.plan, self.session, self.holders, self.background = plan, session, holders, background
        self.connection = session.connection
        # A market in this process stalls and dies with the worker, and has no watchdog to speak for a blocked loop.
        self.promises_heartbeats = self.connection.is_remote
        self.link = Link(self.connection)
        # A test's sandbox never sleeps.
        rates = {} if plan.is_inline else {kind: each.rate for kind, each in plan.handlers.items() if each.rate}
        self.rates = {kind: RateLimit(rate, self.changed) for kind, rate in rates.items()}
        sizes = {kind: each.batch for kind, each in plan.handlers.items() if each.batch}
        sizes |= {kind: min(sizes[kind], rate.most) for kind, rate in self.rates.items() if kind in sizes}
        self.batches, self.prefetch = Batches(sizes), Prefetch(plan.handlers, plan.concurrency, self.link, sizes)
        # From the pool: the running jobs, those whose handlers wait for other jobs, and the kinds that ever have.
        self.running: Callable[[], list[Job]] = list
        self.waiters: list[Job] = []
        self.kinds_that_wait: set[str] = set()
        self.answers, self.news = Answers(self.link), UnsentNews(self.changed)
        self.files = JobFiles(self.connection, plan.cache_gb, self.link.moved)
        self._delayed: dict[int, _Delayed] = {}
        # While the link is behind with the results, no job is started or claimed.
        self.backlog = Backlog(self.link, self.answers, self.prefetch)
        self._most_unsent_bytes = self.link.up.carries(BACKLOG_S)
        self._pauses, self._disputers = Pauses(), disputers
        self._avoid, self.avoided = avoid, Avoided(avoid)
        self.ready: deque[Work] = deque()
        # Jobs whose payloads did not fit the reply that brought them.
        self._unfetched: dict[int, Job] = {}
        self._count = self._fetched = 0
        self._idle_slots: list[asyncio.Future[None]] = []
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._change_is_noted = self._is_fetching = self._is_closed = False

    @property
    def count(self) -> int:
        """The jobs that wait or run."""
        return self._count

    @property
    def undelivered(self) -> int:
        return self.answers.unsent + self.answers.in_flight + len(self._delayed)

    @property
    def has_work(self) -> bool:
        """Whether a slot may start a job."""
        return bool(self.ready) and self.answers.unsent_bytes < self._most_unsent_bytes

    @property
    def is_backed_up(self) -> bool:
        """Whether more results would only wait for the link, or for a market that is away, and miss their deadlines."""
        return self.answers.unsent_bytes >= self._most_unsent_bytes

    @property
    def result_room_bytes(self) -> int:
        """After results of this size, a slot should ask `has_work` again before it starts another job."""
        return int(self._most_unsent_bytes - self.answers.unsent_bytes) // self.plan.concurrency

    def delayed(self) -> list[Job]:
        return [each.job for each in self._delayed.values()]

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
        self.avoided = Avoided(self._avoid + self._disputers.creators, tuple(self._pauses.current()))
        self._limit_backlog()
        self._fetch_if_short()
        self._on_change()
        # What has just been sent is still ahead of the next result.
        if self.ready:
            self._limit_backlog()
        self._wake_slots()

    def _limit_backlog(self) -> None:
        most = self.backlog.most_unsent_bytes(self.ready[0][0] if self.ready else None, self.running_ms())
        uploads = sum(each.file_bytes > 0 for each in self._delayed.values())
        is_full = uploads >= self.plan.concurrency + _MOST_UPLOADS or len(self._delayed) >= MAX_PAGE
        self._most_unsent_bytes = 0 if is_full else most

    def more_work(self) -> asyncio.Future[None]:
        self._idle_slots.append(woken := self._loop.create_future())
        return woken

    def _wake_slots(self) -> None:
        wanted = len(self.ready)
        while wanted and self._idle_slots:
            if not (slot := self._idle_slots.pop()).done():
                slot.set_result(None)
                wanted -= 1

    # Coming in

    def ours(self, jobs: Iterable[Job]) -> list[Job]:
        """Those that this process holds. A reply shows jobs as they are now, and some may have moved on."""
        me, names = self.session.account, self.holders.names
        return [job for job in jobs if job.state == "claimed" and job.holder in names and job.worker == me]

    def take(self, jobs: Sequence[Job], page: Records) -> None:
        self._count += len(jobs)
        self._line_up(jobs, page)
        if jobs:
            self.prefetch.timeout_s = jobs[-1].timeout_ms / SECOND
            self._limit_backlog()
        self._offer()
        self.changed()

    def take_any(self, jobs: Sequence[Job], page: Records) -> None:
        """Like `take`, for jobs that a dead process with other handlers may have asked for."""
        strange = [job for job in jobs if job.kind not in self.plan.handlers]
        self._count += len(strange)
        self.release(strange, "the worker was restarted without a handler for their kind")
        self.take([job for job in jobs if job.kind in self.plan.handlers], page)

    def put_back(self, works: Sequence[Work]) -> None:
        """Return to the head of the line what a slot took and did not start."""
        self.ready.extendleft(reversed(works))
        self._offer()

    def _offer(self) -> None:
        if self._is_closed:
            self.release(self.waiting(), "the worker is shutting down")
        self._wake_slots()

    def _line_up(self, jobs: Sequence[Job], page: Records) -> None:
        payloads, task_payloads, append = page.payloads, page.task_payloads, self.ready.append
        # The market may have taken a job back, and given it to this worker again.
        if self._unfetched:
            self._count -= sum(self._unfetched.pop(job.id, None) is not None for job in jobs)
        for job in jobs:
            payload = task_payloads.get(job.task) if job.task else payloads.get(job.id)
            if payload is None and job.payload_hash is not None:
                self._unfetched[job.id] = job
            else:
                append((job, payload))
        is_slow = self.connection.now_ms() - page.now_ms > _SLOW_REPLY_MS
        if sizes := list(map(len, (payloads or task_payloads).values())):
            # Where payloads have just turned large, the average would let the next reply be as slow.
            self.prefetch.payload_bytes = max(sizes) if is_slow else sum(sizes) // len(sizes)
        if is_slow:
            running_ms = self.running_ms()
            self.release([job for job in jobs if give_up_ms(job) <= running_ms], "they arrived too late")

    def note_download(self, page: Records, seconds: float) -> bool:
        """Returns whether the reply was large enough to measure the link by."""
        size = sum(map(len, page.payloads.values())) + sum(map(len, page.task_payloads.values()))
        if size > SMALL_BYTES:
            self.link.down.took(size, seconds)
        return size > SMALL_BYTES

    def doubt_waiting(self) -> None:
        """Somebody else may have released the jobs that wait, so read them again before any starts."""
        self._count -= len(self.ready) + len(self._unfetched)
        self._unfetched = {job.id: job for job in self.waiting()}
        self._count += len(self._unfetched)
        self.ready.clear()

    def _fetch_if_short(self) -> None:
        """Missing payloads are read only as the slots near them, so that memory holds few at a time."""
        if self._unfetched and not self._is_fetching and len(self.ready) <= max(self.plan.concurrency, self._fetched):
            self._is_fetching = True
            most = 1 + int(self.link.down.carries(_FETCH_S) / (self.prefetch.payload_bytes + 1))
            self.background.start(self._fetch(tuple(self._unfetched)[: min(most, MAX_PAGE)]))

    async def _fetch(self, ids: tuple[int, ...]) -> None:
        sent_at = time.monotonic()
        page = await self.connection.read(ListJobs(ids=ids, include=("payloads", "task_payloads")))
        self.note_download(page, time.monotonic() - sent_at)
        asked = {id: job.released_by for id in ids if (job := self._unfetched.pop(id, None))}
        # One that has been released since, and claimed again, comes with that claim's reply.
        jobs = [job for job in self.ours(page.jobs) if asked.get(job.id) == job.released_by]
        self._count -= len(asked) - len(jobs)
        self._fetched = len(page.payloads) + len(page.task_payloads)
        if self._fetched or any(job.payload_hash is None for job in jobs):
            self._line_up(jobs, page)
        else:
            self.give_back(jobs, "the market did not serve the payload.")
        self._is_fetching = False
        self._wake_slots()
        self.changed()

    # Going out

    def deliver(self, job: Job, result: bytes) -> None:
        if self.news.by_job and self.news.end(job.id):
            self._after_news(job, partial(self.deliver, job, result))
            return
        answers = self.answers
        answers.jobs.append(job)
        answers.results.append(result)
        answers.unsent_bytes += len(result)
        self._count -= 1
        self._disputers.delivered[job.creator] += job.reward
        if self._pauses.has_failures:
            self._pauses.succeeded(job)
        if not self._change_is_noted:
            self.changed()

    def deliver_after(self, job: Job, result: bytes, upload: Coroutine[Any, Any, Failure | None]) -> None:
        """Deliver once the result's files are stored. `upload` is cancelled if the job is lost, or its time is up."""

        def answer(failure: Failure | None) -> None:
            self.deliver(job, result) if failure is None else self.fail(job, failure)

        if not self.link.file_bytes_left:
            self.link.up.counted_until = time.monotonic()
        size = max(1, sum(ref.size for ref in files_of(result)))
        self.link.file_bytes_left += size
        self._delay(job, upload, answer, size)

    def _after_news(self, job: Job, answer: Callable[[], None]) -> None:
        """The market takes no lines for a job that has ended, so the answer waits for them, but not for long."""
        most_s = min(_LONGEST_NEWS_WAIT_S, (give_up_ms(job) - self.running_ms()) / SECOND)
        self._delay(job, self.news.wait_until_sent(job.id, most_s), lambda _: answer(), 0)

    def _delay(self, job: Job, first: Coroutine[Any, Any, T], answer: Callable[[T], None], file_bytes: int) -> None:
        async def run() -> None:
            outcome = await first
            if self._end_delay(job):
                answer(outcome)

        self._delayed[job.id] = _Delayed(job, self.background.start(run()), file_bytes)
        self._count -= 1
        self._limit_backlog()
        self.changed()

    def _end_delay(self, job: Job) -> _Delayed | None:
        """The job counts as running again, until it is answered."""
        if (delayed := self._delayed.get(job.id)) is None or delayed.job is not job:
            return None
        del self._delayed[job.id]
        self._count += 1
        if delayed.file_bytes:
            left = sum(each.file_bytes for each in self._delayed.values())
            self.link.file_bytes_left = min(self.link.file_bytes_left, left)
        return delayed

    def _break_off(self, job: Job) -> _Delayed | None:
        if delayed := self._end_delay(job):
            # Only a task that has started can clean up when it is cancelled.
            self._loop.call_soon(delayed.task.cancel)
        return delayed

    def give_back(self, jobs: Iterable[Job], why: str | Failure) -> None:
        """For jobs that have started. It uses one of their retries."""
        failure = Failure(why) if isinstance(why, str) else why
        attachment = pack_reason(failure.reason)
        reason_hash = digest(attachment)
        for job in jobs:
            self.news.forget(job.id)
            self.answers.add_urgent(job, failure.instruction(job, reason_hash), attachment)
            self._count -= 1
        self.changed()

    def give_back_unsent(self, ids: set[int]) -> None:
        """The deadlines of these finished jobs are near. What the link cannot carry in time is given back."""
        uploads = [job for job in self.delayed() if job.id in ids and self._delayed[job.id].file_bytes]
        late = [(job, delayed.file_bytes) for job in uploads if (delayed := self._break_off(job))]
        dropped = self.answers.hurry(ids)
        self._count += len(dropped)
        for job, size in late + dropped:
            rate = self.link.up.bytes_per_s
            reason = f"the worker's link could not send the result of {size / 1000:,.0f} kB before the deadline."
            # A result that only waited behind others says nothing about this creator's jobs.
            if size * SECOND / rate < job.timeout_ms / 4:
                log.warning("Gave back job %d: %s", job.id, reason)
                self.give_back([job], reason)
            else:
                self.news.forget(job.id)
                self.fail(job, Failure(f"{reason} Post it with a longer timeout."))
        self.changed()

    def refused(self, job: Job, refusal: Refused) -> None:
        """The market will not take this job's result."""
        self._count += 1
        self.fail(job, Failure(f"the market refused the result: {refusal}", is_final=refusal.code == "too_large"))

    def forget(self, job: Job) -> None:
        """A job that was running is no longer this worker's to answer."""
        self.news.forget(job.id)
        self._count -= 1
        self.changed()

    def drop(self, lost: list[Job]) -> list[Job]:
        """Send no more of these finished jobs' results. Returns those that had not left yet."""
        delayed = [job for job in lost if self._break_off(job)]
        for job in delayed:
            self.forget(job)
        # The same id may have been claimed again since, and has another record then.
        records = set(map(id, lost))
        if ids := {job.id for job in self.answers.results_owed() if id(job) in records}:
            self.answers.drop(ids)
            self.changed()
        return delayed

    def fail(self, job: Job, failure: Failure) -> None:
        """A pause stops only new claims. Held jobs still run: failing costs them no more than being given back."""
        log.warning("%s job %d: %s", "Rejected" if failure.is_final else "Gave back", job.id, printable(failure.text))
        if self.news.end(job.id):
            self._after_news(job, partial(self.give_back, [job], failure))
        else:
            self.give_back([job], failure)
        if self.plan.is_inline:
            return
        for (creator, kind), seconds in self._pauses.failed(job).items():
            whose = "several creators" if creator is None else self.connection.names.full(creator)
            whom = "everybody" if creator is None else "that creator"
            log.warning("The %s jobs of %s keep failing. Pausing for %d s, for %s.", kind, whose, seconds, whom)

    def waiting(self) -> list[Job]:
        return [*(job for job, _ in self.ready), *self._unfetched.values()]

    def release(self, jobs: list[Job], why: str) -> None:
        """Give back jobs that have not started, which uses no retry."""
        if ids := {job.id for job in jobs}:
            log.info("Gave back %d jobs that had not started: %s.", len(jobs), why)
            kept = [work for work in self.ready if work[0].id not in ids]
            self.ready.clear()
            self.ready.extend(kept)
            for id in ids:
                self._unfetched.pop(id, None)
            for job in jobs:
                self.answers.add_urgent(job, ReleaseJob(job.id, job.attempt, job.holder))
            self._count -= len(jobs)
            self.changed()

    def close(self) -> None:
        """Give back what is waiting, and from now on whatever arrives."""
        self._is_closed = True
        self._offer()
        uploads = [job for job in self.delayed() if self._delayed[job.id].file_bytes and self._break_off(job)]
        owed = {job.id for job in self.answers.results_owed()} if self.backlog.seconds() > BACKLOG_S else set()
        unsent = [job for job, _ in self.answers.hurry(owed)]
        self._count += len(unsent)
        self.give_back(uploads + unsent, "the worker was shut down before its link had sent the result.")
