"""A run that auctions each item."""

import asyncio
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from piecework.client.errors import TaskFailed
from piecework.client.map.items import Item
from piecework.client.map.order import TaskOrder
from piecework.client.map.run import Run, closed_elsewhere
from piecework.client.sandboxing import Awaited
from piecework.client.task import AsyncTask, create_task
from piecework.protocol.attachments import digest, has_parts
from piecework.protocol.costs import Cost, cost_of
from piecework.protocol.instructions import CancelBid, CancelJob, CloseTask
from piecework.protocol.queries import ListTasks

TaskItem = Item[AsyncTask]

_FIRST_AT_ONCE: Final = 20
_MOST_STARTS: Final = 6


class TaskRun(Run[AsyncTask]):
    """A bid takes one of its worker's slots, so tasks beyond what the bidders can hold draw none.

    The run finds that number as it goes, and posts again an item that its other items have crowded out.
    """

    _order: TaskOrder

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open: dict[AsyncTask, asyncio.Task[None]] = {}
        # How many tasks have drawn a bid.
        self._served = 0
        self._at_once: float = _FIRST_AT_ONCE
        self._has_crowded = False

    def awaited(self) -> Awaited:
        return Awaited(tasks=[task.id for task in list(self._open)])

    def _hand_back(self) -> list[AsyncTask]:
        done = super()._hand_back()
        self.checks.results -= sum(isinstance(task._answer, TaskFailed) for task in done)
        return done

    def _most_at_once(self) -> int:
        return int(self._at_once)

    async def _post(self, items: list[TaskItem]) -> None:
        session = self._session
        await session.outbox.send_all([CloseTask(item.handle.id) for item in items if item.starts])
        # These calls share their transactions, in this order.
        made = await asyncio.gather(*map(self._create, items), return_exceptions=True)
        for at, (item, task) in enumerate(zip(items, made, strict=True)):
            if isinstance(task, BaseException):
                # The results end here, so nobody would review what comes after.
                later = [rest.record for rest in made[at:] if isinstance(rest, AsyncTask) and not rest._inherited]
                await session.outbox.send_all([CancelBid(rest.id) for rest in later])
                await session.outbox.send_all([CloseTask(rest.id) for rest in later if not rest.standing])
                raise task
            item.handle, item.inherited, task.key = task, task._inherited, item.given
            self._started([item], [self._price])
            self.reporter.note_ids(task.id, task.id)
            task._before_check = partial(self._count_check, item)
            self._open[task] = self._background.start(self._settle(item))

    async def _create(self, item: TaskItem) -> AsyncTask:
        session, order = self._session, self._order
        if not item.adopted:
            template = order.template_for_parts if has_parts(item.attachment) else order.template
            create = replace(template, idempotency_key=item.key, payload_hash=digest(item.attachment))
            return await create_task(session, create, item.attachment, item.payload, order.same, order.rounds)
        page = await session.connection.read(ListTasks(ids=(item.adopted,)))
        if not page.tasks:
            raise closed_elsewhere("task", item.adopted)
        task = AsyncTask(session, page.tasks[0], page.position, item.payload, order.same)
        task._agree, task._inherited = max(task._agree, order.template.min_results), True
        return task

    def _count_check(self, item: TaskItem) -> None:
        self._budget.take(item, Cost(item.handle.record.price, self._terms.job_rent), "asking a further worker")
        self.checks.bought += 1

    async def _settle(self, item: TaskItem) -> None:
        task, served_before = item.handle, self._served
        await task._settle()
        del self._open[task]
        task._before_check = lambda: None
        self.checks.cost += cost_of(task._check.record, self._terms) if task._check else 0
        record, cost = task.record, task._cost(self._terms)
        drew_too_few = record.state == "cancelled" and not record.called_off
        crowded = drew_too_few and (self._served > served_before or any(other.record.jobs for other in self._open))
        self._adapt(drew_too_few, crowded)
        self._served += bool(record.jobs)
        excused = item.inherited or (crowded and item.starts < _MOST_STARTS)
        if excused and not record.standing and self._can_post_again(item):
            self._post_again(item, cost.work)
        else:
            self.checks.checked += task._is_confirmed
            self._hold_results((item, job) for job in task.jobs)
            self._finished([item], cost)
            if isinstance(task._answer, TaskFailed):
                self.reporter.note_failure(str(task._answer).replace(f"task {task.id} ", "it ", 1), task.id)
            if isinstance(task._answer, TaskFailed) and not excused and self._streak.is_too_long_with(item.number):
                self._give_up(task._answer)
        self._progressed()

    def _adapt(self, drew_too_few: bool, crowded: bool) -> None:
        """Double the number with every wave of tasks until one is crowded out, and from then on add one a wave."""
        if crowded:
            self._at_once, self._has_crowded = max(1, self._at_once - 1), True
        elif not drew_too_few:
            self._at_once = min(self._window, self._at_once + (1 / self._at_once if self._has_crowded else 1))

    async def _withdraw(self) -> None:
        # Otherwise they could open new rounds.
        for settling in self._open.values():
            settling.cancel()
        await self._session.outbox.flush()
        checks = [id for task in self._open if task._checkers for id in await task._checkers.unanswered()]
        await self._session.outbox.send_all([*(CancelBid(task.id) for task in self._open), *map(CancelJob, checks)])
