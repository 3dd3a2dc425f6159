"""A run that buys a job for each item: posting the jobs, finding them again, and reviewing their results."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from piecework.client.errors import RunStopped
from piecework.client.job import FAILED, UNANSWERED, AsyncJob, send_verdicts
from piecework.client.map.checking import find_complaints
from piecework.client.map.failures import Failures
from piecework.client.map.items import Item
from piecework.client.map.order import JobOrder
from piecework.client.map.recovery import Leftover
from piecework.client.map.run import Run, closed_elsewhere, log
from piecework.client.sandboxing import Awaited
from piecework.client.tracker import ANSWERS, IDS_PER_READ
from piecework.local.threads import in_thread
from piecework.protocol.attachments import PARTS, SALT_BYTES, WithFiles, digest
from piecework.protocol.costs import Cost, cost_of, dispute_bond
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.instructions import CancelJob, CloseJob, SetBlock
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.queries import ListJobs, ListWorkers
from piecework.protocol.records import Job
from piecework.protocol.replies import Records
from piecework.protocol.transactions import Outcome

JobItem = Item[AsyncJob]
# A job of an item, and why to dispute it.
Complaint = tuple[JobItem, AsyncJob, str]


class JobRun(Run[AsyncJob]):
    _order: JobOrder

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The unanswered, by job id. Items with the same key share a job, and all but the first of them are twins.
        self._open: dict[int, JobItem] = {}
        self._twins: dict[int, list[JobItem]] = {}
        self._to_review: dict[JobItem, None] = {}
        # Their results are in memory for the review, and do not count against the window yet.
        self._fetched: set[JobItem] = set()
        self._reviewing = False
        self._failures = Failures(self._session.account)
        # The accounts that have a stake in the queue, and whether one besides the creator's ever had.
        self._accounts: set[str] = set()
        self._has_had_strangers = False

    async def _keep_spare(self) -> None:
        me = self._session.account
        workers = (await self._session.connection.read(ListWorkers(self._order.queue))).workers
        self._has_had_strangers = any(worker.address != me for worker in workers)
        self._accounts = {worker.address for worker in workers if worker.registered}
        if self._order.check is not None or self._accounts - {me}:
            self._spare = Cost(dispute_bond(self._price.work, self._terms), 0)

    def _count_earlier(self, leftovers: list[Leftover]) -> None:
        super()._count_earlier(leftovers)
        if any(job.contested for leftover in leftovers for job in leftover.jobs):
            self._least_spare = dispute_bond(self._price.work, self._terms)

    def _hand_back(self) -> list[AsyncJob]:
        done = super()._hand_back()
        self.checks.results -= len([job for job in done if job.record.state in FAILED])
        self.checks.checked += [job._passed for job in done].count(True)
        self.checks.own += [job.record.worker for job in done].count(self._session.account)
        return done

    def awaited(self) -> Awaited:
        return Awaited(jobs=list(self._open))

    # Posting

    async def _post(self, items: list[JobItem]) -> None:
        ids, position, refusal = await self._create(items)
        if freed := await self._free_keys(items, ids):
            again, _, refused = await self._create([items[at] for at in freed])
            for at, id in zip(freed, again, strict=False):
                ids[at] = id
            if refused:
                # The results end where the refusal is, so nobody would review what comes after it.
                refusal, end = refused, freed[len(again)]
                await self._session.outbox.send_all([CancelJob(id) for id in ids[end:]])
                del ids[end:]
        self._follow(items[: len(ids)], ids, position)
        if refusal:
            raise refusal

    async def _create(self, items: list[JobItem]) -> tuple[list[int], int, Refused | None]:
        """The job ids up to the first refusal, the position, and that refusal. Inherited jobs get their handles."""
        session, template = self._session, self._order.template
        outcomes, position = list[Outcome](), session.connection.position
        if new := [item for item in items if not item.adopted]:
            for_parts = self._order.template_for_parts
            orders = [
                replace(
                    for_parts if item.attachment[SALT_BYTES] == PARTS else template,
                    idempotency_key=item.key,
                    payload_hash=digest(item.attachment),
                )
                for item in new
            ]
            attachments = [item.attachment for item in new]
            outcomes, receipt = await session.outbox.send(
                orders, list(map(bytes, attachments)) if self.has_files else attachments
            )
            position = receipt.committed_at or 0
        ids: list[int] = []
        found: dict[int, list[JobItem]] = {}
        next_outcome, refusal = iter(outcomes).__next__, None
        for item in items:
            outcome = Outcome(item.adopted, existing=True) if item.adopted else next_outcome()
            if outcome.job is None:
                refusal = outcome.refusal()
                break
            ids.append(outcome.job)
            item.inherited = bool(outcome.existing or outcome.code)
            if item.inherited:
                found.setdefault(outcome.job, []).append(item)
        async for _, page in session.tracker.pages(ListJobs, list(found), ANSWERS):
            for record in page.jobs:
                for item in found.pop(record.id):
                    self._give_handle(item, record, page)
        if found:
            # This is no refusal, so the jobs that were made just now have to be found by `_withdraw`.
            self._open |= zip(ids, items, strict=False)
            raise closed_elsewhere("job", min(found))
        return ids, position, refusal

    def _give_handle(self, item: JobItem, record: Job, page: Records) -> None:
        job = item.handle = AsyncJob(self._session, record, page.position, item.payload)
        if item.given is not None:
            job.key = item.given
        job._take_answer(page)

    async def _free_keys(self, items: list[JobItem], ids: list[int]) -> list[int]:
        """Close the jobs of an earlier start that have to be posted again. Returns the places of their items."""
        found = {at: item.handle for at, item in enumerate(items[: len(ids)]) if item.inherited and not item.adopted}
        outbox = self._session.outbox
        outdated = list({job.id for job in found.values() if self._order.is_outdated(job.record)})
        outcomes = await outbox.send_all([CancelJob(id) for id in outdated])
        cancelled = {id for id, outcome in zip(outdated, outcomes, strict=True) if outcome.code is None}
        freed = [at for at, job in found.items() if _may_go_better(job.record) or job.id in cancelled]
        await outbox.send_all([CloseJob(ids[at]) for at in freed])
        return freed

    def _follow(self, items: list[JobItem], ids: list[int], position: int) -> None:
        """All that has happened to the jobs up to `position` is known."""
        answered, unanswered, price = [], [], self._price
        costs = [Cost(item.handle.record.reward, price.rent) if item.inherited else price for item in items]
        self._started(items, costs)
        for item in items if self.has_files and self._order.check is not None else ():
            if isinstance(item.attachment, WithFiles):
                item.files = [file for file in item.attachment.files if not file.is_from_market]
        if ids:
            self.reporter.note_ids(min(ids), max(ids))
        for item, id in zip(items, ids, strict=True):
            if not item.inherited:
                item.attachment = b""
            elif item.handle.state not in UNANSWERED:
                answered.append(item)
                continue
            unanswered.append(id)
            if self._open.setdefault(id, item) is not item:
                self._twins.setdefault(id, []).append(item)
        if unanswered:
            self._session.tracker.admit(self, unanswered, position)
        self._queue_for_review(answered)

    async def _withdraw(self) -> None:
        await self._session.outbox.send_all([CancelJob(id) for id in await self._unanswered()])

    async def _unanswered(self) -> Iterable[int]:
        """A claim is not reported, so any of these may still be open."""
        return self._open

    async def _stop(self) -> None:
        try:
            await super()._stop()
        finally:
            self._session.tracker.dismiss(self)

    # Hearing of answers

    def count_unanswered(self) -> int:
        return len(self._open)

    def hear(self, page: Records, gone: Iterable[int]) -> None:
        open, answered = self._open, list[JobItem]()
        for record in page.jobs:
            if record.id in open and record.state not in UNANSWERED:
                answered.append(item := open.pop(record.id))
                self._give_handle(item, record, page)
                for twin in self._twins.pop(record.id, ()) if self._twins else ():
                    answered.append(twin)
                    self._give_handle(twin, record, page)
        if not open:
            self._session.tracker.dismiss(self)
        self._queue_for_review(answered)
        if lost := [id for id in gone if id in open]:
            self.abort(closed_elsewhere("job", min(lost)))

    def lose_touch(self, error: BaseException) -> None:
        self.abort(error)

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
                if not (readable := _readable(batch)):
                    await self._read_answers([item.handle for item in batch[:IDS_PER_READ]])
                    self._fetched.update(readable := _readable(batch))
                for item in readable:
                    del self._to_review[item]
                await self._block_spoilers([item.handle.record for item in readable])
                await self._review(readable)
                self._progressed()
        finally:
            self._reviewing = False

    async def _review(self, items: list[JobItem]) -> None:
        """The check sees every result, also one that has been paid for because its review has passed."""
        delivered, empty = list[JobItem](), list[JobItem]()
        for item in items:
            (empty if item.handle.record.state in FAILED or item.handle._result is None else delivered).append(item)
        self._conclude(empty)
        complaints, last = await find_complaints([item.handle for item in delivered], self._order.check), None
        if self.has_files:
            await _require_checked_as_sent([item for item, why in zip(delivered, complaints, strict=False) if why])
        for at, (item, complaint) in enumerate(zip(delivered, complaints, strict=False)):
            is_new = complaint and (item.handle.state == "submitted" or not item.inherited)
            # Every dispute may cost a bond, so a check that passes nothing is stopped before it has judged the batch.
            if is_new and self._streak.is_too_long_with(item.number):
                last = f"job {item.handle.id}. {complaint}"
                del complaints[at + 1 :]
                break
        if later := delivered[len(complaints) :]:
            self._to_review = dict.fromkeys(later) | self._to_review
        judged = list(zip(delivered, complaints, strict=False))
        passed = [item.handle for item, complaint in judged if not complaint]
        await self._send_verdicts(passed, [(item, item.handle, complaint) for item, complaint in judged if complaint])
        self._conclude(delivered[: len(complaints)])
        if last:
            self._give_up(last)

    async def _block_spoilers(self, jobs: list[Job], done_by: str | None = None) -> None:
        for spoiler in self._failures.note(jobs, done_by):
            await self._block(spoiler)
            log.warning(
                "%s keeps failing jobs that other workers can do. It is blocked.", self._session.names.full(spoiler)
            )

    async def _block(self, worker: str) -> None:
        await self._session.do(SetBlock(worker, True))
        await self._session.names.load()

    async def _send_verdicts(self, passed: list[AsyncJob], complaints: list[Complaint]) -> None:
        """Approve and dispute, of these jobs, those that are waiting for it."""
        due = [job for job in passed if job.record.state == "submitted"]
        reasons: list[str | None] = [None] * len(due)
        for item, job, reason in complaints:
            if job.state == "submitted":
                bond = Cost(dispute_bond(job.record.reward, self._terms), 0)
                self._least_spare = bond.work
                self._budget.take(item, bond, f"disputing job {job.id}, which is paid for if its review ends first,")
                due.append(job)
                reasons.append(reason)
        if due:
            self._require_going()
        refused = await send_verdicts(self._session, due, reasons)
        for job, refusal in refused.items():
            raise Refused(refusal.code, f"{refusal}\nJob {job.id} is paid for if its review ends undisputed.")

    def _count_fetched(self, items: list[JobItem]) -> None:
        if fetched := self._fetched and self._fetched.intersection(items):
            self._fetched -= fetched
            self._hold_results((item, item.handle) for item in fetched)

    def _conclude(self, items: list[JobItem]) -> None:
        self._count_fetched(items)
        ended, work, jobs, terms = [], 0, 0, self._terms
        for item in items:
            job = item.handle
            record = job.record
            if record.state in FAILED:
                if item.inherited and _may_go_better(record) and not job._others and self._can_post_again(item):
                    # It had the terms of an earlier start, and perhaps that start's dead worker.
                    self._post_again(item, cost_of(record, terms))
                    continue
                self.reporter.note_failure(job._failure_reason, job.id)
                # An earlier start's rejections must not stop every later start at the same place.
                if not (item.inherited and record.rejected) and self._streak.is_too_long_with(item.number):
                    self._give_up(job._failure())
            elif job._passed is False:
                self.reporter.note_failure("the result did not pass the check.", job.id)
            elif record.state == "disputed":
                self.reporter.note_failure("the result is disputed.", job.id)
            ended.append(item)
            work += cost_of(record, terms)
            if job._others:
                work, jobs = work + sum(cost_of(other.record, terms) for other in job._others), jobs + len(job._others)
        self._finished(ended, Cost(work, (len(ended) + jobs) * terms.job_rent))


async def _require_checked_as_sent(failed: list[JobItem]) -> None:
    """A check reads a payload's files where they lie. If one has changed since, a right result fails it."""
    for item in failed:
        for file in item.files:
            try:
                await in_thread(file.require_unchanged)
            except PieceworkError as error:
                raise RunStopped(
                    f"{error} So the check cannot judge job {item.handle.id}, and the run stopped without disputing it."
                ) from None


def _may_go_better(job: Job) -> bool:
    """Whether it has failed, and another job with the same payload might not."""
    return job.state in FAILED and not job.rejected


def _readable(items: list[JobItem]) -> list[JobItem]:
    return [item for item in items if item.handle._is_ready or item.handle.closed]
