"""A run that holds other accounts' results until a sample of them has passed a check on another account."""

import asyncio
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Coroutine, Iterable
from itertools import groupby
from operator import attrgetter
from random import Random, SystemRandom
from typing import Any, Final

from piecework.client.checkers import Checkers
from piecework.client.errors import WrongResults
from piecework.client.handle import UNREAD
from piecework.client.job import FAILED, AsyncJob
from piecework.client.map.checking import UNREADABLE, read_result
from piecework.client.map.earlier_checks import EarlierChecks
from piecework.client.map.failures import sole_cause_of
from piecework.client.map.inquiry import Inquiry, JobItem, put_first, result_of
from piecework.client.map.items import EXTRA_MARK, Item
from piecework.client.map.job_run import Complaint, JobRun
from piecework.client.map.judging import ANSWERS_TO_CONVICT
from piecework.client.map.recovery import Leftover
from piecework.client.map.run import log
from piecework.client.map.sampling import Lot, Sampler, lot_size_for
from piecework.protocol.attachments import PARTS_NEED
from piecework.protocol.costs import Cost, dispute_bond
from piecework.protocol.fields import meets
from piecework.protocol.instructions import CloseJob
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job

# Workers must not be able to foresee the samples. The simulator and tests put a seeded generator here.
chance: Random = SystemRandom()
_LONGEST_HOLD_S: Final = 10.0
_RECHECKS_AT_ONCE: Final = 32

_id_of, _worker_of = attrgetter("handle.id"), attrgetter("handle.record.worker")
_worker_and_state = attrgetter("handle.record.worker", "handle.record.state")


class _Worker(Sampler[JobItem]):
    """What a run knows of one account, and the results of that account that wait for a check."""

    def __init__(self) -> None:
        super().__init__(chance)
        self.held_since = 0.0
        self.is_being_checked = False
        # The jobs that were let through, in case it is caught lying later.
        self.released = array("Q")


