"""A `map` that auctions each item."""

import asyncio
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from piecework.client.agreement import Same
from piecework.client.errors import TaskFailed
from piecework.client.run import Item, Run
from piecework.client.session import Session
from piecework.client.task import AsyncTask, created_record, require_rounds
from piecework.protocol.attachments import digest
from piecework.protocol.instructions import CancelBid, CloseTask, CreateTask
from piecework.protocol.queries import ListTasks

TaskItem = Item[AsyncTask]


class TaskRun(Run[AsyncTask]):
    def __init__(self, session: Session, order: CreateTask, same: Same | None, rounds: int, **options: Any) -> None:
        super().__init__(session, order.kind, **options)
        require_rounds(rounds)
        self._order = order
        self._same = same
        self._rounds = rounds
        self._open: dict[int, AsyncTask] = {}
        self._settling: set[asyncio.Task[None]] = set()
        self._rent = self._bond_bps = self._most = 0

    async def _most_per_item(self) -> int:
        order, terms = self._order, await self._session.terms(self._order.queue)
        self._rent, self._bond_bps = terms.job_rent, terms.dispute_bond_bps
        # Of three results, at most one is outvoted and disputed.
        bond = order.price * self._bond_bps // 10_000
        self._most = order.seats * order.price + (1 + order.seats * self._rounds) * self._rent + bond
        return self._most

    async def _post(self, items: list[TaskItem]) -> None:
        session = self._session
        orders = [
            replace(self._order, idempotency_key=item.key, payload_hash=digest(item.attachment)) for item in items
        ]
        outcomes, receipt = await session.outbox.send(orders, [item.attachment for item in items])
        made = list(takewhile(lambda outcome: outcome.code is None, outcomes))
        tasks = [
            AsyncTask(
                session,
                created_record(session, outcome.task or 0, order, receipt.now_ms),
                receipt.committed_at or 0,
                item.payload,
                self._same,
            )
            for item, order, outcome in zip(items, orders, made, strict=False)
        ]
        await session.tracker.refresh([task for task, outcome in zip(tasks, made, strict=True) if outcome.existing])
        await self._follow(items, tasks)
        if len(made) < len(items):
            raise outcomes[len(made)].refusal()

    async def _resume_only(self, items: list[TaskItem]) -> int:
        session, keys = self._session, tuple(item.key or "" for item in items)
        page = await session.connection.read(ListTasks(keys=keys, queue=self._order.queue, creator=session.address))
        alive = {
            task.idempotency_key: task for task in page.tasks if task.state not in ("created", "failed", "cancelled")
        }
        paid_for = takewhile(lambda item: item.key in alive, items)
        tasks = [AsyncTask(session, alive[item.key], page.position, item.payload, self._same) for item in paid_for]
        await self._follow(items, tasks, rounds=1)
        return len(tasks)

    async def _follow(self, items: list[TaskItem], tasks: list[AsyncTask], rounds: int | None = None) -> None:
        self._open |= {task.id: task for task in tasks}
        openings = await asyncio.gather(
            *(task._start(self._order, rounds or self._rounds) for task in tasks), return_exceptions=True
        )
        for at, (item, task, error) in enumerate(zip(items, tasks, openings, strict=False)):
            if error is not None:
                await self._session.outbox.send_all(
                    [CloseTask(rest.id) for rest in tasks[at:] if not rest.record.round]
                )
                raise error
            self._started(item, task, self._most)
            settling = self._background.start(self._settle(item))
            self._settling.add(settling)
            settling.add_done_callback(self._settling.discard)

    async def _settle(self, item: TaskItem) -> None:
        task = item.handle
        await task._settle()
        del self._open[task.id]
        rewards = [job.record.reward for job in task.jobs if job.record.result_hash is not None]
        bonds = [job.record.reward * self._bond_bps // 10_000 for job in task.jobs if job.state == "disputed"]
        cost = sum(rewards) + sum(bonds) + (1 + len(task.record.jobs)) * self._rent
        self._finished(item, cost, task._answer if isinstance(task._answer, TaskFailed) else None)
        self._progressed()

    async def _withdraw(self) -> None:
        # Otherwise they could open new rounds.
        for settling in self._settling:
            settling.cancel()
        await self._session.outbox.send_all([CancelBid(id) for id in self._open])
