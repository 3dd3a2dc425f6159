"""Holding other accounts' results until a sample of them has passed a check on another account."""

import asyncio
import logging
import reprlib
import time
from array import array
from random import Random, SystemRandom
from typing import TYPE_CHECKING, Any, Final

from piecework.client.agreement import Comparison
from piecework.client.errors import Disagreement
from piecework.client.handle import UNREAD
from piecework.client.job import FAILED, AsyncJob
from piecework.client.map.checking import UNREADABLE, read_result
from piecework.client.map.items import EXTRA_MARK, Item
from piecework.client.map.judging import Agreed, Answer, AskAnother, judge
from piecework.client.map.recovery import Leftover, caught_lying
from piecework.client.map.sampling import Lot, Sampler, lot_size_for
from piecework.protocol.keys import short
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job

if TYPE_CHECKING:
    from piecework.client.map.job_run import JobRun

log = logging.getLogger("piecework")

JobItem = Item[AsyncJob]

# Workers must not be able to foresee the samples. The simulator and tests put a seeded generator here.
chance: Random = SystemRandom()
_LONGEST_HOLD_S: Final = 10.0
_RECHECKS_AT_ONCE: Final = 32
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class _Worker(Sampler[JobItem]):
    """What a run knows of one account, and the results of that account that wait for a check."""

    def __init__(self, address: str) -> None:
        super().__init__(chance)
        self.address = address
        self.held_since = 0.0
        self.is_being_checked = self.passed_before = False
        # Those whose check nobody answered.
        self.tried: set[JobItem] = set()
        # The jobs that were let through, in case it is caught lying later.
        self.released = array("Q")


