"""A `map` over jobs: posting them, finding them again, and reviewing their results."""

from itertools import islice, takewhile
from typing import Any

from msgspec.structs import replace

from piecework.client.checking import complaints
from piecework.client.items import Item
from piecework.client.job import AsyncJob, posted_record
from piecework.client.options import Check
from piecework.client.run import Run
from piecework.client.session import Session
from piecework.client.tracker import IDS_PER_READ
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import ApproveResult, CancelJob, CloseJob, CreateJob, DisputeResult, Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job

JobItem = Item[AsyncJob]


class JobRun(Run[AsyncJob]):
    def __init__(self, session: Session, order: CreateJob, check: Check | None, **options: Any) -> None:
        super().__init__(session, **options)
        self._order = order
        self._check = check
        # By handle and not by id, because two items with the same key share a job.
        self._open: dict[AsyncJob, JobItem] = {}
        self._to_review: dict[AsyncJob, JobItem] = {}
        # Their results are in memory for the review, and do not count against the window yet.
        self._fetched: set[AsyncJob] = set()
        self._reviewing = False
        self._rent = self._bond_bps = 0

    async def _most_per_item(self) -> int:
        terms = await self._session.terms(self._order.queue)
        self._rent, self._bond_bps = terms.job_rent, terms.dispute_bond_bps
        return self._most_for(self._order.reward)

    def _most_for(self, reward: int) -> int:
        """Even with no check, a result that cannot be read is disputed, which takes the bond."""
        return reward + self._rent + reward * self._bond_bps // 10_000

    # Posting

    async def _post(self, items: list[JobItem]) -> None:
        jobs, refusal = await self._create(items)
        if dead := await self._clear_away({at: job for at, job in enumerate(jobs) if items[at].inherited}):
            again, refused = await self._create([items[at] for at in dead])
            for at, job in zip(dead, again, strict=False):
                jobs[at] = job
            if refused:
                # The results end where the refusal is, so nobody would review what comes after it.
                refusal, end = refused, dead[len(again)]
                await self._session.outbox.send_all([CancelJob(job.id) for job in jobs[end:]])
                del jobs[end:]
        self._follow(items, jobs)
        if refusal:
            raise refusal

    async def _create(self, items: list[JobItem]) -> tuple[list[AsyncJob], PieceworkError | None]:
        """The jobs up to the first refusal, and that refusal."""
        session, template = self._session, self._order
        orders = [replace(template, idempotency_key=item.key, payload_hash=digest(item.attachment)) for item in items]
        outcomes, receipt = await session.outbox.send(orders, [item.attachment for item in items])
        jobs: list[AsyncJob] = []
        found: list[AsyncJob] = []
        position, now_ms, refusal = receipt.committed_at or 0, receipt.now_ms, None
        for item, order, outcome in zip(items, orders, outcomes, strict=True):
            if outcome.job is None:
                refusal = outcome.refusal()
                break
            jobs.append(AsyncJob(session, posted_record(session, outcome.job, order, now_ms), position, item.payload))
            item.inherited = bool(outcome.existing or outcome.code)
            if item.inherited:
                found.append(jobs[-1])
        await session.tracker.refresh(found, ("results", "errors"))
        return jobs, refusal

    def _is_outdated(self, job: Job) -> bool:
        return job.state == "open" and (job.reward, job.timeout_ms) != (self._order.reward, self._order.timeout_ms)

    async def _clear_away(self, found: dict[int, AsyncJob]) -> list[int]:
        """Close the jobs of an earlier run that have to be posted again, which frees their keys."""
        outbox = self._session.outbox
        outdated = [job for job in found.values() if self._is_outdated(job.record)]
        for job, outcome in zip(outdated, await outbox.send_all([CancelJob(job.id) for job in outdated]), strict=True):
            if outcome.code is None:
                job.record.state = "cancelled"
        cancelled = {job.id for job in outdated if job._has_failed}
        dead = [at for at, job in found.items() if job._has_failed or job.closed or job.id in cancelled]
        await outbox.send_all([CloseJob(found[at].id) for at in dead])
        return dead

    async def _resume_only(self, items: list[JobItem]) -> None:
        session, keys = self._session, tuple(item.key or "" for item in items)
        page = await session.connection.read(ListJobs(keys=keys, queue=self._order.queue, creator=session.address))
        alive = {
            job.idempotency_key: job
            for job in page.jobs
            if job.state not in ("expired", "cancelled") and not self._is_outdated(job)
        }
        paid_for = takewhile(lambda item: item.key in alive, items)
        self._follow(items, [AsyncJob(session, alive[item.key], page.position, item.payload) for item in paid_for])

    def _follow(self, items: list[JobItem], jobs: list[AsyncJob]) -> None:
        listener = self._on_change
        for item, job in zip(items, jobs, strict=False):
            self._started(item, job, self._most_for(job.record.reward))
            if not item.inherited:
                item.attachment = b""
            self._open[job] = item
            job._listener = listener
        self._session.tracker.watch(self._session.address, jobs)
        for job in jobs:
            if job.record.state != "open" or job.closed:
                self._on_change(job, None)

    async def _withdraw(self) -> None:
        self._session.tracker.unwatch(self._session.address, self._open)
        # A claim is not reported, so every job that may still be open is tried.
        await self._session.outbox.send_all([CancelJob(job.id) for job in self._open])

    # Reviewing

    def _on_change(self, job: AsyncJob, error: BaseException | None) -> None:
        if error is not None:
            self._fail(error)
        elif job.closed or job.record.state not in ("open", "claimed"):
            item = self._to_review[job] = self._open.pop(job)
            job._listener = None
            self._session.tracker.unwatch(self._session.address, (job,))
            self._hold_results(item, (job,))
            if not self._reviewing:
                self._reviewing = True
                self._background.start(self._review_all())

    async def _review_all(self) -> None:
        try:
            while self._to_review and self._abort is None:
                batch = list(islice(self._to_review, MAX_INSTRUCTIONS))
                ready = [job for job in batch if job._is_ready or job.closed]
                await self._review(ready or await self._fetch(batch))
                self._progressed()
        finally:
            self._reviewing = False

    async def _fetch(self, jobs: list[AsyncJob]) -> list[AsyncJob]:
        """Read as many missing results as one reply holds."""
        await self._session.tracker.refresh(jobs[:IDS_PER_READ], ("results", "errors"))
        if ready := [job for job in jobs if job._is_ready or job.closed]:
            self._fetched.update(ready)
            return ready
        raise PieceworkError(f"the market does not serve the result of job {jobs[0].id}.")

    async def _review(self, jobs: list[AsyncJob]) -> None:
        waiting = []
        for job in jobs:
            if job.record.state == "submitted" and not job.closed:
                waiting.append(job)
            else:
                self._conclude(job)
        if not waiting or self._abort is not None:
            return
        found = await complaints(waiting, self._check)
        for at, complaint in enumerate(found):
            # Every dispute may cost a bond, so a check that passes nothing is stopped before it has judged the batch.
            if complaint and self._streak.is_too_long_with(self._to_review[waiting[at]].number):
                await self._send_verdicts(waiting[: at + 1], found[: at + 1])
                self._give_up(f"job {waiting[at].id} was disputed. {complaint}")
                return
        await self._send_verdicts(waiting[: len(found)], found)

    async def _send_verdicts(self, jobs: list[AsyncJob], found: list[str | None]) -> None:
        reasons = {complaint: pack_reason(complaint) for complaint in set(found) if complaint}
        verdicts: list[Instruction] = [
            DisputeResult(job.id, digest(reasons[complaint])) if complaint else ApproveResult(job.id)
            for job, complaint in zip(jobs, found, strict=True)
        ]
        outcomes, receipt = await self._session.outbox.send(verdicts, list(reasons.values()))
        position, overtaken = receipt.committed_at or 0, []
        for job, complaint, outcome in zip(jobs, found, outcomes, strict=True):
            if outcome.code is None:
                job._moved("disputed" if complaint else "completed", position)
                self._conclude(job)
            elif outcome.code in ("wrong_state", "too_late", "not_found"):
                overtaken.append(job)
            else:
                self._fail(outcome.refusal())
        await self._session.tracker.refresh(overtaken)
        for job in overtaken:
            self._conclude(job)

    def _conclude(self, job: AsyncJob) -> None:
        item = self._to_review.pop(job)
        if job in self._fetched:
            self._fetched.remove(job)
            self._hold_results(item, (job,))
        if job.record.state == "completed":
            self._finished(item, job.record.reward + self._rent)
        elif not job._has_failed:
            self._finished(item, item.cost)
        elif item.inherited and not self._stopped_posting:
            # It had the terms of an earlier run, and perhaps that run's dead worker.
            self._post_again(item)
        else:
            # A dispute that nobody ruled on has paid the worker half.
            self._finished(item, item.cost if job.record.contested else self._rent)
            if self._streak.is_too_long_with(item.number):
                self._give_up(job._failure())
