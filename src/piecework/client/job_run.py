"""A `map` over jobs: posting them, finding them again, and reviewing their results."""

import asyncio
import inspect
from itertools import islice, takewhile
from typing import Any, Final

from msgspec.structs import replace

from piecework.client.job import AsyncJob, posted_record
from piecework.client.options import Check
from piecework.client.run import WINDOW_BYTES, Item, Run
from piecework.client.session import Session
from piecework.client.tracker import IDS_PER_READ
from piecework.protocol.attachments import BadAttachment, WrongHash, digest, pack_reason
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import ApproveResult, CancelJob, CloseJob, CreateJob, DisputeResult, Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.queries import ListJobs

JobItem = Item[AsyncJob]

_CHECK_FAILED: Final = "The result did not pass the creator's check."
_UNREADABLE: Final = "The result is not valid as the JSON or text that it claims to be."


class JobRun(Run[AsyncJob]):
    def __init__(self, session: Session, order: CreateJob, check: Check | None, **options: Any) -> None:
        super().__init__(session, order.kind, **options)
        self._order = order
        self._check = check
        self._open: dict[int, JobItem] = {}
        self._to_review: dict[int, JobItem] = {}
        self._reviewing = False
        self._rent = self._bond_bps = 0

    async def _most_per_item(self) -> int:
        terms = await self._session.terms(self._order.queue)
        self._rent, self._bond_bps = terms.job_rent, terms.dispute_bond_bps
        return self._most_for(self._order.reward)

    def _most_for(self, reward: int) -> int:
        """A bond counts only where a check may call for it."""
        return reward + self._rent + (reward * self._bond_bps // 10_000 if self._check else 0)

    # Posting

    async def _post(self, items: list[JobItem]) -> None:
        jobs, found, refusal = await self._create(items)
        if found:
            await self._session.tracker.refresh([jobs[at] for at in found], ("results", "errors"))
            if dead := await self._clear_away({at: jobs[at] for at in found}):
                again, raced, refused = await self._create([items[at] for at in dead])
                await self._session.tracker.refresh([again[at] for at in raced])
                for at, job in zip(dead, again, strict=False):
                    jobs[at] = job
                if refused:
                    del jobs[dead[len(again)] :]
                    refusal = refused
        self._follow(items, jobs)
        if refusal:
            raise refusal

    async def _create(self, items: list[JobItem]) -> tuple[list[AsyncJob], list[int], PieceworkError | None]:
        """The jobs up to the first refusal, which of them were there before, and that refusal."""
        session, template = self._session, self._order
        orders = [replace(template, idempotency_key=item.key, payload_hash=digest(item.attachment)) for item in items]
        outcomes, receipt = await session.outbox.send(orders, [item.attachment for item in items])
        jobs: list[AsyncJob] = []
        found: list[int] = []
        position, now_ms = receipt.committed_at or 0, receipt.now_ms
        for item, order, outcome in zip(items, orders, outcomes, strict=True):
            if outcome.job is None:
                return jobs, found, outcome.refusal()
            if outcome.existing or outcome.code:
                found.append(len(jobs))
            jobs.append(AsyncJob(session, posted_record(session, outcome.job, order, now_ms), position, item.payload))
        return jobs, found, None

    async def _clear_away(self, found: dict[int, AsyncJob]) -> list[int]:
        """Close the jobs of an earlier run that have to be posted again, which frees their keys."""
        outbox, order = self._session.outbox, self._order
        outdated = [
            job
            for job in found.values()
            if job.state == "open" and (job.record.reward, job.record.timeout_ms) != (order.reward, order.timeout_ms)
        ]
        for job, outcome in zip(outdated, await outbox.send_all([CancelJob(job.id) for job in outdated]), strict=True):
            if outcome.code is None:
                job.record.state = "cancelled"
        dead = [at for at, job in found.items() if job._has_failed or job.closed]
        await outbox.send_all([CloseJob(found[at].id) for at in dead])
        return dead

    async def _resume_only(self, items: list[JobItem]) -> int:
        session, keys = self._session, tuple(item.key or "" for item in items)
        page = await session.connection.read(ListJobs(keys=keys, queue=self._order.queue, creator=session.address))
        alive = {job.idempotency_key: job for job in page.jobs if job.state not in ("expired", "cancelled")}
        paid_for = takewhile(lambda item: item.key in alive, items)
        jobs = [AsyncJob(session, alive[item.key], page.position, item.payload) for item in paid_for]
        self._follow(items, jobs)
        return len(jobs)

    def _follow(self, items: list[JobItem], jobs: list[AsyncJob]) -> None:
        listener = self._on_change
        for item, job in zip(items, jobs, strict=False):
            self._started(item, job, self._most_for(job.record.reward))
            self._open[job.id] = item
            job._listener = listener
        self._session.tracker.watch(self._session.address, jobs)
        for job in jobs:
            if job.record.state != "open":
                self._on_change(job, None)

    async def _withdraw(self) -> None:
        unfinished = [item.handle for item in self._open.values()]
        self._session.tracker.unwatch(self._session.address, unfinished)
        # A claim is not reported, so every job that may still be open is tried.
        await self._session.outbox.send_all([CancelJob(job.id) for job in unfinished])

    # Reviewing

    def _on_change(self, job: AsyncJob, error: BaseException | None) -> None:
        if error is not None:
            self._fail(error)
        elif job.closed or job.record.state not in ("open", "claimed"):
            item = self._to_review[job.id] = self._open.pop(job.id)
            job._listener = None
            self._session.tracker.unwatch(self._session.address, (job,))
            self._hold_result(item)
            if not self._reviewing:
                self._reviewing = True
                self._background.start(self._review_all())

    def _hold_result(self, item: JobItem) -> None:
        """Results beyond the window's memory are dropped, and read again when they are needed."""
        if (result := item.handle._result) is not None:
            if self._held_bytes + len(result) > 2 * WINDOW_BYTES:
                item.handle._result = None
            else:
                self._held_bytes += len(result)
                item.size += len(result)

    async def _review_all(self) -> None:
        try:
            while self._to_review and self._abort is None:
                batch = list(islice(self._to_review.values(), MAX_INSTRUCTIONS))
                fetched = await self._fetch_missing(batch)
                ready = [item for item in batch if item.handle._is_ready or item.handle.closed]
                if not ready:
                    raise PieceworkError(f"the market does not serve the result of job {batch[0].handle.id}.")
                await self._review(ready)
                for item in fetched:
                    self._hold_result(item)
                self._progressed()
        finally:
            self._reviewing = False

    async def _fetch_missing(self, batch: list[JobItem]) -> list[JobItem]:
        missing = [item for item in batch if not item.handle._is_ready][:IDS_PER_READ]
        await self._session.tracker.refresh([item.handle for item in missing], ("results", "errors"))
        return missing

    async def _review(self, items: list[JobItem]) -> None:
        waiting = [item.handle for item in items if item.handle.record.state == "submitted"]
        complaints = await self._complaints(waiting)
        reasons = {reason: pack_reason(reason) for reason in set(complaints.values())}
        verdicts: list[Instruction] = [
            DisputeResult(job.id, digest(reasons[complaints[job.id]]))
            if job.id in complaints
            else ApproveResult(job.id)
            for job in waiting
        ]
        if verdicts:
            outcomes, receipt = await self._session.outbox.send(verdicts, list(reasons.values()))
            position, overtaken = receipt.committed_at or 0, []
            for job, outcome in zip(waiting, outcomes, strict=True):
                if outcome.code is None:
                    job._moved("disputed" if job.id in complaints else "completed", position)
                elif outcome.code in ("wrong_state", "too_late", "not_found"):
                    overtaken.append(job)
                else:
                    self._fail(outcome.refusal())
                    del self._to_review[job.id]
            await self._session.tracker.refresh(overtaken)
        for item in items:
            if self._to_review.pop(item.handle.id, None):
                self._conclude(item)

    def _conclude(self, item: JobItem) -> None:
        job = item.handle
        if job.record.state == "completed":
            self._finished(item, job.record.reward + self._rent)
        elif job._has_failed:
            # A dispute that nobody ruled on has paid the worker half.
            self._finished(item, item.cost if job.record.contested else self._rent, job._failure())
        else:
            self._finished(item, item.cost, f"the result of job {job.id} was disputed.")

    async def _complaints(self, jobs: list[AsyncJob]) -> dict[int, str]:
        """Why each result that is to be disputed is."""
        complaints, readable = {}, []
        for job in jobs:
            try:
                readable.append((job, job._value()))
            except WrongHash:
                raise
            except BadAttachment:
                complaints[job.id] = _UNREADABLE
        check = self._check
        if check is None:
            return complaints
        # A check may be slow, or use the blocking client, and neither may hold up the event loop.
        verdicts = await asyncio.to_thread(lambda: [check(job.payload, result) for job, result in readable])
        for (job, _), verdict in zip(readable, verdicts, strict=True):
            if not (await verdict if inspect.isawaitable(verdict) else verdict):
                complaints[job.id] = _CHECK_FAILED
        return complaints
