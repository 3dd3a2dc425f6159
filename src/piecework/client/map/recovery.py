"""The jobs or tasks that a named run has in the market: finding them, and clearing away those that are not needed."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing
from typing import NamedTuple

from piecework.client.map.items import PREFIX_CHARS, RunSecret, key_prefix
from piecework.client.map.order import Order
from piecework.client.session import Session
from piecework.protocol.costs import Cost, spent_on, total_cost
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.paging import pages
from piecework.protocol.queries import GetBalance, ListJobs
from piecework.protocol.records import Job, Task


class Leftover(NamedTuple):
    """A job or a task of a run, with the jobs that it stands for and what they cost."""

    record: Job | Task
    jobs: Sequence[Job]
    cost: Cost
    # The part of that which has been paid, or is in dispute.
    spent: int

    @property
    def id(self) -> int:
        return self.record.id

    @property
    def key(self) -> str | None:
        return self.record.idempotency_key

    @property
    def is_unbegun(self) -> bool:
        return self.record.state in ("open", "accepting_bids")

    @property
    def goes_on(self) -> bool:
        """Whether it has come, or will come, to an outcome with no more money from its creator."""
        return self.record.state not in ("expired", "cancelled", "created", "failed")

    @property
    def has_failed(self) -> bool:
        """Whether it is over, and has no result."""
        return not self.goes_on and all(job.state in ("expired", "cancelled") for job in self.jobs)

    @property
    def is_rejected(self) -> bool:
        return isinstance(self.record, Job) and self.record.rejected

    @property
    def has_result(self) -> bool:
        """Whether its workers are done, and one has delivered a result that is not in dispute."""
        states = {job.state for job in self.jobs}
        return bool(states & {"submitted", "completed"}) and "claimed" not in states and not self.is_unbegun


class Recovery:
    """All of the run's jobs or tasks have ids above `after`."""

    def __init__(self, session: Session, order: Order, name: str, after: int = 0) -> None:
        self._session = session
        self._order = order
        self._purpose = f"run {session.connection.genesis.id} {order.kind} {name}"
        self._secret = RunSecret(session.secret.derive(self._purpose))
        self._after = after

    async def find_secret(self) -> RunSecret:
        """What the run's idempotency keys come from. Call this first.

        Release 0.1.0 took it from the account's own key, which alone can go on with a run that began that way.
        """
        if self._session.connection.identity.grant is None:
            older = RunSecret(self._session.connection.key.derive(self._purpose), has_base64_keys=True)
            secrets = {key_prefix(one.value): one for one in (self._secret, older)}
            async with aclosing(self._listed()) as listed:
                async for records in listed:
                    keys = (record.idempotency_key or "" for record in records)
                    if found := [secrets[prefix] for key in keys if (prefix := key[:PREFIX_CHARS]) in secrets]:
                        self._secret = found[0]
                        break
        return self._secret

    async def find(self) -> AsyncIterator[list[Leftover]]:
        """A page at a time, newest first."""
        prefix = key_prefix(self._secret.value)
        async for records in self._listed():
            yield await self._with_costs([one for one in records if (one.idempotency_key or "").startswith(prefix)])

    async def _listed(self) -> AsyncGenerator[list[Job | Task], None]:
        order, after = self._order, self._after
        query = order.listing(creator=self._session.account, kind=order.kind, limit=MAX_PAGE)
        async with aclosing(pages(self._session.connection.read, query)) as listed:
            async for page in listed:
                yield [
                    record for record in page.tasks or page.jobs if record.id > after and record.queue == order.queue
                ]
                if (page.next or 0) <= after:
                    return

    async def find_all(self) -> list[Leftover]:
        return [leftover async for page in self.find() for leftover in page]

    async def _with_costs(self, records: Sequence[Job | Task]) -> list[Leftover]:
        terms = await self._session.terms(self._order.queue)
        seats = [id for record in records if isinstance(record, Task) for id in record.jobs]
        found = {job.id: job async for _, page in self._session.tracker.pages(ListJobs, seats) for job in page.jobs}
        leftovers = []
        for record in records:
            jobs = [found[id] for id in record.jobs if id in found] if isinstance(record, Task) else [record]
            spent = sum([spent_on(job, terms) for job in jobs])
            leftovers.append(Leftover(record, jobs, total_cost(record, jobs, terms), spent))
        return leftovers

    async def withdraw(self, leftovers: list[Leftover], wanted: Callable[[Leftover], bool]) -> list[Leftover]:
        """Cancel those that no worker has begun, unless they are `wanted`. Returns all of them as they are then."""
        order, session = self._order, self._session
        ids = [leftover.id for leftover in leftovers if leftover.is_unbegun and not wanted(leftover)]
        await session.outbox.send_all([order.cancel(id) for id in ids])
        changed = [r async for _, page in session.tracker.pages(order.listing, ids) for r in page.tasks or page.jobs]
        tried = set(ids)
        return [leftover for leftover in leftovers if leftover.id not in tried] + await self._with_costs(changed)

    async def close(self, leftovers: list[Leftover], ids: Collection[int]) -> list[Leftover]:
        """Close those of `ids` that can be closed. Returns the leftovers that stay in the market."""
        closing = [leftover for leftover in leftovers if leftover.id in ids]
        jobs = [job for leftover in closing for job in leftover.jobs]
        closed = await self._order.close(self._session, [leftover.id for leftover in closing], jobs)
        return [leftover for leftover in leftovers if leftover.id not in closed]


async def blocked_among(session: Session, accounts: set[str]) -> set[str]:
    """A run blocks a liar before it disputes it, so a later start takes a blocked account that it disputed for one."""
    return accounts and accounts.intersection((await session.connection.read(GetBalance(session.account))).blocked)


Earlier = Recovery | list[Leftover] | None
