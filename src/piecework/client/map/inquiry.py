"""Finding out which answer to one payload is right, by buying it again from other accounts."""

import reprlib
from collections.abc import Callable
from typing import Any

from piecework.client.agreement import Comparison, Same
from piecework.client.checkers import Checkers
from piecework.client.errors import Disagreement
from piecework.client.job import FAILED, AsyncJob
from piecework.client.map.checking import UNREADABLE, CheckReport, read_result
from piecework.client.map.items import EXTRA_MARK, Item
from piecework.client.map.judging import Agreed, Answer, AskAnother, judge
from piecework.client.rounding import differs_harmlessly

JobItem = Item[AsyncJob]

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class Inquiry:
    """Works on an item's handle and the other jobs that hang on it. `before_buying` counts a job, or refuses it."""

    def __init__(
        self,
        creator: str,
        checkers: Checkers,
        same: Same,
        report: CheckReport,
        before_buying: Callable[[JobItem], None],
        show: Callable[[str], str],
    ) -> None:
        self._me, self._checkers, self._report = creator, checkers, report
        self.same = Comparison(same)
        self._before_buying, self._show = before_buying, show

    async def answers(self, item: JobItem) -> dict[AsyncJob, Answer]:
        """The readable results of an item's jobs, without those of liars and those in dispute."""
        answers = {}
        for job in item.handle._billed:
            may_be_true = job.state in ("submitted", "completed") and job.worker not in self._report.liars
            if may_be_true and (value := await result_of(job)) is not UNREADABLE:
                answers[job] = Answer(job.worker or "", value)
        return answers

    async def find_lie(self, item: JobItem) -> AsyncJob | None:
        """Buy answers until they prove something. Returns a job that is a lie, or marks a right result as checked.

        It does neither if no other account answers. Raises `Disagreement` if nothing can say who is right.
        """
        while item.handle in (answers := await self.answers(item)):
            first, *others = (answer.value for answer in answers.values())
            if any(not self.same(first, other) and differs_harmlessly(first, other) for other in others):
                raise self._disagreement(answers)
            match judge(list(answers.values()), self.same, self._me):
                case Agreed(None):
                    item.handle._passed = True
                    break
                case Agreed(liar):
                    return next(job for job in answers if job.worker == liar)
                case AskAnother(but_not, workers_differ):
                    but_not |= {job.worker or self._me for job in item.handle._others if job not in answers} - {
                        self._me
                    }
                    if await self.ask_another(item, but_not) is None:
                        if workers_differ:
                            raise self._disagreement(answers)
                        break
                case _:
                    raise self._disagreement(answers)
        return None

    def _disagreement(self, answers: dict[AsyncJob, Answer]) -> Disagreement:
        shown = [
            f"  job {job.id}, by {self._show(one.worker)}: {_brief.repr(one.value)}" for job, one in answers.items()
        ]
        if self.same.error is not None:
            shown.append(f"Comparing them raised {self.same.error!r}.")
        return Disagreement(shown, {job.id: answer.value for job, answer in answers.items()})

    async def ask_another(self, item: JobItem, but_not: set[str]) -> AsyncJob | None:
        """None if nobody is there to answer, or nobody did."""
        if not await self._checkers.takers(but_not):
            return None
        job = await self._buy(item, but_not, is_check=True)
        return None if job.state in FAILED else job

    async def redo(self, item: JobItem) -> AsyncJob:
        """Buy a result to take the place of those that the item has. Like any job, it waits as long as it has to."""
        delivered = {job.worker or "" for job in item.handle._billed if job.record.result_hash is not None}
        return await self._buy(item, delivered - {self._me}, is_check=False)

    async def _buy(self, item: JobItem, but_not: set[str], *, is_check: bool) -> AsyncJob:
        self._before_buying(item)
        # In a named run a later start finds the job by its item's key. The item's newest job makes the rest unique.
        key = f"{item.key}{EXTRA_MARK}{max(job.id for job in item.handle._billed)}{'' if is_check else 'r'}"
        job = await self._checkers.post(item.payload, item.key and key, but_not, is_check=is_check)
        item.handle._others += (job,)
        await self._checkers.wait_for(job)
        self._report.cost += job.record.reward * (job.state not in FAILED)
        return job

    async def complaint(self, job: AsyncJob, trusted: AsyncJob) -> str | None:
        """Why to dispute `job`, with the evidence for the arbiters, given the item's `trusted` job."""
        if (value := await result_of(job)) is UNREADABLE:
            return UNREADABLE
        caught = "Its worker was caught giving a false result in this run."
        if trusted.state in FAILED:
            is_liar = job.worker in self._report.liars
            return f"{caught} No other worker could do this payload: see job {trusted.id}." if is_liar else None
        if self.same(right := await result_of(trusted), value):
            trusted._passed = True
            return None
        if differs_harmlessly(right, value):
            return None
        return f"{caught} For the same payload, job {trusted.id} by {trusted.worker} gave {_brief.repr(right)[:1000]}"


async def result_of(job: AsyncJob) -> Any:
    """Its result or `UNREADABLE`, read again if it was dropped from memory."""
    await job._load_result()
    return read_result(job)


def put_first(item: JobItem, job: AsyncJob) -> None:
    """Make `job` the one that is handed back for the item."""
    others = tuple(other for other in item.handle._billed if other is not job)
    item.handle._others, item.handle._passed = (), None
    item.handle, job._others, job.key = job, others, item.given
    # Its result is not counted against the window's memory, and may have to be read again.
    item.dropped = True
