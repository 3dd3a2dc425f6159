"""A named run that hands each outcome to a sink, and closes its job or task once the sink has made it safe."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, Protocol

from piecework.client.background import Background
from piecework.client.errors import OutcomeUnknown, RunStopped
from piecework.client.job import AsyncJob
from piecework.client.map.budget import Budget
from piecework.client.map.intake import Intake
from piecework.client.map.items import Encode, Encoder, Item, RunSecret
from piecework.client.map.order import JobOrder, Order
from piecework.client.map.recovery import Leftover, Recovery, blocked_among
from piecework.client.map.reporting import RunReporter, run_id, why_stopped
from piecework.client.map.run import WINDOW
from piecework.client.market import AsyncMarket
from piecework.client.task import AsyncTask
from piecework.protocol.costs import spent_on
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import GetBalance, ListWorkers
from piecework.protocol.records import Job, Terms

Finished = AsyncJob | AsyncTask
Store = Callable[[Sequence[Finished]], Awaitable[set[int]]]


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

    async def distrust(self, workers: Collection[str]) -> int:
        """Take back the stored results of these workers, so that their items are lacking. Returns how many."""

    def require_intact(self) -> None:
        """Raise unless what was stored is still where a later start will look for it."""


class Interrupted(RunStopped):
    """`DurableRun.interrupt` was called."""


class Quote(NamedTuple):
    """What a start will spend on `work`, about what it will on `checks`, and the `most` that it can in all."""

    work: int
    checks: int
    most: int
    is_cut_by_budget: bool


class DurableRun:
    """Call `quote` and `require_funds`, which only read, and then `go`.

    All of the run's jobs or tasks have ids above `after`.
    """

    _terms: Terms
    _budget: Budget
    _secret: RunSecret

    def __init__(self, market: AsyncMarket, order: Order, sink: Sink, name: str, after: int, limit: int | None) -> None:
        self._market, self._order, self._sink = market, order, sink
        self._limit = limit
        self._recovery = Recovery(market.session, order, name, after)
        self._intake: Intake[Any] | None = None
        self._is_interrupted = False
        # What this start has paid, and how much of each job in the market is counted or was paid before.
        self.spent = 0
        self._counted: dict[int, int] = {}
        # Handed to the sink and not closed: those that it called final, and the others.
        self._final: set[int] = set()
        self._undecided: set[int] = set()
        # What the run has in the market, as last seen.
        self.leftovers: list[Leftover] = []
        self.has_left_nothing = False
        self._reporter = RunReporter(market.session, order, None, None, None)
        self.checks = self._reporter.checks
        # The liars that the sink knows of, and whether it has lost results by that since the items were last read.
        self._distrusted: set[str] = set()
        self._has_distrusted = False

    def describe(self, name: str, place: str, total: int, done: int) -> None:
        """What the dashboard shows: a name for people, and how many items there are and earlier starts have done.

        It shows all starts as one run if their outcomes go to the same `place`.
        """
        self._reporter.id = run_id(self._market.session, self._order, f"outcomes in {place!a}")
        self._reporter.name, self._reporter.total, self._reporter.done = name, total, done

    async def quote(self, items: int) -> Quote:
        order, session = self._order, self._market.session
        self._terms = await session.terms(order.queue)
        self._secret = await self._recovery.find_secret()
        self.leftovers = await self._recovery.find_all()
        left = inf if self._limit is None else max(0, self._limit - self._sink.paid(()))
        work, most = items * order.price(self._terms).work, order.most(items, self._terms)
        # This start also pays for what earlier ones left with workers, even if the input no longer has it.
        most += sum(leftover.cost.work - leftover.spent for leftover in self.leftovers if not leftover.is_unbegun)
        listed = (await session.connection.read(ListWorkers(order.queue, limit=MAX_PAGE))).workers
        checks = order.expected_checks(items, self._terms, [one for one in listed if one.registered], session.account)
        return Quote(int(min(work, left)), checks, int(min(most, left)), left < most)

    async def require_funds(self, quote: Quote) -> None:
        """Money that earlier starts have in the market either comes back or has bought a result, so it counts."""
        found, saved = self.leftovers, self._sink.saved(self.leftovers)
        escrowed = sum(one.cost.rent + one.cost.work * (one.id not in saved and not one.has_failed) for one in found)
        funds, rent, show = (
            await self._wallet() + escrowed,
            self._order.price(self._terms).rent,
            self._market.token.show,
        )
        if (most := quote.work) and most + rent > funds:
            raise Refused(
                "insufficient_funds",
                f"this run can need {show(most + rent)} ({show(most)} for the work and {show(rent)} of rent), but "
                f"this key has {show(funds)}.\nAsk the operator for {show(most + quote.checks + rent - funds)} more, "
                "or do a part of it with a budget.",
            )

    async def _wallet(self) -> int:
        return (await self._market.read(GetBalance(self._market.account))).account.wallet

    async def last_error(self) -> str | None:
        """What a worker last said as it gave back one of the run's jobs that are in the market."""
        failed = [job.id for leftover in await self._recovery.find_all() for job in leftover.jobs if job.error_hash]
        return (await self._market.job(failed[0])).error if failed else None

    def interrupt(self) -> None:
        """End `go` with `Interrupted`, once the outcomes that have come are stored."""
        self._is_interrupted = True
        if self._intake is not None:
            self._intake.run.abort(Interrupted())

    async def go(self, items: Callable[[], AsyncIterable[Any]], most: int, window: int | None) -> None:
        """However it ends, it takes out of the market what is saved, what has failed and what no worker has begun.

        It spends no more than `most`, from the quote. `items` gives those that the sink lacks.
        """
        self._window = window or WINDOW
        self._reporter.begin()
        try:
            await self._go(items, most)
        except BaseException as error:
            self._reporter.end("it was interrupted." if isinstance(error, Interrupted) else why_stopped(error))
            raise
        self._reporter.end(None)

    async def _go(self, items: Callable[[], AsyncIterable[Any]], most: int) -> None:
        self._counted = {job.id: spent_on(job, self._terms) for leftover in self.leftovers for job in leftover.jobs}
        if isinstance(self._order, JobOrder) and self._order.verify:
            # A start that was killed may have caught a liar, and not told the sink. Clearing closes the evidence.
            disputed = {job.worker or "" for leftover in self.leftovers for job in leftover.jobs if job.contested}
            self.checks.liars |= await blocked_among(self._market.session, disputed)
        budget = self._budget = Budget(
            self._market.token, most if self._limit is None else self._limit, rent_returns=True
        )
        await self._distrust_new_liars()
        await self._clear()
        saved = self._sink.saved(self.leftovers)
        unsaved = [leftover for leftover in self.leftovers if leftover.id not in saved]
        budget.count_paid(paid := self._sink.paid({leftover.id for leftover in unsaved}))
        self._reporter.spent = paid
        self._allow(paid + sum(leftover.spent for leftover in unsaved))
        encode = Encoder(self._secret).encode
        try:
            await self._buy(items, encode, unsaved)
            await self._collect_unasked()
            if self._has_distrusted:
                await self._buy(items, encode, [])
        except (Unavailable, OutcomeUnknown):
            raise
        except Exception:
            await self._find_and_clear()
            raise
        await self._find_and_clear()

    async def _buy(self, items: Callable[[], AsyncIterable[Any]], encode: Encode, earlier: list[Leftover]) -> None:
        self._has_distrusted = False
        await self._store_all(self._start(earlier, encode, items()), self._sink.store)
        if self._has_distrusted:
            await self._buy(items, encode, [])

    async def _distrust_new_liars(self) -> None:
        if liars := self.checks.liars - self._distrusted:
            self._distrusted |= liars
            items = await self._sink.distrust(liars)
            self._has_distrusted |= items > 0
            self._reporter.done -= items
            self._allow(self._order.most(items, self._terms))

    def _allow(self, more: int) -> None:
        """With no budget of the user's, the limit is the quote, and grows by what the quote was not for."""
        if self._limit is None:
            self._budget.limit = (self._budget.limit or 0) + more

    def _start(self, earlier: list[Leftover], encode: Encode, items: AsyncIterable[Any]) -> Intake[Any]:
        session, order, window = self._market.session, self._order, self._window
        self._intake = Intake(
            session, order, self._budget, earlier, self._reporter, encode, items, False, window, is_whole_run=False
        )
        if self._is_interrupted:
            self.interrupt()
        return self._intake

    async def _store_all(self, intake: Intake[Any], store: Store) -> None:
        """While one batch is closed, the next is synced, and the run gathers a third."""
        background, closing = Background(intake.run.abort), None
        try:
            async with intake:
                try:
                    async for done in intake:
                        await self._distrust_new_liars()
                        if done:
                            jobs = [job.record for work in done for job in work._billed]
                            self._count(jobs)
                            final = await store(done)
                            if closing:
                                await closing
                            closing = background.start(self._close(done, jobs, final, intake))
                finally:
                    if closing:
                        await closing
        except Exception:
            # The output may be what has failed.
            with suppress(PieceworkError, OSError):
                await self._distrust_new_liars()
            raise
        await self._distrust_new_liars()

    async def _close(self, done: list[Finished], jobs: list[Job], final: set[int], intake: Intake[Any]) -> None:
        undecided = [work for work in done if work.id not in final]
        self._undecided.update(self._order.ids_in_market(undecided))
        ids = self._order.ids_in_market([work for work in done if work.id in final])
        closed = await self._order.close(self._market.session, ids, jobs)
        self._final.update(set(ids) - closed)
        gone = [job.id for job in jobs if (job.task or job.id) in closed]
        for id in gone:
            del self._counted[id]
        tasks = len(closed) * (self._order.noun == "task")
        intake.run.closed(len(done), (len(gone) + tasks) * self._terms.job_rent)

    def _count(self, jobs: Sequence[Job]) -> None:
        spent = {job.id: spent_on(job, self._terms) for job in jobs}
        before = sum(self._counted[id] for id in self._counted.keys() & spent.keys())
        self.spent += max(0, sum(spent.values()) - before)
        self._counted |= spent

    async def _collect_unasked(self) -> None:
        """Every item has had its turn, so what none asked for belongs to items that were removed from the input."""
        found = await self._recovery.find_all()
        asked_for = self._sink.saved(found) | self._final | self._undecided
        read = self._market.task if self._order.noun == "task" else self._market.job

        async def unasked() -> AsyncIterable[Item[Any]]:
            for number, leftover in enumerate(found):
                if leftover.id not in asked_for and leftover.has_result:
                    payload = await (await read(leftover.id))._read_payload()
                    size = len(payload) if isinstance(payload, str | bytes) else len(repr(payload))
                    yield Item(number, payload, b"", size, None, leftover.key, adopted=leftover.id)

        await self._store_all(self._start([], lambda item, may_block: item, unasked()), self._sink.store_unasked)

    async def _find_and_clear(self) -> None:
        self.leftovers = await self._recovery.find_all()
        self._count([job for leftover in self.leftovers for job in leftover.jobs])
        await self._clear()
        self.has_left_nothing = not self.leftovers

    async def _clear(self) -> None:
        # An open job is withdrawn even at the start, since its item may be gone from the input.
        found = await self._recovery.withdraw(self.leftovers, lambda _: False)
        found = self.leftovers = await self._recovery.close(found, {one.id for one in found if one.has_failed})
        self._sink.require_intact()
        self.leftovers = await self._recovery.close(found, self._sink.saved(found) | self._final)
