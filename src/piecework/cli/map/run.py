"""The pending rows on their way through the market: posted as money allows, synced to the output, and then closed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import lru_cache
from typing import Any, Final

from msgspec import Raw

from piecework.cli.map.leftovers import Leftovers, completion
from piecework.cli.map.lines import Line, fill_in
from piecework.cli.map.order import Order
from piecework.cli.map.output import Output
from piecework.cli.map.purse import Purse
from piecework.client.items import Keyed
from piecework.client.market import AsyncMarket
from piecework.client.run import WINDOW
from piecework.protocol.limits import MIB

# Results that come within this time share one sync and one transaction.
_GATHER_S: Final = 0.02
_MOST_UNSYNCED_BYTES: Final = 32 * MIB


class Run:
    def __init__(self, market: AsyncMarket, order: Order, output: Output, leftovers: Leftovers, purse: Purse) -> None:
        self._market, self._order, self._output = market, order, output
        self._leftovers, self._purse = leftovers, purse
        self._posted: dict[str, tuple[int, bytes]] = {}
        self._unsynced: list[tuple[int, Line]] = []
        self._unsynced_cost = self._unsynced_bytes = 0
        self._has_news, self._synced = asyncio.Event(), asyncio.Event()
        self._is_over = False
        self.done = self.failed = 0
        self.first_error: str | None = None
        # Recorded, but held in the market by a dispute or a review.
        self.unclosed: set[int] = set()
        # Recorded without a result that a ruling may yet pay for, so never closed by this run.
        self.undecided: set[int] = set()

    async def go(self, name: str, window: int | None, stop: asyncio.Event) -> bool:
        """Returns whether every row had its turn. Whatever ends it, results that have come are synced first."""
        buying = asyncio.create_task(self._buy(name, window))
        recording = asyncio.create_task(self._keep_recording())
        stopped = asyncio.create_task(stop.wait())
        await asyncio.wait([buying, recording, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        buying.cancel()
        await asyncio.gather(buying, return_exceptions=True)
        self._is_over = True
        self._has_news.set()
        await recording
        if buying.cancelled():
            return False
        await buying
        return True

    async def _rows(self) -> AsyncIterator[Keyed]:
        purse, payload = self._purse, self._output.payload
        resumed = self._leftovers.costs_to_resume()
        for n, key, input in self._output.plan.pending():
            if key in resumed:
                purse.count_again(resumed[key])
            if not purse.take():
                await purse.wait_and_take()
            self._posted[key] = n, input
            yield Keyed(key, payload(key, input))

    async def _buy(self, name: str, window: int | None) -> None:
        order, to_text = self._order, lru_cache(maxsize=1024)(self._market.token.to_text)
        options: Any = order.options | {"name": name, "ordered": False} | ({"window": window} if window else {})
        async with aclosing(self._market.map(order.kind, self._rows(), **options)) as finished:
            async for work in finished:
                n, input = self._posted.pop(work.key)
                line = Line(input=Raw(input), state="completed", result=None, cost="", key=f"{order.origin}.{work.key}")
                cost = await fill_in(line, work)
                line.cost = to_text(cost)
                self._unsynced.append((n, line))
                self._unsynced_cost += cost
                self._unsynced_bytes += len(input) + (len(line.result) if type(line.result) in (str, bytes) else 0)
                self._has_news.set()
                while len(self._unsynced) >= WINDOW or self._unsynced_bytes > _MOST_UNSYNCED_BYTES:
                    self._synced.clear()
                    await self._synced.wait()

    async def _keep_recording(self) -> None:
        while self._unsynced or not self._is_over:
            await self._has_news.wait()
            await asyncio.sleep(0 if self._is_over else _GATHER_S)
            if not self._is_over:
                self._has_news.clear()
            rows, cost = self._unsynced, self._unsynced_cost
            self._unsynced, self._unsynced_cost, self._unsynced_bytes = [], 0, 0
            self._synced.set()
            if rows:
                await self._record(rows, cost)

    async def _record(self, rows: list[tuple[int, Line]], cost: int) -> None:
        await self._output.record(rows)
        failures = [(n, line) for n, line in rows if not line.is_done]
        self.done, self.failed = self.done + len(rows) - len(failures), self.failed + len(failures)
        if failures and self.first_error is None:
            self.first_error = f"row {failures[0][0]}: {failures[0][1].error}"
        if self._order.is_auction:
            await self._market.send_all([step for _, line in rows if line.is_done for step in completion(line.task)])
        undecided = {line.id for _, line in failures if line.is_undecided}
        self.undecided |= undecided
        unclosed = await self._leftovers.close([line.id for _, line in rows if line.id not in undecided])
        self.unclosed |= unclosed
        self._purse.settle(len(rows), cost, unclosed=len(unclosed) + len(undecided))
