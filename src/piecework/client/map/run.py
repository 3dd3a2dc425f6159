"""The loop of a run: a window of items that are posted in order, kept within a budget, and handed back as they end."""

import asyncio
import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable
from itertools import accumulate, islice, takewhile
from typing import Final, Generic

from piecework.client.background import Background
from piecework.client.copies import all_or_none, upload_files
from piecework.client.errors import BudgetExceeded, OutcomeUnknown, RunStopped
from piecework.client.job import AsyncJob
from piecework.client.map.budget import Budget
from piecework.client.map.items import UNPOSTED, H, Item
from piecework.client.map.order import Order
from piecework.client.map.recovery import Earlier, Leftover, Recovery
from piecework.client.map.reporting import RunReporter
from piecework.client.map.streak import MOST_FAILURES_IN_A_ROW, Streak
from piecework.client.outbox import BATCH_BYTES
from piecework.client.sandboxing import Awaited
from piecework.client.session import Session
from piecework.client.tracker import ANSWERS, IDS_PER_READ
from piecework.protocol.attachments import files_of
from piecework.protocol.costs import Cost
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.files import FileRef
from piecework.protocol.limits import MAX_INSTRUCTIONS, MIB
from piecework.protocol.queries import GetBalance
from piecework.protocol.records import Terms

log = logging.getLogger("piecework")

WINDOW: Final = 8000
WINDOW_BYTES: Final = 64 * MIB
# Results' files wait on disk, which has more room, so they count against the window at this fraction of their size.
_DISK_PER_MEMORY: Final = 32
# How much is uploaded or downloaded for one batch, beyond its first item. Nothing else of that batch moves meanwhile.
_BATCH_FILE_BYTES: Final = 64 * MIB
_BATCH_FILES: Final = 2000
_STOP_WITHIN_S: Final = 10.0


