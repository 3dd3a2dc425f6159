"""A `map` over jobs: posting them, finding them again, and reviewing their results."""

from collections.abc import Iterable
from itertools import islice, takewhile
from typing import Any

from msgspec.structs import replace

from piecework.client.checking import complaints
from piecework.client.items import Item
from piecework.client.job import FAILED, UNANSWERED, AsyncJob, posted_record
from piecework.client.options import Check
from piecework.client.run import Run
from piecework.client.session import Session
from piecework.client.tracker import ANSWERS, IDS_PER_READ
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import ApproveResult, CancelJob, CloseJob, CreateJob, DisputeResult, Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.replies import Records

JobItem = Item[AsyncJob]


class JobRun(Run[AsyncJob]):
    def __init__(self, session: Session, order: CreateJob, check: Check | None, **options: Any) -> None:
        super().__init__(session, **options)
        self._order = order
        self._check = check
        # The unanswered, by job id. Items with the same key share a job, and all but the first of them are twins.
        self._open: dict[int, JobItem] = {}
        self._twins: dict[int, list[JobItem]] = {}
        self._to_review: dict[JobItem, None] = {}
        # Their results are in memory for the review, and do not count against the window yet.
        self._fetched: set[JobItem] = set()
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
        ids, position, refusal = await self._create(items)
        if dead := await self._clear_away({at: items[at].handle for at in range(len(ids)) if items[at].inherited}):
            again, _, refused = await self._create([items[at] for at in dead])
            for at, id in zip(dead, again, strict=False):
                ids[at] = id
            if refused:
                # The results end where the refusal is, so nobody would review what comes after it.
                refusal, end = refused, dead[len(again)]
                await self._session.outbox.send_all([CancelJob(id) for id in ids[end:]])
                del ids[end:]
        self._follow(items[: len(ids)], ids, position)
        if refusal:
            raise refusal

    async def _create(self, items: list[JobItem]) -> tuple[list[int], int, PieceworkError | None]:
        """The job ids up to the first refusal, the position, and that refusal. Inherited jobs get their handles."""
        session, template = self._session, self._order
        orders = [replace(template, idempotency_key=item.key, payload_hash=digest(item.attachment)) for item in items]
        outcomes, receipt = await session.outbox.send(orders, [item.attachment for item in items])
        ids: list[int] = []
        found: list[AsyncJob] = []
        position, refusal = receipt.committed_at or 0, None
        for item, outcome in zip(items, outcomes, strict=True):
            if outcome.job is None:
                refusal = outcome.refusal()
                break
            ids.append(outcome.job)
            if outcome.existing or outcome.code:
                found.append(self._inherit(item, posted_record(session, outcome.job, template, 0), position))
            elif item.inherited:
                item.inherited = False
        await session.tracker.refresh(found, ANSWERS)
        return ids, position, refusal

    def _inherit(self, item: JobItem, record: Job, position: int) -> AsyncJob:
        item.inherited = True
        return self._give_handle(item, record, position)

    def _give_handle(self, item: JobItem, record: Job, position: int) -> AsyncJob:
        job = item.handle = AsyncJob(self._session, record, position, item.payload)
        job.key = item.given
        return job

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
            job.idempotency_key: job for job in page.jobs if job.state not in FAILED and not self._is_outdated(job)
        }
        paid_for = list(takewhile(lambda item: item.key in alive, items))
        self._follow(
            paid_for, [self._inherit(item, alive[item.key], page.position).id for item in paid_for], page.position
        )

    def _follow(self, items: list[JobItem], ids: list[int], position: int) -> None:
        """All that has happened to the jobs up to `position` is known."""
        answered, unanswered = [], []
        most = self._most_for(self._order.reward)
        self._started(items, [self._most_for(item.handle.record.reward) if item.inherited else most for item in items])
        for item, id in zip(items, ids, strict=True):
            if not item.inherited:
                item.attachment = b""
            elif item.handle.closed or item.handle.state not in UNANSWERED:
                answered.append(item)
                continue
            unanswered.append(id)
            if self._open.setdefault(id, item) is not item:
                self._twins.setdefault(id, []).append(item)
        if unanswered:
            self._session.tracker.admit(self, unanswered, position)
        self._queue_for_review(answered)

    async def _withdraw(self) -> None:
        # A claim is not reported, so every job that may still be open is tried.
        await self._session.outbox.send_all([CancelJob(id) for id in self._open])

    async def _stop(self) -> None:
        try:
            await super()._stop()
        finally:
            self._session.tracker.dismiss(self)

    # Hearing of answers

    def hear(self, page: Records, gone: Iterable[int]) -> None:
        open, answered = self._open, list[JobItem]()
        for record in page.jobs:
            if record.id in open and record.state not in UNANSWERED:
                for item in self._take_open(record.id):
                    self._give_handle(item, record, page.position)._take_answer(page)
                    answered.append(item)
        for id in gone:
            for item in self._take_open(id) if id in open else ():
                if not item.inherited:
                    order = replace(self._order, idempotency_key=item.key)
                    self._give_handle(item, posted_record(self._session, id, order, page.now_ms), page.position)
                item.handle.closed = True
                answered.append(item)
        if not open:
            self._session.tracker.dismiss(self)
        self._queue_for_review(answered)

    def _take_open(self, id: int) -> tuple[JobItem, ...]:
        return (self._open.pop(id), *self._twins.pop(id, ()))

    def lose_touch(self, error: BaseException) -> None:
        self._fail(error)

    # Reviewing

    def _queue_for_review(self, items: list[JobItem]) -> None:
        self._hold_results(zip(items, [item.handle for item in items], strict=True))
        self._to_review |= dict.fromkeys(items)
        if self._to_review and not self._reviewing and self._abort is None:
            self._reviewing = True
            self._background.start(self._review_all())

    async def _review_all(self) -> None:
        try:
            while self._to_review and self._abort is None:
                batch = list(islice(self._to_review, MAX_INSTRUCTIONS))
                await self._review(_readable(batch) or await self._fetch(batch))
                self._progressed()
        finally:
            self._reviewing = False

    async def _fetch(self, items: list[JobItem]) -> list[JobItem]:
        """Read as many missing results as one reply holds."""
        await self._session.tracker.refresh([item.handle for item in items[:IDS_PER_READ]], ANSWERS)
        if ready := _readable(items):
            self._fetched.update(ready)
            return ready
        raise PieceworkError(f"the market does not serve the result of job {items[0].handle.id}.")

    async def _review(self, items: list[JobItem]) -> None:
        waiting, over = list[JobItem](), list[JobItem]()
        for item in items:
            (waiting if item.handle.record.state == "submitted" and not item.handle.closed else over).append(item)
        self._conclude(over)
        if not waiting or self._abort is not None:
            return
        found = await complaints([item.handle for item in waiting], self._check)
        for at, complaint in enumerate(found):
            # Every dispute may cost a bond, so a check that passes nothing is stopped before it has judged the batch.
            if complaint and self._streak.is_too_long_with(waiting[at].number):
                await self._send_verdicts(waiting[: at + 1], found[: at + 1])
                self._give_up(f"job {waiting[at].handle.id} was disputed. {complaint}")
                return
        await self._send_verdicts(waiting[: len(found)], found)

    async def _send_verdicts(self, items: list[JobItem], found: list[str | None]) -> None:
        reasons = {complaint: pack_reason(complaint) for complaint in set(found) if complaint}
        verdicts: list[Instruction] = [
            DisputeResult(item.handle.id, digest(reasons[complaint])) if complaint else ApproveResult(item.handle.id)
            for item, complaint in zip(items, found, strict=True)
        ]
        outcomes, receipt = await self._session.outbox.send(verdicts, list(reasons.values()))
        position, judged, overtaken = receipt.committed_at or 0, [], []
        for item, complaint, outcome in zip(items, found, outcomes, strict=True):
            if outcome.code is None:
                item.handle._moved("disputed" if complaint else "completed", position)
                judged.append(item)
            elif outcome.code in ("wrong_state", "too_late", "not_found"):
                overtaken.append(item)
            else:
                self._fail(outcome.refusal())
        self._conclude(judged)
        await self._session.tracker.refresh([item.handle for item in overtaken])
        self._conclude(overtaken)

    def _conclude(self, items: list[JobItem]) -> None:
        if fetched := self._fetched and self._fetched.intersection(items):
            self._fetched -= fetched
            self._hold_results((item, item.handle) for item in fetched)
        paid, rewards = [], 0
        for item in items:
            del self._to_review[item]
            if (record := item.handle.record).state == "completed":
                paid.append(item)
                rewards += record.reward
            else:
                self._conclude_unpaid(item)
        self._finished(paid, rewards + len(paid) * self._rent)

    def _conclude_unpaid(self, item: JobItem) -> None:
        job = item.handle
        if not job._has_failed:
            self._finished([item], item.cost)
        elif item.inherited and not self._stopped_posting:
            # It had the terms of an earlier run, and perhaps that run's dead worker.
            self._post_again(item)
        else:
            # A dispute that nobody ruled on has paid the worker half.
            self._finished([item], item.cost if job.record.contested else self._rent)
            if self._streak.is_too_long_with(item.number):
                self._give_up(job._failure())


def _readable(items: list[JobItem]) -> list[JobItem]:
    return [item for item in items if item.handle._is_ready or item.handle.closed]