class SpotCheckedRun(JobRun):
    """Each account's results are checked in rounds, one round at a time.

    A round draws a sample from each lot, buys the samples' payloads from other accounts, and releases the lots if the
    account has not been caught. The results of one that has are replaced.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._me, self._liars = self._session.account, self.checks.liars
        self._checkers = Checkers(self._session, self._order.template)
        self._inquiry = Inquiry(
            self._me, self._checkers, self._order.same, self.checks, self._count_extra_job, self._session.names.brief
        )
        self._earlier_checks = EarlierChecks(self._session)
        self._workers = defaultdict[str, _Worker](_Worker)
        # The jobs of the `Keyed` items that were replaced, for a later item with the same key.
        self._replaced: dict[str | None, list[Job]] = {}
        self._being_replaced = self._rechecks = 0
        self._wrong = WrongResults()
        self._timer: asyncio.TimerHandle | None = None

    # Money and earlier starts

    async def _keep_spare(self) -> None:
        await super()._keep_spare()
        if len(self._accounts) > 1:
            self._keep_spare_for_checks()

    def _keep_spare_for_checks(self) -> None:
        """For each item a bond, a job in place of a lie and the check of that. And once, the jobs that prove a lie."""
        work, rent = self._price
        self._spare = Cost(dispute_bond(work, self._terms) + 2 * work, 2 * rent)
        self._reserve = Cost(ANSWERS_TO_CONVICT * work, ANSWERS_TO_CONVICT * rent)

    def _count_extra_job(self, item: JobItem) -> None:
        self._require_going()
        self._keep_spare_for_checks()
        self._budget.take(item, self._price, "checking the results that have come")
        self.checks.bought += 1

    def _needs_earlier_jobs(self) -> bool:
        return self._has_had_strangers or super()._needs_earlier_jobs()

    def _count_earlier(self, leftovers: list[Leftover]) -> None:
        super()._count_earlier(leftovers)
        self._earlier_checks.add(leftovers)

    async def _prepare(self) -> None:
        await super()._prepare()
        self._liars |= await self._earlier_checks.compare(self._inquiry.same)

    async def _post(self, items: list[JobItem]) -> None:
        for item in items if self._earlier_checks.jobs else ():
            # Its own job may have been closed since, as a lie. What was bought in its place must not be bought again.
            if jobs := self._earlier_checks.jobs.get(item.key):
                item.adopted = min(job.id for job in jobs)
        await super()._post(items)

    # The run's end

    async def take(self, *, or_room: bool) -> list[AsyncJob] | None:
        try:
            done = await super().take(or_room=or_room)
        except Exception as error:
            # Whatever else ends the run, its caller has to hear of results that it must not use.
            if self._wrong.corrections or self._wrong.unconfirmed:
                raise self._wrong from error
            raise
        if done is None and (self._wrong.corrections or self._wrong.unconfirmed):
            raise self._wrong
        return done

    def _is_over(self) -> bool:
        return not self._rechecks and super()._is_over()

    async def _unanswered(self) -> Iterable[int]:
        return *await self._checkers.unanswered(), *await super()._unanswered()

    async def _stop(self) -> None:
        try:
            await super()._stop()
        finally:
            if self._timer is not None:
                self._timer.cancel()

    # Holding results

    async def _review(self, items: list[JobItem]) -> None:
        """Keep the items that need a check or another job. The others are reviewed as in any run."""
        plain: list[JobItem] = []
        earlier, replaced = self._earlier_checks.jobs, self._replaced
        if earlier or replaced:
            for item in (had_checks := [item for item in items if item.key in earlier or item.key in replaced]):
                self._replace_soon(item)
            items = _without(items, had_checks)
        for (worker, state), alike in groupby(items, _worker_and_state):
            if state in FAILED:
                failed = list(alike)
                spoilt = [item for item in failed if sole_cause_of(item.handle.record) not in (None, self._me)]
                for item in spoilt:
                    self._replace_soon(item)
                plain += _without(failed, spoilt)
            elif worker == self._me or state == "disputed":
                plain += alike
            else:
                self._checkers.note_active([worker])
                plain += await self._hold_new(worker, list(alike))
        await super()._review(plain)

    async def _hold_new(self, worker: str, items: list[JobItem]) -> list[JobItem]:
        """Hold another account's results. Returns those that there is no use in checking."""
        useless = [item for item in items if item.handle.closed or read_result(item.handle) is UNREADABLE]
        unreadable = [item for item in useless if not item.handle.closed]
        # An unreadable result needs no second answer to be a lie. With no other worker to redo it, it is only disputed.
        if unreadable and await self._checkers.takers({worker}):
            await self._convict(unreadable[0].handle)
            useless = _without(useless, unreadable)
        if worker not in self._liars:
            has_released = self._earlier_checks.has_released
            released = [item for item in items if item.inherited and has_released(item.handle.record)]
            self._workers[worker].released.extend(item.handle.id for item in released)
            useless += _without(released, useless)
        self._count_fetched(held := _without(items, useless))
        self._hold(held)
        return useless

    def _hold(self, items: list[JobItem]) -> None:
        for address, alike in groupby(items, _worker_of):
            worker = self._workers[address]
            if not worker.held:
                worker.held_since = time.monotonic()
            worker.held += alike

    def _progressed(self) -> None:
        super()._progressed()
        self._posted()

    def _posted(self) -> None:
        for address, worker in self._workers.items() if self._abort is None else ():
            if worker.held and not worker.is_being_checked:
                worker.is_being_checked = True
                self._background.start(self._check(address, worker))

    async def _check(self, address: str, worker: _Worker) -> None:
        try:
            while worker.held and self._abort is None and await self._round(address, worker):
                self._progressed()
        finally:
            worker.is_being_checked = False
        if worker.held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(1, self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        self._posted()

    async def _round(self, address: str, worker: _Worker) -> bool:
        """False if the results have to wait for more."""
        if address in self._liars:
            while worker.held:
                self._replace_soon(worker.held.popleft())
            return True
        if meets(worker.held[0].handle.record.needs, PARTS_NEED):
            self._checkers.count_only_readers_of_parts()
        await self._session.names.load()
        if await self._checkers.takers({address}):
            lots = self._draw(worker)
        else:
            lots = [Lot(list(worker.held), None, is_uncheckable=True)]
            worker.held.clear()
        await self._at_once(self._inquire(lot.sample) for lot in lots if lot.sample is not None)
        released = []
        for lot in lots:
            if lot.sample is None or lot.sample.handle.checked:
                released += worker.release(lot)
            else:
                worker.try_again(lot)
            if lot.is_uncheckable:
                self.checks.note_unchecked(self._session.names.brief(address), len(lot.results))
        await self._release(released)
        return bool(lots)

    def _draw(self, worker: _Worker) -> list[Lot[JobItem]]:
        job = worker.held[0].handle.record
        # No lot can fill while the run waits for these very results.
        is_stalled = not (self._open or self._posting or self._to_review or self._being_replaced)
        is_last = is_stalled and self._input_ended and not self._unposted
        is_overdue = time.monotonic() - worker.held_since > min(_LONGEST_HOLD_S, job.review_ms / 4000)
        size = lot_size_for(self._order.verify, job.slash, job.reward)
        if lots := worker.draw(size, flush=is_stalled or is_overdue, is_last=is_last):
            worker.held_since = time.monotonic()
        return lots

    async def _at_once(self, steps: Iterable[Coroutine[Any, Any, None]]) -> None:
        await asyncio.gather(*map(self._background.start, steps))

    async def _release(self, items: list[JobItem]) -> None:
        """Pay for the results, and for each extra job that agrees with its item's. Dispute the others."""
        items = self._hold_back_liars(items)
        await self._pay([item.handle for item in items], [item for item in items if item.handle._others])
        # A worker may have been caught while its results were being paid for.
        items = self._hold_back_liars(items)
        for (worker, state), alike in groupby(items, _worker_and_state):
            if state not in FAILED:
                self._workers[worker].released.extend(map(_id_of, alike))
        self._conclude(items)

    async def _pay(self, passed: list[AsyncJob], with_extra_jobs: list[JobItem]) -> None:
        complaints: list[Complaint] = []
        for item in with_extra_jobs:
            for job in item.handle._others:
                if job.state == "submitted" and (reason := await self._inquiry.complaint(job, item.handle)):
                    complaints.append((item, job, reason))
                else:
                    passed.append(job)
                job._drop_result()
        await self._send_verdicts(passed, complaints)

    def _hold_back_liars(self, items: list[JobItem]) -> list[JobItem]:
        suspects = [item for item in items if item.handle.worker in self._liars] if self._liars else []
        self._hold(lies := [item for item in suspects if item.handle.state not in FAILED])
        return _without(items, lies)

    # Liars

    async def _inquire(self, item: JobItem) -> None:
        while lie := await self._inquiry.find_lie(item):
            await self._convict(lie)
        await self._block_spoilers([job.record for job in item.handle._others])

    async def _convict(self, lie: AsyncJob) -> None:
        if (liar := lie.worker or "") in self._liars:
            return
        self._liars.add(liar)
        self._hold(recalled := self._recall(liar))
        # A run with a sink has closed what it handed back, and it is for the sink to have that done again.
        if not self._budget.rent_returns:
            handed_back = sorted(set(self._workers[liar].released) - {item.handle.id for item in recalled})
            self._wrong.unconfirmed.update(handed_back)
            self._rechecks += 1
            self._background.start(self._recheck(handed_back))
        await self._block(liar)
        shown = self._session.names.full(liar)
        log.warning("%s lied in job %d. It is blocked, and its results in this run are redone.", shown, lie.id)
        self._progressed()

    def _recall(self, worker: str) -> list[JobItem]:
        """Take back the items with a result by `worker` that are done, and have not been handed back yet."""
        done = [item for item in self._line if item.done]
        recalled = [item for item in done if item.handle.worker == worker and item.handle.state == "completed"]
        for item in recalled:
            item.done, item.cost, item.handle._passed = False, item.handle._cost(self._terms), None
        if not self._ordered:
            self._line = deque(item for item in self._line if item.done)
        self._unfinished += len(recalled)
        self.reporter.done -= len(recalled)
        self.reporter.spent -= sum(item.cost.work for item in recalled)
        self._unclosed -= len(recalled) * self._budget.rent_returns
        return recalled

    def _replace_soon(self, item: JobItem) -> None:
        self._being_replaced += 1
        self._background.start(self._replace(item))

    async def _replace(self, item: JobItem) -> None:
        """Give an item the first result that may be true, buying one if need be."""
        await self._take_over(item)
        while not (answers := await self._inquiry.answers(item)):
            if all(job.record.result_hash is None for job in item.handle._billed):
                # Nobody lied. One account has used up every attempt, so the others get a turn if they are there.
                if await self._inquiry.ask_another(item, set(item.handle.record.failed_by)) is None:
                    break
            elif (job := await self._inquiry.redo(item)).state in FAILED:
                put_first(item, job)
                break
        else:
            put_first(item, min(answers, key=lambda job: job.id))
        if len(answers) > 1:
            await self._inquire(item)
        self._being_replaced -= 1
        job = item.handle
        await self._block_spoilers([one.record for one in job._billed], job.worker if answers else None)
        if item.key is not None and item.given is not None:
            self._replaced[item.key] = [one.record for one in job._billed]
        if not answers or job.checked or job.worker == self._me or self._earlier_checks.has_released(job.record):
            await self._release([item])
        else:
            self._hold([item])
        self._progressed()

    async def _take_over(self, item: JobItem) -> None:
        """Give an item the extra jobs that were bought for its key before, once they are answered."""
        jobs = self._earlier_checks.jobs.pop(item.key, None) or self._replaced.get(item.key, [])
        ids = [job.id for job in jobs if job.id not in {one.id for one in item.handle._billed}]
        async for _, page in self._session.tracker.pages(ListJobs, ids):
            item.handle._others += tuple(AsyncJob(self._session, job, page.position, item.payload) for job in page.jobs)
        for job in item.handle._billed:
            self._budget.take_over(item, job.record.idempotency_key)
            await self._checkers.wait_for(job)

    async def _recheck(self, ids: list[int]) -> None:
        """Redo what a liar got through before it was caught. The run then ends by naming the wrong results."""
        for start in range(0, len(ids), _RECHECKS_AT_ONCE):
            page = await self._session.connection.read(ListJobs(ids=tuple(ids[start : start + _RECHECKS_AT_ONCE])))
            await self._at_once(self._recheck_one(AsyncJob(self._session, job, page.position)) for job in page.jobs)
        self._rechecks -= 1
        self._progressed()

    async def _recheck_one(self, old: AsyncJob) -> None:
        await old._load("payloads", lambda: old._payload is not UNREAD or old._unpack_payload is not None)
        key = old.record.idempotency_key
        item = Item(0, await old._read_payload(), b"", 0, None, key and key.partition(EXTRA_MARK)[0], old)
        new = await self._inquiry.redo(item)
        if new.state in FAILED or (right := await result_of(new)) is UNREADABLE:
            return
        put_first(item, new)
        if not self._inquiry.same(right, await result_of(old)):
            # One stranger's word is not enough to correct a result.
            await self._inquire(item)
            if new.worker in self._liars:
                return
            self._wrong.corrections[old.id] = right
        self._wrong.unconfirmed.discard(old.id)
        await self._pay([new], [item])
        if key is None:
            # No handle leads to these. A named run keeps them, to yield them when it is started again.
            await self._session.outbox.send_all([CloseJob(job.id) for job in new._billed if job is not old])


def _without(items: list[JobItem], some: list[JobItem]) -> list[JobItem]:
    left_out = set(some)
    return [item for item in items if item not in left_out] if some else items