class SpotChecks:
    """Takes a run's items as they are answered, and gives each back to the run once its result can be trusted.

    Each account's results are checked in rounds, one round at a time: draw a sample from each lot, buy the samples'
    payloads from other accounts, and release the lots if the account has not been caught.
    """

    def __init__(self, run: "JobRun") -> None:
        self._run, self._checkers = run, run._checkers
        self._me = run._session.address
        self._same = Comparison(run._order.same)
        self._workers: dict[str, _Worker] = {}
        # For each item that has extra jobs from earlier starts, by its key: the ids of all its jobs.
        self.earlier: dict[str | None, list[int]] = {}
        self._first_paid: dict[str, Job] = {}
        self._newest_earlier = 0
        self._being_replaced = 0
        self._timer: asyncio.TimerHandle | None = None

    def _worker(self, address: str | None) -> _Worker:
        assert address is not None
        return self._workers.get(address) or self._workers.setdefault(address, _Worker(address))

    # Earlier starts

    async def resume_from(self, leftovers: list[Leftover]) -> None:
        """Learn from an earlier start's jobs whom it has checked, and whom it has caught."""
        for leftover in sorted(leftovers, key=lambda leftover: -leftover.id):
            job, (key, is_extra, _) = leftover.jobs[0], (leftover.key or "").partition(EXTRA_MARK)
            if is_extra or key in self.earlier:
                self.earlier.setdefault(key, []).append(job.id)
            if key in self.earlier and job.state == "completed":
                first = self._first_paid.setdefault(key, job)
                if first is not job:
                    self._worker(first.worker).passed_before = self._worker(job.worker).passed_before = True
            self._newest_earlier = max(self._newest_earlier, job.id)
        self._run.checks.liars |= await caught_lying(self._run._session, leftovers)

    async def _take_over(self, item: JobItem) -> None:
        """Give an item the extra jobs that earlier starts bought for it, once they are answered."""
        session, budget = self._run._session, self._run._budget
        ids = [id for id in self.earlier.pop(item.key, ()) if id != item.handle.id]
        async for _, page in session.tracker.pages(ListJobs, ids):
            item.handle._others += tuple(AsyncJob(session, record, page.position, item.payload) for record in page.jobs)
        for job in item.handle._billed:
            budget.take_over(item, job.record.idempotency_key)
            await self._checkers.wait_for(job)

    # Holding

    def take(self, items: list[JobItem]) -> list[JobItem]:
        """Keep the answered items that need a check, or that had one in an earlier start. Returns the others."""
        me, earlier, passed_on = self._me, self.earlier, []
        for item in items:
            job = item.handle
            if earlier and item.key in earlier:
                self._replace_soon(item)
            elif job.record.worker == me or not self._needs_check(item):
                passed_on.append(item)
            else:
                self._hold(item)
        return passed_on

    def _needs_check(self, item: JobItem) -> bool:
        job = item.handle
        if job.state not in ("submitted", "completed") or job.closed or read_result(job) is UNREADABLE:
            return False
        if self._was_released(job):
            self._worker(job.worker).released.append(job.id)
            return False
        return True

    def _was_released(self, job: AsyncJob) -> bool:
        """Whether an earlier start paid for it. Where its worker was never checked, the review may just have ended."""
        is_trusted = self._worker(job.worker).passed_before and job.worker not in self._run.checks.liars
        return is_trusted and job.id <= self._newest_earlier and job.state == "completed"

    def _hold(self, item: JobItem) -> None:
        worker = self._worker(item.handle.worker)
        if not worker.held:
            worker.held_since = time.monotonic()
        worker.held.append(item)

    def advance(self) -> None:
        """Begin a round for each account that has enough results, or whose results have waited long enough."""
        for worker in self._workers.values() if self._run._abort is None else ():
            if worker.held and not worker.is_being_checked:
                worker.is_being_checked = True
                self._run._background.start(self._check(worker))

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def _check(self, worker: _Worker) -> None:
        try:
            while worker.held and self._run._abort is None and await self._round(worker):
                self._run._progressed()
        finally:
            worker.is_being_checked = False
        if worker.held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(1, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.advance()

    async def _round(self, worker: _Worker) -> bool:
        """False if the results have to wait for more."""
        if worker.address in self._run.checks.liars:
            while worker.held:
                self._replace_soon(worker.held.popleft())
            return True
        if await self._checkers.takers({worker.address}):
            lots = self._draw(worker)
        else:
            lots = [Lot(list(worker.held), None)]
            worker.held.clear()
            self._run.checks.note_unchecked(worker.address, len(lots[0].results))
        samples = [lot.sample for lot in lots if lot.sample is not None]
        await asyncio.gather(*[self._run._background.start(self._inquire(sample)) for sample in samples])
        passed = []
        for results, sample in lots:
            if sample is None or sample.handle.checked:
                worker.passed += sample is not None
                passed += results
            else:
                # A liar answers even what nobody else can, so the lot waits behind the rest for another sample.
                worker.tried.add(sample)
                worker.held += results
        worker.tried.difference_update(passed)
        await self._release(passed)
        return bool(lots)

    def _draw(self, worker: _Worker) -> list[Lot[JobItem]]:
        job, run = worker.held[0].handle.record, self._run
        # No lot can fill while the run waits for these very results.
        is_stalled = run._is_idle and not self._being_replaced
        is_overdue = time.monotonic() - worker.held_since > min(_LONGEST_HOLD_S, job.review_ms / 4000)
        size = lot_size_for(run._order.verify, job.slash, job.reward)
        lots = worker.draw(size, flush=is_stalled or is_overdue, is_last=is_stalled and run._has_posted_all)
        if lots:
            worker.held_since = time.monotonic()
        for at, (results, sample) in enumerate(lots):
            if sample in worker.tried:
                untried = [item for item in results if item not in worker.tried]
                lots[at] = Lot(results, chance.choice(untried) if untried else None)
        return lots

    # Checking one item

    async def _answers(self, item: JobItem) -> dict[AsyncJob, Answer]:
        """The readable results of an item's jobs, without those of liars and those in dispute."""
        answers = {}
        for job in item.handle._billed:
            may_be_true = job.state in ("submitted", "completed") and job.worker not in self._run.checks.liars
            if may_be_true and (value := await _result_of(job)) is not UNREADABLE:
                answers[job] = Answer(job.worker or "", value)
        return answers

    async def _inquire(self, item: JobItem) -> None:
        """Buy answers until they prove something. If the item's result is right, it is marked as checked."""
        while item.handle in (answers := await self._answers(item)):
            match judge(list(answers.values()), self._same, self._me):
                case Agreed(None):
                    item.handle._passed = True
                    return
                case Agreed(str(liar)):
                    await self._convict(liar, answers)
                case AskAnother(but_not, workers_differ):
                    unreadable = {job.worker or "" for job in item.handle._others if job not in answers}
                    if not await self._buy_check(item, but_not | unreadable - {self._me, ""}):
                        if workers_differ:
                            raise self._disagreement(answers)
                        return
                case _:
                    raise self._disagreement(answers)

    async def _buy_check(self, item: JobItem, but_not: set[str]) -> bool:
        """False if nobody is there to answer, or nobody did."""
        if not await self._checkers.takers(but_not):
            return False
        return (await self._buy(item, but_not, is_check=True)).state not in FAILED

    async def _buy(self, item: JobItem, but_not: set[str], *, is_check: bool) -> AsyncJob:
        run = self._run
        run._require_going()
        run._keep_spare(for_checks=True)
        run._budget.take(item, run._price, "checking the results that have come")
        # In a named run a later start finds the job by its item's key. The item's newest job makes the rest unique.
        key = f"{item.key}{EXTRA_MARK}{max(job.id for job in item.handle._billed)}{'' if is_check else 'r'}"
        job = await self._checkers.post(item.payload, item.key and key, but_not, is_check=is_check)
        item.handle._others += (job,)
        await self._checkers.wait_for(job)
        run.checks.cost += job.record.reward * (job.state not in FAILED)
        return job

    def _disagreement(self, answers: dict[AsyncJob, Answer]) -> Disagreement:
        shown = [f"  job {job.id}, by {short(one.worker)}: {_brief.repr(one.value)}" for job, one in answers.items()]
        if self._same.error is not None:
            shown.append(f"Comparing them raised {self._same.error!r}.")
        return Disagreement(shown, {job.id: answer.value for job, answer in answers.items()})

    async def _convict(self, liar: str, answers: dict[AsyncJob, Answer]) -> None:
        if liar in self._run.checks.liars:
            return
        run, worker = self._run, self._worker(liar)
        self._run.checks.liars.add(liar)
        lie = next(job.id for job, answer in answers.items() if answer.worker == liar)
        log.warning("%s lied in job %d. It is blocked, and its results in this run are redone.", liar, lie)
        recalled = run._recall(liar)
        for item in recalled:
            self._hold(item)
        if run._budget.rent_returns:
            # A run with a sink has closed those jobs, and it is for the sink to have them done again.
            handed_back = []
        else:
            handed_back = sorted(set(worker.released) - {item.handle.id for item in recalled})
        run._wrong_results.unconfirmed.update(handed_back)
        # This keeps the run from ending before they are redone.
        run._held += 1
        await run._block(liar)
        self.advance()
        run._background.start(self._recheck(liar, handed_back))

    # Replacing a result

    def _replace_soon(self, item: JobItem) -> None:
        self._being_replaced += 1
        self._run._background.start(self._replace(item))

    async def _replace(self, item: JobItem) -> None:
        """Give an item the first result that may be true, buying one if need be."""
        await self._take_over(item)
        while not (answers := await self._answers(item)):
            job = await self._buy(item, _delivered_by(item) - {self._me}, is_check=False)
            if job.state in FAILED:
                _put_first(item, job)
                break
        else:
            _put_first(item, min(answers, key=lambda job: job.id))
        if len(answers) > 1:
            await self._inquire(item)
        self._being_replaced -= 1
        job = item.handle
        if not answers or job.checked or job.worker == self._me or self._was_released(job):
            await self._release([item])
        else:
            self._hold(item)
        self._run._progressed()

    async def _recheck(self, liar: str, ids: list[int]) -> None:
        """Redo what a liar got through before it was caught. The run then ends by naming the wrong results."""
        for start in range(0, len(ids), _RECHECKS_AT_ONCE):
            part = ids[start : start + _RECHECKS_AT_ONCE]
            page = await self._run._session.connection.read(ListJobs(ids=tuple(part)))
            jobs = [AsyncJob(self._run._session, record, page.position) for record in page.jobs]
            await asyncio.gather(*[self._run._background.start(self._recheck_one(liar, job)) for job in jobs])
        self._run._held -= 1
        self._run._progressed()

    async def _recheck_one(self, liar: str, old: AsyncJob) -> None:
        await old._load("payloads", lambda: old._payload is not UNREAD)
        key = old.record.idempotency_key
        item = Item(0, old.payload, b"", 0, None, key and key.partition(EXTRA_MARK)[0], old)
        new = await self._buy(item, {liar}, is_check=False)
        if new.state in FAILED or (right := await _result_of(new)) is UNREADABLE:
            return
        await self._run._send_verdicts([(item, new, None)])
        if not self._same(right, await _result_of(old)):
            self._run._wrong_results.corrections[old.id] = right
        self._run._wrong_results.unconfirmed.discard(old.id)

    # Releasing

    async def _release(self, items: list[JobItem]) -> None:
        """Pay for the results, and for each extra job that agrees with its item's. Dispute the others."""
        liars, verdicts = self._run.checks.liars, list[tuple[JobItem, AsyncJob, str | None]]()
        for item in [item for item in items if not _is_by(item, liars)]:
            verdicts.append((item, item.handle, None))
            for job in item.handle._others:
                if job.state == "submitted":
                    verdicts.append((item, job, await self._complaint(job, item.handle)))
        await self._run._send_verdicts(verdicts)
        # A worker may have been caught while its results were being paid for.
        for item in (caught := [item for item in items if _is_by(item, liars)]):
            self._hold(item)
        trusted = [item for item in items if not _is_by(item, liars)] if caught else items
        for job in [item.handle for item in trusted]:
            if job.state not in FAILED and job.worker != self._me:
                self._worker(job.worker).released.append(job.id)
            for other in job._others:
                other._result = None
        self._run._conclude(trusted)

    async def _complaint(self, job: AsyncJob, trusted: AsyncJob) -> str | None:
        if (value := await _result_of(job)) is UNREADABLE:
            return UNREADABLE
        caught = "Its worker was caught giving a false result in this run."
        if trusted.state in FAILED:
            is_liar = job.worker in self._run.checks.liars
            return f"{caught} No other worker could do this payload: see job {trusted.id}." if is_liar else None
        if self._same(right := await _result_of(trusted), value):
            trusted._passed = True
            return None
        return f"{caught} For the same payload, job {trusted.id} by {trusted.worker} gave {_brief.repr(right)[:1000]}"


async def _result_of(job: AsyncJob) -> Any:
    await job._load("results", lambda: job._result is not None)
    return read_result(job)


def _is_by(item: JobItem, liars: set[str]) -> bool:
    return item.handle.worker in liars and item.handle.state not in FAILED


def _delivered_by(item: JobItem) -> set[str]:
    return {job.worker or "" for job in item.handle._billed if job.record.result_hash is not None}


def _put_first(item: JobItem, job: AsyncJob) -> None:
    """Make `job` the one that is handed back for the item."""
    others = tuple(other for other in item.handle._billed if other is not job)
    item.handle._others, item.handle._passed = (), None
    item.handle, job._others, job.key = job, others, item.given
    # Its result is not counted against the window's memory, and may have to be read again.
    item.dropped = True
