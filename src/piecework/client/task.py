"""A handle on a bidding task."""

import asyncio
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, overload

from piecework.client.agreement import Comparison, Same, equal, find_agreement
from piecework.client.checkers import Checkers
from piecework.client.errors import NoAgreement, ResultTimeout, TaskFailed
from piecework.client.handle import UNREAD, Deadline, Handle, T, as_type, deadline_in
from piecework.client.job import FAILED, AsyncJob, send_verdicts
from piecework.client.session import Session
from piecework.client.tracker import Tracked
from piecework.protocol.attachments import BadAttachment, WrongHash
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import (
    CancelBid,
    CloseBidding,
    CloseJob,
    CloseTask,
    CreateJob,
    CreateTask,
    Instruction,
    MarkAsFailed,
    OpenBidding,
    ResetFailedBidsToCreated,
)
from piecework.protocol.limits import MAX_ROUNDS
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job, Task, TaskState
from piecework.protocol.replies import Records
from piecework.protocol.units import Seconds

_STANDING = ("submitted", "disputed", "completed")


class Bid(NamedTuple):
    worker: str
    price: Decimal
    job: int


class _Seat(Tracked):
    """Stands in for a task's job that has no handle yet, so that many tasks read their jobs together."""

    is_task = False

    def __init__(self, task: "AsyncTask", id: int) -> None:
        self.id, self._task = id, task

    def _update(self, record: Job | None, page: Records) -> None:
        if record is not None:
            self._task._update(record, page)

    def _lose_touch(self, error: BaseException) -> None:
        self._task._lose_touch(error)


def require_rounds(rounds: int) -> None:
    if not 1 <= rounds <= MAX_ROUNDS:
        raise Refused("invalid", f"rounds is 1 to {MAX_ROUNDS}, not {rounds}.")


