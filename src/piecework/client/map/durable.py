"""A named run that hands each outcome to a sink, and closes its job or task once the sink has made it safe."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from piecework.client.errors import OutcomeUnknown, RunStopped
from piecework.client.job import AsyncJob
from piecework.client.map.budget import Budget
from piecework.client.map.intake import Intake
from piecework.client.map.items import Encoder, Item
from piecework.client.map.order import Order
from piecework.client.map.recovery import Leftover, Recovery
from piecework.client.map.run import WINDOW
from piecework.client.market import AsyncMarket
from piecework.client.task import AsyncTask
from piecework.protocol.costs import Bill
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.queries import GetBalance
from piecework.protocol.records import Terms

Finished = tuple[AsyncJob | AsyncTask, Bill]


class Sink(Protocol):
    """Where a run's outcomes outlive it."""

    def paid(self, besides: Collection[int]) -> int:
        """What earlier starts paid for the current items, but for failures with these ids."""

    def saved(self, leftovers: Sequence[Leftover]) -> set[int]:
        """The ids of those from which an earlier start has stored all that there is to have."""

    async def store(self, finished: Sequence[Finished]) -> set[int]:
        """Put outcomes on disk. Returns the ids of those that are final, and so may be closed."""

    async def store_unasked(self, finished: Sequence[Finished]) -> set[int]:
        """The same, for what an earlier start bought for items that the input no longer has."""

    def require_intact(self) -> None:
        """Raise unless what was stored is still where a later start will look for it."""


class Interrupted(RunStopped):
    """`DurableRun.interrupt` was called."""


