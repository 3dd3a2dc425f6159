"""A `map`: a window of items that are posted in order, kept within a budget, and handed back as they finish."""

import asyncio
import hmac
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncIterable, Iterator
from typing import Any, Final, Generic, NamedTuple, TypeVar

from piecework.client.background import Background
from piecework.client.errors import BudgetExceeded, RunStopped
from piecework.client.handle import Handle
from piecework.client.outbox import BATCH_BYTES
from piecework.client.session import Session
from piecework.protocol.attachments import SALT_BYTES, pack, salts
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_INSTRUCTIONS, MIB

log = logging.getLogger("piecework")

H = TypeVar("H", bound=Handle[Any])

WINDOW: Final = 8000
WINDOW_BYTES: Final = 64 * MIB
MOST_FAILURES_IN_A_ROW: Final = 20
KEYS_PER_READ: Final = 100
# A slow source does not hold back the items that it has already given.
_PULL_S: Final = 0.02
_GOODBYE_S: Final = 10.0


class Keyed(NamedTuple):
    """An item of a named run that is known by `key` and its payload, and not by how often that payload came before."""

    key: str
    payload: Any


def _run_secret(session: Session, kind: str, name: str) -> bytes:
    return session.connection.key.derive(f"run {session.connection.genesis.id} {kind} {name}")


def key_prefix(session: Session, kind: str, name: str) -> str:
    """What the idempotency keys of a named run begin with, by which its jobs can be told from others."""
    return hmac.digest(_run_secret(session, kind, name), b"", "sha256")[:4].hex()


class Item(Generic[H]):
    __slots__ = ("attachment", "cost", "done", "given", "handle", "key", "payload", "size")

    handle: H

    def __init__(self, payload: Any, attachment: bytes, key: str | None, given: str | None) -> None:
        self.payload = payload
        self.given = given
        # Dropped once the market has it.
        self.attachment = attachment
        self.key = key
        self.size = len(attachment)
        # What counts against the budget: the most that it can cost, until it is known what it did.
        self.cost = 0
        self.done = False