class AsyncTask(Handle[Task]):
    is_task = True
    noun = "task"

    def __init__(
        self, session: Session, record: Task, position: int, payload: Any = UNREAD, same: Same | None = None
    ) -> None:
        super().__init__(session, record, position, payload)
        self._same = same or equal
        self._jobs: dict[int, AsyncJob] = {}
        self._settling = asyncio.Lock()
        # The job whose result was agreed on, or why there is none.
        self._answer: AsyncJob | TaskFailed | None = None
        self._price, self._seats, self._last_round = record.price, record.seats, 0
        self._agree = record.min_results
        # Whether an earlier call with the same key opened its latest round.
        self._inherited = False
        # A job for an account that had no seat, bought if the seats differ. A run counts it through `_before_check`.
        self._check: AsyncJob | None = None
        self._checkers: Checkers | None = None
        self._before_check: Callable[[], None] = lambda: None

    @property
    def state(self) -> TaskState:
        """The last state seen. `refresh` reads it again."""
        return (self._closed_record or self.record).state

    @property
    def bids(self) -> list[Bid]:
        """The seats of the latest round, as last seen."""
        return [Bid(bid.worker, self._session.token.to_decimal(bid.price), bid.job) for bid in self.record.bids]

    @property
    def jobs(self) -> list[AsyncJob]:
        """The jobs of every round, as last seen. `refresh` reads them all."""
        return [self._jobs[id] for id in self.record.jobs if id in self._jobs]

    async def refresh(self) -> "AsyncTask":
        await super().refresh()
        if not self.closed:
            await self._session.tracker.refresh([_Seat(self, id) for id in self.record.jobs], ("errors",))
        return self

    @overload
    async def result(self, timeout: Seconds | None = None, *, type: type[T]) -> T: ...

    @overload
    async def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any: ...

    async def result(self, timeout: Seconds | None = None, *, type: Any = None) -> Any:
        """Wait for every seat. Approve the results that agree, dispute the others, and return the answer.

        Without agreement this raises `NoAgreement`, and approves and disputes nothing.
        """
        if not self._is_ready:
            deadline = deadline_in(timeout)
            try:
                await self._settle(deadline)
            except ResultTimeout as error:
                raise await self._explained(error, deadline) from None
        return self._outcome() if type is None else as_type(self._outcome(), type)

    async def close_bidding(self) -> None:
        """Start the work now, with the bids that there are."""
        await self._session.do(CloseBidding(self.id))
        await self.refresh()

    async def cancel(self) -> None:
        """Call off a task that is taking bids. The escrow comes back."""
        await self._session.do(CancelBid(self.id))
        await self.refresh()

    async def close(self) -> None:
        """Take back the rent of a finished task and its jobs. Their payload and results are deleted."""
        await self._session.do(CloseTask(self.id))
        await self._session.outbox.send_all([CloseJob(self._check.id)] if self._check else [])
        self.closed = True

    @property
    def _jobs_seen(self) -> Sequence[AsyncJob]:
        return self.jobs

    @property
    def _billed(self) -> Sequence[AsyncJob]:
        return [*self.jobs, *filter(None, [self._check])]

    @property
    def _is_ready(self) -> bool:
        """A failure is final only once it can no longer be looked into, since another round may yet be opened."""
        return isinstance(self._answer, AsyncJob) or (self._answer is not None and self._is_detached)

    @property
    def _is_confirmed(self) -> bool:
        """Whether more than one account gave its answer."""
        return isinstance(self._answer, AsyncJob) and self._answer.checked

    def _outcome(self) -> Any:
        if isinstance(self._answer, AsyncJob):
            return self._answer._value()
        assert self._answer is not None
        raise self._answer

    async def _start(self, order: CreateTask, rounds: int) -> None:
        """Open the first of up to `rounds` rounds, unless the task is under way or done from an earlier call."""
        task = self.record
        self._price, self._seats, self._last_round = order.price, order.seats, task.round + rounds
        self._agree = max(task.min_results, order.min_results)
        if task.state in ("created", "failed", "cancelled") and task.round < MAX_ROUNDS:
            await self._open_round()
        else:
            self._last_round -= 1
            self._inherited = True

    async def _open_round(self) -> None:
        task = self.record
        # Results that stand keep their seats, so that all rounds together pay for no more than the first could.
        seats = max(task.needed, self._seats - task.standing)
        reset: list[Instruction] = [MarkAsFailed(task.id), ResetFailedBidsToCreated(task.id)]
        opening = OpenBidding(task.id, self._price, seats)
        steps = [opening] if task.state == "created" else [*reset, opening]
        outcomes, receipt = await self._session.outbox.send(steps, records=True)
        if outcomes[-1].code == "wrong_state":
            # Another process with this key was first.
            await super().refresh()
            return
        outcomes[-1].accepted()
        self._take_from(receipt)

    def _is_idle(self) -> bool:
        return self.record.state != "accepting_bids" and not self.record.count("claimed")

    async def _settle(self, deadline: Deadline | None = None) -> None:
        if self._answer is not None:
            # The creator may have opened another round since it failed.
            await self.refresh()
        while True:
            await self._until(self._is_idle, deadline)
            async with self._settling:
                if isinstance(self._answer, AsyncJob):
                    return
                if self._is_idle() and self._deserves_another_round():
                    await self._open_round()
                    continue
                if not self._knows_its_jobs():
                    await self.refresh()
                if self._is_idle():
                    self._answer = await self._judge(deadline)
                    return

    def _knows_its_jobs(self) -> bool:
        counted = [state for state, count in self.record.counts.items() for _ in range(count)]
        return sorted([job.record.state for job in self.jobs]) == sorted(counted)

    def _deserves_another_round(self) -> bool:
        task = self.record
        stopped = task.called_off or task.state == "created"
        return task.standing < task.min_results and task.round < min(self._last_round, MAX_ROUNDS) and not stopped

    async def _judge(self, deadline: Deadline | None) -> AsyncJob | TaskFailed:
        self._require_unclosed()
        standing = [job for job in self.jobs if job.state in _STANDING]
        results, comparison = await _results_of(standing), Comparison(self._same)
        agreement = find_agreement(results, self._agree, comparison)
        outvoted = agreement and [job for job in standing if job.id in results.keys() - agreement[1]]
        if agreement and outvoted and any(job.state == "submitted" for job in outvoted):
            # One person can hold two seats, so a majority is not believed against an account from outside.
            for id, result in (await self._ask_an_outsider(deadline)).items():
                if not comparison(results[agreement[0]], result):
                    return self._failure(results | {id: result}, comparison.error)
        if agreement is None:
            return self._failure(results, comparison.error)
        answer, agreeing = agreement
        reason = f"This result differs from that of job {answer}, on which {len(agreeing)} workers agree."
        due = [job for job in standing if job.state == "submitted"]
        refused = await send_verdicts(self._session, due, [None if job.id in agreeing else reason for job in due])
        for refusal in refused.values():
            raise refusal
        if self._check is not None:
            await self._session.outbox.send_all([CloseJob(self._check.id)])
        for id in agreeing:
            self._jobs[id]._passed = len(agreeing) > 1 or None
        return self._jobs[answer]

    async def _ask_an_outsider(self, deadline: Deadline | None) -> dict[int, Any]:
        """The result of an account that had no seat, by its job's id, if one is there to give it."""
        task, session = self.record, self._session
        shared = {name: getattr(task, name) for name in ("workers", "exclude", "heartbeat_ms", "needs")}
        like_a_seat = CreateJob(task.queue, task.kind, task.price, task.timeout_ms, **shared)
        checkers = self._checkers = self._checkers or Checkers(session, like_a_seat)
        # The key lets another process, or a later one, find the job and not pay for a second.
        key = f"check of task {task.id}.{task.round}"
        page = await session.connection.read(ListJobs(keys=(key,), queue=task.queue, creator=session.account))
        self._check = AsyncJob(session, page.jobs[0], page.position, self._payload) if page.jobs else None
        if self._check is not None and self._check.state == "cancelled":
            await session.outbox.send_all([CloseJob(self._check.id)])
            self._check = None
        if self._check is None:
            if not await checkers.takers(task.delivered):
                return {}
            self._before_check()
            self._check = await checkers.post(await self._read_payload(), key, task.delivered, is_check=True)
        await checkers.wait_for(self._check, deadline)
        results = await _results_of([self._check] if self._check.state not in FAILED else [])
        if self._check.state == "submitted":
            await send_verdicts(session, [self._check], [None if results else "The result cannot be read."])
        return results

    def _failure(self, results: dict[int, Any], error: Exception | None) -> TaskFailed:
        task = self.record
        if task.standing:
            failure = NoAgreement(
                f"task {task.id} has {len(results)} results, but not {self._agree} that agree and outnumber "
                "the rest. Approve or dispute each of its jobs: a result that is left alone is paid after the review."
                + (f" Comparing them raised {error!r}." if error else ""),
                results,
            )
            failure.__cause__ = error
            return failure
        if task.called_off or task.state == "created":
            return TaskFailed(f"task {task.id} was called off.")
        if task.state == "cancelled":
            return TaskFailed(
                f"task {task.id} drew too few bids: it needs {task.needed}. Raise its price, give it "
                f"longer, or start workers that bid on the kind {task.kind!r}."
            )
        said = next((f" A worker said: {job.error}" for job in reversed(self.jobs) if job.error), "")
        return TaskFailed(f"task {task.id} failed: no worker delivered a result that stands.{said}")

    def _update(self, record: Task | Job | None, page: Records) -> None:
        if isinstance(record, Job):
            if record.id not in self._jobs:
                job = self._jobs[record.id] = AsyncJob(self._session, record, page.position, self._payload)
                job._unpack_payload = self._unpack_payload
            self._jobs[record.id]._update(record, page)
            return
        self._take(record, page)
        if self._payload is UNREAD:
            self._take_payload(page.task_payloads.get(self.id))
        self._announce()


