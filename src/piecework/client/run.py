"""A `map`: a window of items that are posted in order, kept within a budget, and handed back as they finish."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import Final, Generic

from piecework.client.background import Background
from piecework.client.errors import BudgetExceeded, RunStopped
from piecework.client.items import H, Item
from piecework.client.job import AsyncJob
from piecework.client.outbox import BATCH_BYTES
from piecework.client.session import Session
from piecework.client.streak import MOST_FAILURES_IN_A_ROW, Streak
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_INSTRUCTIONS, MIB

log = logging.getLogger("piecework")

WINDOW: Final = 8000
WINDOW_BYTES: Final = 64 * MIB
_KEYS_PER_READ: Final = 100
_GOODBYE_S: Final = 10.0


class Run(ABC, Generic[H]):
    """An intake offers it items and takes what has finished. Whoever starts one calls `stop`, however it ends."""

    def __init__(self, session: Session, *, budget: int | None, ordered: bool, window: int) -> None:
        if not isinstance(window, int) or window < 1:
            raise Refused("invalid", f"a window holds a whole number of items, at least one, not {window!r}.")
        self._session = session
        self._budget = budget
        self._ordered = ordered
        self._window = window
        self._streak = Streak(window)
        self._unposted: deque[Item[H]] = deque()
        # Ordered: all that was posted and not handed back. Otherwise only what is done.
        self._line: deque[Item[H]] = deque()
        self._held = self._held_bytes = self._unfinished = self._committed = 0
        self._input_ended = self._posting = self._stopped_posting = False
        # `_ending` is raised once the work under way has been handed back; `_abort` does not wait for that.
        self._ending: BaseException | None = None
        self._abort: BaseException | None = None
        self._changed = asyncio.Event()
        self._background = Background(self._fail)
        self._stopping: asyncio.Task[None] | None = None

    @abstractmethod
    async def _most_per_item(self) -> int: ...

    @abstractmethod
    async def _post(self, items: list[Item[H]]) -> None:
        """Post the items, or find them from an earlier run. Call `_started` for them, in order, or raise a refusal."""

    @abstractmethod
    async def _resume_only(self, items: list[Item[H]]) -> None:
        """Start those at the front that an earlier run has paid for."""

    @abstractmethod
    async def _withdraw(self) -> None:
        """Take out of the market whatever no worker has begun."""

    def _most_at_once(self) -> int:
        return self._window

    # The intake's side

    def room(self) -> int:
        """How many items to offer next."""
        if self._input_ended or self._held_bytes >= WINDOW_BYTES or len(self._unposted) >= MAX_INSTRUCTIONS:
            return 0
        return min(self._window - self._held, MAX_INSTRUCTIONS)

    async def wait_for_room(self) -> bool:
        """False if the run wants no more."""
        while not self.room() and not self._input_ended:
            await self._next_change()
        return not self._input_ended

    def offer(self, items: list[Item[H]]) -> None:
        if not self._stopped_posting:
            self._unposted += items
            self._held += len(items)
            self._held_bytes += sum([item.size for item in items])
            self._keep_posting()

    def end_input(self, error: BaseException | None = None) -> None:
        self._input_ended = True
        self._ending = self._ending or error
        self._changed.set()

    async def take(self, *, or_room: bool) -> list[H] | None:
        """What has finished, once something has, or nothing once there is room. None when all is handed back."""
        while not (finished := self._hand_back()):
            if self._abort is not None:
                raise self._abort
            if self._input_ended and not self._held:
                if self._ending is not None:
                    raise self._ending
                return None
            if or_room and self.room():
                break
            await self._next_change()
        return finished

    async def stop(self) -> None:
        """Cancel what no worker has begun. The rest goes on, and is paid once its review has passed."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        self._fail(RunStopped("the run's connection was closed. Take its results inside the `with` block."))
        try:
            async with asyncio.timeout(_GOODBYE_S):
                # A transaction that is on its way may still make jobs.
                while self._posting:
                    await self._next_change()
                await self._withdraw()
        except (TimeoutError, PieceworkError) as error:
            cause = str(error) or "the market did not answer"
            log.warning("could not cancel the run's open jobs (%s). See: piecework job list --state open", cause)
        finally:
            await self._background.cancel()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _hand_back(self) -> list[H]:
        line, finished = self._line, []
        while line and line[0].done:
            item = line.popleft()
            self._held_bytes -= item.size
            finished.append(item.handle)
        if finished:
            self._held -= len(finished)
            self._changed.set()
        return finished

    # The market's side

    def _keep_posting(self) -> None:
        if self._unposted and not self._posting:
            self._posting = True
            self._background.start(self._post_all())

    async def _post_all(self) -> None:
        """One transaction at a time, so that ids follow the input, and a refusal leaves no gap in the results."""
        try:
            most = await self._most_per_item()
            while self._unposted:
                if batch := self._next_batch(most):
                    await self._post_batch(batch)
                elif self._unfinished:
                    # Work that ends makes way, and if it fails it gives its reward back to the budget.
                    break
                else:
                    await self._out_of_budget(most)
                self._changed.set()
        finally:
            self._posting = False
            self._changed.set()

    def _next_batch(self, most: int) -> list[Item[H]]:
        count = min(MAX_INSTRUCTIONS, len(self._unposted), self._most_at_once() - self._unfinished)
        if self._budget is not None:
            count = min(count, (self._budget - self._committed) // most)
        batch: list[Item[H]] = []
        size = 0
        for _ in range(count):
            batch.append(item := self._unposted.popleft())
            if (size := size + item.size) >= BATCH_BYTES:
                break
        return batch

    async def _post_batch(self, batch: list[Item[H]]) -> None:
        try:
            await self._post(batch)
        except Refused as refusal:
            self._unposted += [item for item in batch if not item.cost]
            self._stop_posting(refusal)

    async def _out_of_budget(self, most: int) -> None:
        front = [self._unposted.popleft() for _ in range(min(_KEYS_PER_READ, len(self._unposted)))]
        if front[0].key is not None:
            await self._resume_only(front)
        rest = [item for item in front if not item.cost]
        self._unposted.extendleft(reversed(rest))
        if len(rest) == len(front) or self._stopped_posting:
            show, budget = self._session.token.show, self._budget or 0
            self._stop_posting(
                BudgetExceeded(
                    f"{show(self._committed)} of the budget of {show(budget)} is spent, and the next item can cost "
                    f"{show(most)}. Raise the budget to go on."
                )
            )

    def _stop_posting(self, cause: BaseException | None) -> None:
        self._stopped_posting = self._input_ended = True
        self._ending = cause or self._ending
        for item in self._unposted:
            if item.starts:
                self._ready([item])
            else:
                self._held -= 1
        self._unposted.clear()

    def _started(self, items: list[Item[H]], costs: list[int]) -> None:
        """`costs` has the most that each can cost."""
        for item, cost in zip(items, costs, strict=True):
            if self._ordered and not item.starts:
                self._line.append(item)
            item.cost = cost
            item.starts += 1
        self._committed += sum(costs)
        self._unfinished += len(items)

    def _post_again(self, item: Item[H]) -> None:
        """Give an item whose job or task has failed another. It keeps its place among the results."""
        self._committed -= item.cost
        self._unfinished -= 1
        item.cost, item.inherited = 0, False
        self._unposted.appendleft(item)

    def _finished(self, items: list[Item[H]], cost: int) -> None:
        """`cost` is what they cost together."""
        self._committed += cost - sum([item.cost for item in items])
        self._unfinished -= len(items)
        self._ready(items)

    def _ready(self, items: list[Item[H]]) -> None:
        for item in items:
            item.done = True
        if not self._ordered:
            self._line += items

    def _hold_results(self, results: Iterable[tuple[Item[H], AsyncJob]]) -> None:
        """Results beyond the window's memory are dropped, and read again when they are needed."""
        held = self._held_bytes
        for item, job in results:
            size = len(job._result or b"")
            if held + size > 2 * WINDOW_BYTES:
                job._result = None
            else:
                held += size
                item.size += size
        self._held_bytes = held

    def _progressed(self) -> None:
        """Call after `_finished` or `_post_again`, once for a batch."""
        self._keep_posting()
        self._changed.set()

    def _give_up(self, cause: object) -> None:
        self._fail(RunStopped(f"{MOST_FAILURES_IN_A_ROW} items in a row failed, so the run stopped. Last: {cause}"))

    def _fail(self, error: BaseException) -> None:
        self._abort = self._abort or error
        self._stop_posting(None)
        self._changed.set()