class Run(ABC, Generic[H]):
    """A front calls `pull` and then `step` until that returns None, and `stop` in any case."""

    def __init__(
        self, session: Session, kind: str, *, budget: int | None, name: str | None, ordered: bool, window: int
    ) -> None:
        if window < 1:
            raise Refused("invalid", f"a window holds at least one item, not {window}.")
        self._session = session
        self._budget = budget
        self._ordered = ordered
        self._window = window
        self._name_secret = None if name is None else _run_secret(session, kind, name)
        self._key_prefix = "" if name is None else key_prefix(session, kind, name)
        self._occurrences: Counter[bytes] = Counter()
        self._unposted: deque[Item[H]] = deque()
        # Ordered: all that was posted and not handed back. Otherwise only what is done.
        self._line: deque[Item[H]] = deque()
        self._held = self._held_bytes = self._unfinished = self._committed = self._failures = 0
        self._pulled = self._newest_success = 0
        self._input_ended = False
        # `_ending` is raised once the work under way has been handed back; `_abort` does not wait for that.
        self._ending: BaseException | None = None
        self._abort: BaseException | None = None
        self._posting = self._stopped_posting = False
        self._changed = asyncio.Event()
        self._room_freed = asyncio.Event()
        self._background = Background(self._fail)

    @abstractmethod
    async def _most_per_item(self) -> int: ...

    @abstractmethod
    async def _post(self, items: list[Item[H]]) -> None:
        """Post the items, or find them from an earlier run. Call `_started` for each, in order, or raise a refusal."""

    @abstractmethod
    async def _resume_only(self, items: list[Item[H]]) -> int:
        """Start those at the front that an earlier run has paid for, and return how many they are."""

    @abstractmethod
    async def _withdraw(self) -> None:
        """Take out of the market whatever no worker has begun."""

    # The front's side

    def room(self) -> int:
        """How many items to offer next."""
        if self._input_ended or self._held_bytes >= WINDOW_BYTES or len(self._unposted) >= MAX_INSTRUCTIONS:
            return 0
        return min(self._window - self._held, MAX_INSTRUCTIONS)

    def pull(self, source: Iterator[Any]) -> list[Item[H]]:
        """Take and encode what there is room for. This runs on the caller's thread, as the source may require."""
        items: list[Item[H]] = []
        size, until = 0, time.monotonic() + _PULL_S
        for salt in salts(self.room()):
            try:
                item = self.encode(next(source), salt)
            except StopIteration:
                self.end_input()
                break
            except Exception as error:
                self.end_input(error)
                break
            items.append(item)
            size += item.size
            if size >= BATCH_BYTES or time.monotonic() > until:
                break
        return items

    def encode(self, payload: Any, salt: bytes | None = None) -> Item[H]:
        self._pulled += 1
        given = None
        if type(payload) is Keyed:
            given, payload = payload
        try:
            attachment = pack(payload, salt, sort_keys=self._name_secret is not None)
        except Refused as refusal:
            raise Refused(refusal.code, f"item {self._pulled}: {refusal}") from None
        if self._name_secret is None:
            return Item(payload, attachment, None, given)
        content = attachment[SALT_BYTES:]
        identity = hmac.digest(self._name_secret, content if given is None else b"%a" % given + content, "sha256")[:12]
        occurrence = 0
        if given is None:
            occurrence = self._occurrences[identity] = self._occurrences[identity] + 1
        key = f"{self._key_prefix}{identity.hex()}.{occurrence}"
        return Item(payload, self._session.salt_for(key) + content, key, given)

    def end_input(self, error: BaseException | None = None) -> None:
        self._input_ended = True
        self._ending = self._ending or error

    async def step(self, items: list[Item[H]], *, wants_room: bool = True) -> list[H] | None:
        """Take on `items`, and wait until something has finished or there is room. None once all is handed back."""
        self.offer(items)
        # The source may be slow, so give the work that was just offered its turn before going back to it.
        await asyncio.sleep(0)
        while True:
            self._changed.clear()
            if finished := self._hand_back():
                return finished
            if self._abort is not None:
                raise self._abort
            if self._input_ended and not self._held:
                if self._ending is not None:
                    raise self._ending
                return None
            if wants_room and self.room():
                return []
            await self._changed.wait()

    def offer(self, items: list[Item[H]]) -> None:
        if self._stopped_posting:
            return
        self._unposted += items
        self._held += len(items)
        self._held_bytes += sum([item.size for item in items])
        self._keep_posting()
        self._changed.set()

    async def feed(self, source: AsyncIterable[Any]) -> None:
        """Offer the items of an asynchronous source as they come. Run this beside `step`, in place of `pull`."""
        try:
            async for payload in source:
                self.offer([self.encode(payload)])
                while not self.room():
                    if self._input_ended:
                        return
                    self._room_freed.clear()
                    await self._room_freed.wait()
            self.end_input()
        except Exception as error:
            self.end_input(error)
        self._changed.set()

    async def stop(self) -> None:
        """Cancel what no worker has begun. The rest goes on, and is paid once its review has passed."""
        self._stop_posting(None)
        try:
            async with asyncio.timeout(_GOODBYE_S):
                # A transaction that is on its way may still make jobs.
                while self._posting:
                    self._changed.clear()
                    await self._changed.wait()
                await self._withdraw()
        except (TimeoutError, PieceworkError) as error:
            log.warning("could not cancel the run's open jobs (%s). See: piecework job list --state open", error)
        finally:
            await self._background.cancel()

    def _hand_back(self) -> list[H]:
        line, finished = self._line, []
        while line and line[0].done:
            item = line.popleft()
            self._held_bytes -= item.size
            finished.append(item.handle)
        self._held -= len(finished)
        self._room_freed.set()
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
                if batch := self._affordable(most):
                    await self._post_batch(batch)
                elif self._unfinished:
                    # Work that fails gives its reward back to the budget.
                    break
                else:
                    await self._out_of_budget(most)
                self._room_freed.set()
                self._changed.set()
        finally:
            self._posting = False
            self._changed.set()

    def _affordable(self, most: int) -> list[Item[H]]:
        count = MAX_INSTRUCTIONS if self._budget is None else (self._budget - self._committed) // most
        batch: list[Item[H]] = []
        size = 0
        for _ in range(min(count, MAX_INSTRUCTIONS, len(self._unposted))):
            batch.append(self._unposted.popleft())
            size += batch[-1].size
            if size >= BATCH_BYTES:
                break
        return batch

    async def _post_batch(self, batch: list[Item[H]]) -> None:
        try:
            await self._post(batch)
        except Refused as refusal:
            self._unposted += [item for item in batch if item.attachment]
            self._stop_posting(refusal)

    async def _out_of_budget(self, most: int) -> None:
        front = [self._unposted.popleft() for _ in range(min(KEYS_PER_READ, len(self._unposted)))]
        resumed = await self._resume_only(front) if self._name_secret else 0
        self._unposted.extendleft(reversed(front[resumed:]))
        if not resumed or self._stopped_posting:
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
        self._held -= len(self._unposted)
        self._unposted.clear()
        self._room_freed.set()

    def _started(self, item: Item[H], handle: H, cost: int) -> None:
        item.handle, item.cost, item.attachment = handle, cost, b""
        handle.key = item.given
        self._committed += cost
        self._unfinished += 1
        if self._ordered:
            self._line.append(item)

    def _finished(self, item: Item[H], cost: int, failure: object = None) -> None:
        item.done = True
        self._committed += cost - item.cost
        self._unfinished -= 1
        if not self._ordered:
            self._line.append(item)
        if not failure:
            self._failures = 0
            self._newest_success = max(self._newest_success, item.handle.id)
        elif item.handle.id > self._newest_success:
            # Retries make scattered failures finish last and together, although later items have succeeded.
            self._failures += 1
        if self._failures == MOST_FAILURES_IN_A_ROW:
            self._fail(
                RunStopped(f"{MOST_FAILURES_IN_A_ROW} items in a row failed, so the run stopped. Last: {failure}")
            )

    def _progressed(self) -> None:
        """Call after `_finished`, once for a batch."""
        self._keep_posting()
        self._changed.set()

    def _fail(self, error: BaseException) -> None:
        self._abort = self._abort or error
        self._stop_posting(None)
        self._changed.set()