async def _results_of(jobs: list[AsyncJob]) -> dict[int, Any]:
    """By job id. A result that cannot be read agrees with nothing, and is left out."""
    results = {}
    for job in jobs:
        try:
            results[job.id] = await job.result()
        except WrongHash:
            raise
        except BadAttachment:
            continue
    return results


async def create_task(
    session: Session, order: CreateTask, attachment: bytes | None, payload: Any, same: Same | None, rounds: int
) -> AsyncTask:
    """Create a task and open its bidding, or take up the task that has its idempotency key."""
    record, is_earlier, receipt = await session.create(order, attachment)
    task = AsyncTask(session, record, receipt.position, payload, same)
    if is_earlier and _is_spent(record, order):
        await task.close()
        return await create_task(session, order, attachment, payload, same, rounds)
    try:
        await task._start(order, rounds)
    except Refused:
        if not is_earlier:
            # The caller never gets the handle, so it could not take back the rent.
            await task.close()
        raise
    return task


def _is_spent(task: Task, order: CreateTask) -> bool:
    """Whether a task has nothing to show, and another round could not give it the terms that are asked for now."""
    fixed = ("timeout_ms", "bidding_ms", "min_results", "workers", "exclude", "needs")
    outdated = task.round == MAX_ROUNDS or any(getattr(task, name) != getattr(order, name) for name in fixed)
    return outdated and task.at_rest and not task.standing