class Run(ABC, Generic[H]):
    """An intake offers it items and takes what has finished. Whoever starts one calls `stop`, however it ends.

    A subclass posts the items as jobs or as tasks, and reviews their results. `earlier` is what the earlier starts of a
    named run have in the market, or the way to find it.
    """

    _terms: Terms
    _price: Cost

    def __init__(
        self,
        session: Session,
        order: Order,
        budget: Budget,
        earlier: Earlier,
        reporter: RunReporter,
        ordered: bool,
        window: int,
    ) -> None:
        if not isinstance(window, int) or window < 1:
            raise Refused("invalid", f"a window holds a whole number of items, at least one, not {window!r}.")
        self._session = session
        self._order = order
        self._budget = budget
        self._earlier = earlier
        # Money is kept free for what results may need: `_spare` for each unfinished item, and `_reserve` once.
        self._spare = self._reserve = Cost(0, 0)
        # The part of `_spare` that no item is posted without.
        self._least_spare = 0
        self._is_prepared = False
        self.reporter, self.checks = reporter, reporter.checks
        self._ordered = ordered
        self._window = window
        self._streak = Streak(window)
        self._unposted: deque[Item[H]] = deque()
        # Ordered: all that was posted and not handed back. Otherwise only what is done.
        self._line: deque[Item[H]] = deque()
        # `_held` items were offered and not handed back. `_unclosed` ones have finished, and will return their rent.
        self._held = self._held_bytes = self._unfinished = self._unclosed = 0
        self._input_ended = self._posting = self._stopped_posting = False
        # `_ending` is raised once the work under way has been handed back; `_abort` does not wait for that.
        self._ending: BaseException | None = None
        self._abort: BaseException | None = None
        self._changed = asyncio.Event()
        self._background = Background(self.abort)
        self._stopping: asyncio.Task[None] | None = None
        # Whether any payload has named a file. Most runs have none, and are spared the looking.
        self.has_files = False
        self._uploading: asyncio.Task[None] | None = None

    @abstractmethod
    async def _post(self, items: list[Item[H]]) -> None:
        """Post the items, or find them from an earlier start. Call `_started` for them in order, or raise a refusal."""

    @abstractmethod
    async def _withdraw(self) -> None:
        """Take out of the market whatever no worker has begun."""

    @abstractmethod
    def awaited(self) -> Awaited:
        """The items' jobs or tasks that have no answer yet. Any thread may ask."""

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
        """What has finished, once something has, or nothing once there is room. None when all is handed back.

        A handle that is handed back has its result, and needs nothing more from the market.
        """
        while not (finished := self._hand_back()):
            can_read = not (self._stopping or isinstance(self._abort, Unavailable | OutcomeUnknown))
            if self._line and self._line[0].done and can_read:
                await self._read_dropped()
            elif self._abort is not None:
                raise self._abort
            elif self._is_over():
                if self._ending is not None:
                    raise self._ending
                return None
            elif or_room and self.room():
                break
            else:
                await self._next_change()
        return finished

    def _is_over(self) -> bool:
        return self._input_ended and not self._held

    def closed(self, count: int, rent: int) -> None:
        """Where rent returns: `count` items that were handed back have been dealt with, and this much came back."""
        self._unclosed -= count
        self._budget.return_rent(rent)
        self._progressed()

    def abort(self, error: BaseException) -> None:
        """Post and review no more. `take` gives what is ready, and then raises `error`."""
        if self._abort is None and isinstance(error, Refused) and self._unfinished:
            error = Refused(
                error.code,
                f"{error.message}\nThe run stopped with {self._unfinished:,} items unfinished. Those that a worker has "
                "begun stay in the market. Start a named run again, or list them with: piecework job list --mine",
            )
        self._abort = self._abort or error
        self._stop_posting(None)
        self._changed.set()

    async def stop(self) -> None:
        """Cancel what no worker has begun. The rest goes on, and is paid once its review has passed."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        self.abort(RunStopped("the run's connection was closed. Take its results inside the `with` block."))
        try:
            async with asyncio.timeout(_STOP_WITHIN_S):
                # A transaction that is on its way may still make jobs.
                while self._posting:
                    await self._next_change()
                await self._withdraw()
        except (TimeoutError, PieceworkError) as error:
            cause = str(error) or "the market did not answer"
            log.warning("could not cancel the run's open jobs (%s). See: piecework job list --state open", cause)
        finally:
            await self._background.cancel()
        self._session.bonds.forget()
        log.info(self.checks.summary(self._session.token, self._session.names.full))

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _hand_back(self) -> list[H]:
        line, finished = self._line, []
        while line and line[0].done and not (line[0].dropped and _lacking(line[0])):
            item = line.popleft()
            self._held_bytes -= item.size
            finished.append(item.handle)
        if finished:
            self._held -= len(finished)
            self.checks.results += len(finished)
            self._changed.set()
        return finished

    async def _read_dropped(self) -> None:
        """Read as many of the next results as one reply holds."""
        done = takewhile(lambda item: item.done, islice(self._line, IDS_PER_READ))
        await self._read_answers([job for item in done if item.dropped for job in _lacking(item)][:IDS_PER_READ])

    async def _read_answers(self, jobs: list[AsyncJob]) -> None:
        """A reply has room for only so many, and other callers share it, so none of these may be in it."""
        if not jobs[0]._lacking_files:
            served = await self._session.tracker.fetch(jobs, ANSWERS)
            if not served and not any(job._is_ready or job.closed or job._lacking_files for job in jobs):
                is_granted = self._session.connection.identity.grant is not None
                hint = " To go on with another key's run, this key needs the right to review." * is_granted
                raise PieceworkError(f"the market does not serve the result of job {jobs[0].id}.{hint}")
        lacking = [job for job in jobs if job._lacking_files]
        fitting = _fitting_one_batch(job._lacking_files or () for job in lacking)
        await all_or_none(job._download_files() for job in lacking[:fitting])

    # The market's side

    def _keep_posting(self) -> None:
        if self._unposted and not self._posting:
            self._posting = True
            self._background.start(self._post_all())

    async def _post_all(self) -> None:
        """One transaction at a time, so that ids follow the input, and a refusal leaves no gap in the results."""
        try:
            if not self._is_prepared:
                await self._prepare()
            while self._unposted:
                if batch := self._next_batch():
                    if not await self._post_batch(batch):
                        break
                elif self._unfinished or self._unclosed:
                    # Work that ends makes way, and if it fails it gives its reward back to the budget.
                    break
                else:
                    await self._post_with_what_is_left()
                self._progressed()
        finally:
            self._posting = False
            self._changed.set()
            self._posted()

    def _posted(self) -> None:
        """Nothing more is being posted for now."""
        return

    async def _prepare(self) -> None:
        self._terms = await self._session.terms(self._order.queue)
        self._price = self._order.price(self._terms)
        await self._keep_spare()
        earlier, self._earlier, self._is_prepared = self._earlier, None, True
        if isinstance(earlier, list):
            self._count_earlier(earlier)
        elif earlier is not None and self._needs_earlier_jobs():
            await self._recover(earlier)
        if self._spare.work or self._budget.rent_returns:
            await self._read_wallet()

    async def _keep_spare(self) -> None:
        """Set `_spare` and `_reserve`."""
        return

    def _needs_earlier_jobs(self) -> bool:
        """Otherwise an earlier start's job can be left until its item is reached."""
        return self._budget.limit is not None

    async def _recover(self, recovery: Recovery) -> None:
        async for found in recovery.find():
            found = await recovery.withdraw(found, lambda leftover: not self._order.is_outdated(leftover.record))
            # A failure that cost money stays until its item is reached, so that a later start counts it too.
            # So does a rejected job, which is not posted again.
            free_failures = {one.id for one in found if one.has_failed and not (one.cost.work or one.is_rejected)}
            self._count_earlier(await recovery.close(found, free_failures))

    def _count_earlier(self, leftovers: list[Leftover]) -> None:
        self._budget.count_leftovers(leftovers)

    async def _read_wallet(self) -> None:
        """A granted key can spend only as much of the wallet as its cap has left."""
        connection = self._session.connection
        wallet = (await connection.read(GetBalance(connection.account))).account.wallet
        grant = connection.identity.grant and (await connection.identity_of(connection.key)).grant
        left = grant.left_at(connection.now_ms()) if grant else None
        self._budget.note_wallet(wallet if left is None else min(wallet, left))

    async def _post_with_what_is_left(self) -> None:
        """Nothing is under way, and the money does not seem to cover the next item and its spare."""
        if self._budget.watches_wallet:
            await self._read_wallet()
        if self._unposted and not (batch := self._next_batch()):
            # Most results need no spare, and the market refuses what the wallet cannot pay for.
            try:
                self._budget.require_room(Cost(self._price.work + self._least_spare, self._price.rent), "the next item")
            except BudgetExceeded as error:
                self._stop_posting(error)
                return
            batch = [self._unposted.popleft()]
        if not self._stopped_posting:
            await self._post_batch(batch)

    def _next_batch(self) -> list[Item[H]]:
        front = list(islice(self._unposted, max(0, min(MAX_INSTRUCTIONS, self._most_at_once() - self._unfinished))))
        kept = Cost(*[each * self._unfinished + once for each, once in zip(self._spare, self._reserve, strict=True)])
        fitting = 1 + bisect_left(list(accumulate([item.size for item in front])), BATCH_BYTES)
        if self.has_files:
            fitting = _fitting_one_batch(files_of(item.attachment) for item in front[:fitting])
        admitted = self._budget.admit(front[:fitting], self._price, self._spare, kept)
        return [self._unposted.popleft() for _ in range(admitted)]

    async def _post_batch(self, batch: list[Item[H]]) -> bool:
        """False if the batch has to wait for work under way to end."""
        try:
            if self.has_files and not await self._upload(batch):
                return False
            await self._post(batch)
        except Refused as refusal:
            self._unposted += [item for item in batch if item.cost is UNPOSTED]
            self._stop_posting(refusal)
        return True

    async def _upload(self, batch: list[Item[H]]) -> bool:
        """False if the batch was put back. An upload can take hours, so a run that stops does not wait for it."""
        attachments = [item.attachment for item in batch]
        upload = self._uploading = asyncio.create_task(upload_files(self._session.connection, attachments))
        try:
            await asyncio.wait([upload])
        finally:
            upload.cancel()
        error = None if upload.cancelled() else upload.exception()
        is_over_quota = isinstance(error, Refused) and error.code == "too_large"
        # A run that closes its jobs frees their files, and so makes room for more.
        will_have_room = is_over_quota and self._budget.rent_returns and (self._unfinished or self._unclosed)
        if not (self._stopped_posting or will_have_room):
            upload.result()
            return True
        self._unposted.extendleft(reversed(batch))
        if self._stopped_posting:
            self._stop_posting(None)
        return False

    def _stop_posting(self, cause: BaseException | None) -> None:
        self._stopped_posting = self._input_ended = True
        self._ending = cause or self._ending
        if self._uploading is not None:
            self._uploading.cancel()
        for item in self._unposted:
            if item.starts:
                self._ready([item])
            else:
                self._held -= 1
        self._unposted.clear()

    def _started(self, items: list[Item[H]], costs: list[Cost]) -> None:
        """`costs` has the most that each can cost."""
        for item, cost in zip(items, costs, strict=True):
            if self._ordered and not item.starts:
                self._line.append(item)
            item.cost = cost
            item.starts += 1
        self._budget.reserve(items)
        self._unfinished += len(items)

    def _post_again(self, item: Item[H], spent: int) -> None:
        """Give an item whose job or task has failed another. It keeps its place among the results."""
        self._budget.settle([item], Cost(spent, 0))
        self.reporter.spent += spent
        self._unfinished -= 1
        item.cost, item.inherited, item.adopted = UNPOSTED, False, 0
        self._unposted.appendleft(item)

    def _require_going(self) -> None:
        if self._abort is not None:
            raise self._abort

    def _can_post_again(self, item: Item[H]) -> bool:
        return bool(item.attachment) and not self._stopped_posting

    def _finished(self, items: list[Item[H]], cost: Cost) -> None:
        """`cost` is what they cost together."""
        self._budget.settle(items, cost)
        self.reporter.spent += cost.work
        self._unfinished -= len(items)
        self._ready(items)

    def _ready(self, items: list[Item[H]]) -> None:
        for item in items:
            item.done = True
        self.reporter.done += len(items)
        if self._budget.rent_returns:
            self._unclosed += len(items)
        if not self._ordered:
            self._line += items

    def _hold_results(self, results: Iterable[tuple[Item[H], AsyncJob]]) -> None:
        """Results beyond the window's memory are dropped, and read again when they are needed."""
        held, most = self._held_bytes, 2 * WINDOW_BYTES
        for item, job in results:
            size = len(job._result or b"")
            if size and held + size <= most:
                # A file may take the window over its limit, since dropping it would mean downloading it twice.
                size += job._copied_bytes // _DISK_PER_MEMORY
                item.size += size
                held += size
            else:
                job._drop_result()
                item.dropped = True
        self._held_bytes = held

    def _progressed(self) -> None:
        """Call after `_finished` or `_post_again`, once for a batch."""
        self._keep_posting()
        self._changed.set()

    def _give_up(self, cause: object) -> None:
        self.abort(RunStopped(f"{MOST_FAILURES_IN_A_ROW} items in a row failed, so the run stopped. Last: {cause}"))


def closed_elsewhere(noun: str, id: int) -> RunStopped:
    return RunStopped(f"{noun} {id} was closed by another process before this run had its result.")


def _fitting_one_batch(files_by_item: Iterable[Collection[FileRef]]) -> int:
    """How many of the items go together. A file that they share counts once."""
    seen, size, named, count = set[FileRef](), 0, 0, 0
    for files in files_by_item:
        seen |= (new := set(files) - seen)
        size += (more := sum(ref.size for ref in new))
        named += len(files)
        if count and ((more and size > _BATCH_FILE_BYTES) or named > _BATCH_FILES):
            break
        count += 1
    return count


def _lacking(item: Item[H]) -> list[AsyncJob]:
    return [job for job in item.handle._jobs_seen if not (job._is_ready or job.closed)]