class DurableRun:
    """Call `quote` and `require_funds`, which only read, and then `go`.

    All of the run's jobs or tasks have ids above `after`.
    """

    _terms: Terms

    def __init__(self, market: AsyncMarket, order: Order, sink: Sink, name: str, after: int, limit: int | None) -> None:
        self._market, self._order, self._sink = market, order, sink
        self._name, self._limit = name, limit
        self._recovery = Recovery(market.session, order, name, after)
        self._intake: Intake[Any] | None = None
        self._is_interrupted = False
        # What this start has paid, and how much of each job or task in the market is counted or was paid before.
        self.spent = 0
        self._counted: dict[int, int] = {}
        # Handed to the sink and not closed: those that it called final, and the others.
        self._final: set[int] = set()
        self._undecided: set[int] = set()
        # What the run has in the market, as last seen.
        self.leftovers: list[Leftover] = []
        self.has_left_nothing = False

    async def quote(self, items: int) -> int:
        """The most that this start can spend on so many items."""
        self._terms = await self._market.session.terms(self._order.queue)
        self.leftovers = await self._recovery.find_all()
        most = items * self._order.most(self._terms).work
        return most if self._limit is None else min(most, max(0, self._limit - self._sink.paid(())))

    async def require_funds(self, most: int) -> None:
        """Money that earlier starts have in the market either comes back or has bought a result, so it counts."""
        found, saved = self.leftovers, self._sink.saved(self.leftovers)
        escrowed = sum(one.bill.rent + one.bill.cost * (one.id not in saved and not one.has_failed) for one in found)
        funds, rent, show = await self._wallet() + escrowed, self._order.most(self._terms).rent, self._market.token.show
        if most and most + rent > funds:
            raise Refused(
                "insufficient_funds",
                f"this run can need {show(most + rent)} ({show(most)} for the work and {show(rent)} of rent), but "
                f"this key has {show(funds)}.\nAsk the operator for {show(most + rent - funds)} more, or do a part of "
                "it with a budget.",
            )

    async def _wallet(self) -> int:
        return (await self._market.read(GetBalance(self._market.address))).account.wallet

    def interrupt(self) -> None:
        """End `go` with `Interrupted`, once the outcomes that have come are stored."""
        self._is_interrupted = True
        if self._intake is not None:
            self._intake.run.abort(Interrupted())

    async def go(self, items: AsyncIterable[Any], window: int | None, budget_name: str) -> None:
        """However it ends, it takes out of the market what is saved, what has failed and what no worker has begun."""
        self._counted = {leftover.id: leftover.bill.spent for leftover in self.leftovers}
        await self._clear()
        saved, session = self._sink.saved(self.leftovers), self._market.session
        unsaved = [leftover for leftover in self.leftovers if leftover.id not in saved]
        budget = Budget(session.token, self._limit, funds=await self._wallet(), name=budget_name)
        budget.count_paid(self._sink.paid({leftover.id for leftover in unsaved}))
        budget.count_leftovers(unsaved)
        encode = Encoder(session, self._order.kind, self._name).encode
        try:
            await self._store_all(self._start(budget, encode, items, window or WINDOW), self._sink.store)
            await self._collect_unasked(budget)
        except (Unavailable, OutcomeUnknown):
            raise
        except Exception:
            await self._find_and_clear()
            raise
        await self._find_and_clear()

    def _start(self, budget: Budget, encode: Callable[[Any], Item[Any]], items: Any, window: int) -> Intake[Any]:
        self._intake = Intake(self._market.session, self._order, budget, None, encode, items, False, window)
        if self._is_interrupted:
            self.interrupt()
        return self._intake

    async def _store_all(self, intake: Intake[Any], store: Callable[[list[Finished]], Awaitable[set[int]]]) -> None:
        """While one batch is synced and closed, the run goes on and gathers the next."""
        async with intake:
            async for done in intake:
                if not done:
                    continue
                finished = [(handle, handle._bill(self._terms)) for handle in done]
                self._count((handle.id, bill) for handle, bill in finished)
                closed = await self._close(done, await store(finished))
                intake.run.closed(len(done), sum([bill.rent for handle, bill in finished if handle.id in closed]))

    async def _close(self, done: list[AsyncJob | AsyncTask], final: set[int]) -> set[int]:
        closing = [(handle.id, [job.record for job in handle._jobs_seen]) for handle in done if handle.id in final]
        closed = await self._order.close(self._market.session, closing)
        self._final |= final - closed
        self._undecided |= {handle.id for handle in done} - final
        for id in closed:
            del self._counted[id]
        return closed

    def _count(self, bills: Iterable[tuple[int, Bill]]) -> None:
        for id, bill in bills:
            self.spent += max(0, bill.spent - self._counted.get(id, 0))
            self._counted[id] = bill.spent

    async def _collect_unasked(self, budget: Budget) -> None:
        """Every item has had its turn, so what none asked for belongs to items that were removed from the input."""
        found = await self._recovery.find_all()
        asked_for = self._sink.saved(found) | self._final | self._undecided
        read = self._market.task if self._order.noun == "task" else self._market.job

        async def unasked() -> AsyncIterable[Item[Any]]:
            for number, leftover in enumerate(found):
                if leftover.id not in asked_for and leftover.has_result:
                    payload = (await read(leftover.id)).payload
                    size = len(payload) if isinstance(payload, str | bytes) else len(repr(payload))
                    yield Item(number, payload, b"", size, None, leftover.key, adopted=leftover.id)

        await self._store_all(self._start(budget, lambda item: item, unasked(), WINDOW), self._sink.store_unasked)

    async def _find_and_clear(self) -> None:
        self.leftovers = await self._recovery.find_all()
        self._count((leftover.id, leftover.bill) for leftover in self.leftovers)
        await self._clear()
        self.has_left_nothing = not self.leftovers

    async def _clear(self) -> None:
        # An open job is withdrawn even at the start, since its item may be gone from the input.
        found = await self._recovery.withdraw(self.leftovers, lambda _: False)
        found = self.leftovers = await self._recovery.close(found, {one.id for one in found if one.has_failed})
        self._sink.require_intact()
        self.leftovers = await self._recovery.close(found, self._sink.saved(found) | self._final)
