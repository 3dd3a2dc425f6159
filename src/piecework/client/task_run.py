"""A `map` that auctions each item."""

import asyncio
from itertools import takewhile
from typing import Any, Final

from msgspec.structs import replace

from piecework.client.agreement import Same
from piecework.client.errors import TaskFailed
from piecework.client.items import Item
from piecework.client.run import Run
from piecework.client.session import Session
from piecework.client.task import AsyncTask, create_task, require_rounds
from piecework.protocol.attachments import digest
from piecework.protocol.instructions import CancelBid, CloseTask, CreateTask
from piecework.protocol.queries import ListTasks

TaskItem = Item[AsyncTask]

_FIRST_PACE: Final = 20
_MOST_STARTS: Final = 6


class TaskRun(Run[AsyncTask]):
    """A bid takes one of its worker's slots, so tasks beyond what the bidders can hold draw none.

    The run finds that number as it goes, and posts again an item that its other items have crowded out.
    """

    def __init__(self, session: Session, order: CreateTask, same: Same | None, rounds: int, **options: Any) -> None:
        super().__init__(session, **options)
        require_rounds(rounds)
        self._order = order
        self._same = same
        self._rounds = rounds
        self._open: dict[AsyncTask, asyncio.Task[None]] = {}
        self._rent = self._bond_bps = self._most = self._served = 0
        self._pace: float = _FIRST_PACE
        self._has_crowded = False

    async def _most_per_item(self) -> int:
        order, terms = self._order, await self._session.terms(self._order.queue)
        self._rent, self._bond_bps = terms.job_rent, terms.dispute_bond_bps
        bonds = (order.seats - 1) * self._bond(order.price)
        self._most = order.seats * order.price + (1 + order.seats * self._rounds) * self._rent + bonds
        return self._most

    def _bond(self, reward: int) -> int:
        return reward * self._bond_bps // 10_000

    def _most_at_once(self) -> int:
        return int(self._pace)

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
            item.inherited = task._inherited
            self._follow(item, task)

    async def _create(self, item: TaskItem) -> AsyncTask:
        order = replace(self._order, idempotency_key=item.key, payload_hash=digest(item.attachment))
        return await create_task(self._session, order, item.attachment, item.payload, self._same, self._rounds)

    async def _resume_only(self, items: list[TaskItem]) -> None:
        session, keys = self._session, tuple(item.key or "" for item in items)
        page = await session.connection.read(ListTasks(keys=keys, queue=self._order.queue, creator=session.address))
        alive = {
            task.idempotency_key: task for task in page.tasks if task.state not in ("created", "failed", "cancelled")
        }
        for item in takewhile(lambda item: item.key in alive, items):
            task = AsyncTask(session, alive[item.key], page.position, item.payload, self._same)
            task._agree = max(task._agree, self._order.min_results)
            item.inherited = True
            self._follow(item, task)

    def _follow(self, item: TaskItem, task: AsyncTask) -> None:
        item.handle, task.key = task, item.given
        self._started([item], [self._most])
        self._open[task] = self._background.start(self._settle(item))

    async def _settle(self, item: TaskItem) -> None:
        task, served_before = item.handle, self._served
        await task._settle()
        del self._open[task]
        record = task.record
        starved = record.state == "cancelled" and not record.called_off
        crowded = starved and (self._served > served_before or any(other.record.jobs for other in self._open))
        self._adapt(starved, crowded)
        self._served += bool(record.jobs)
        excused = item.inherited or (crowded and item.starts < _MOST_STARTS)
        if excused and not record.standing and not self._stopped_posting:
            self._post_again(item)
        else:
            self._hold_results((item, job) for job in task.jobs)
            self._finished([item], self._cost_of(task))
            if isinstance(task._answer, TaskFailed) and not excused and self._streak.is_too_long_with(item.number):
                self._give_up(task._answer)
        self._progressed()

    def _adapt(self, starved: bool, crowded: bool) -> None:
        """Double the pace with every wave of tasks until one is crowded out, and from then on add one a wave."""
        if crowded:
            self._pace, self._has_crowded = max(1, self._pace - 1), True
        elif not starved:
            self._pace = min(self._window, self._pace + (1 / self._pace if self._has_crowded else 1))

    def _cost_of(self, task: AsyncTask) -> int:
        rewards = [job.record.reward for job in task.jobs if job.record.result_hash is not None]
        bonds = [self._bond(job.record.reward) for job in task.jobs if job.state == "disputed"]
        return sum(rewards) + sum(bonds) + (1 + len(task.record.jobs)) * self._rent

    async def _withdraw(self) -> None:
        # Otherwise they could open new rounds.
        for settling in self._open.values():
            settling.cancel()
        await self._session.outbox.flush()
        await self._session.outbox.send_all([CancelBid(task.id) for task in self._open])
