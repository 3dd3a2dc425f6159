"""Which creators dispute so much of a worker's work that it no longer serves them."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from filelock import FileLock

from piecework.client.connection import Connection
from piecework.local.atomic import write_file
from piecework.protocol.limits import DAY, MAX_PAGE
from piecework.protocol.paging import pages
from piecework.protocol.queries import GetHistory, ListJobs, ListWorkers
from piecework.protocol.records import Job, Terms, Worker
from piecework.worker.logs import log

_FEWEST_DISPUTES: Final = 3
# A creator is served for as long as it has paid this many times what it has disputed.
_PAID_PER_DISPUTED: Final = 4
_FORGIVEN_AFTER_MS: Final = 30 * DAY
_LOOK_S: Final = 1.0
# A worker that has delivered nothing for `_IDLE_AFTER_S` looks less often.
_IDLE_AFTER_S, _IDLE_LOOK_S = 60.0, 15.0
_SAVE_S: Final = 10.0
_MOST_UNREVIEWED: Final = 5 * MAX_PAGE


class _Dispute(NamedTuple):
    creator: str
    reward: int
    since_ms: int


class _Memory(msgspec.Struct):
    """What the market cannot say once jobs are closed. `delivered` is the rewards of results, by creator."""

    position: int
    delivered: dict[str, int] = {}
    # By job, those that are open, have lapsed, or were won by the worker.
    disputes: dict[int, _Dispute] = {}


class Disputers:
    """Weighs each creator's disputes of this key's results against what it has paid for them.

    The key's processes share one file. Without it, a worker goes by the disputes that the market still shows.
    """

    def __init__(self, connection: Connection, queue: str, terms: Terms, folder: Path | None) -> None:
        self._connection, self._queue, self._terms = connection, queue, terms
        self._path = folder and folder.with_suffix(".json")
        self._memory = self._load() or _Memory(connection.position)
        # By creator, the rewards of the results that have been delivered since the last save.
        self.delivered: defaultdict[str, int] = defaultdict(int)
        self.creators: tuple[str, ...] = ()
        self._unreviewed: dict[str, int] = {}
        self._disputes_ever = (0, 0, 0, 0)
        self._completed = 0

    def _load(self) -> _Memory | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=_Memory) if self._path else None
        return None

    def save(self) -> None:
        if self._path is None:
            return
        with suppress(OSError), FileLock(f"{self._path}.lock"):
            delivered = Counter((self._load() or self._memory).delivered) + Counter(self.delivered)
            memory = msgspec.structs.replace(self._memory, delivered=dict(delivered))
            write_file(self._path, msgspec.json.encode(memory))
            self._memory.delivered = memory.delivered
            self.delivered.clear()

    async def follow(self, on_record: Callable[[Worker], None]) -> None:
        """`on_record` gets the account's record in the queue, each time that it is read."""
        busy_at = saved_at = looked_at = time.monotonic()
        while True:
            await asyncio.sleep(_LOOK_S)
            now = time.monotonic()
            busy_at = now if self.delivered else busy_at
            if now < busy_at + _IDLE_AFTER_S or now > looked_at + _IDLE_LOOK_S:
                looked_at = now
                on_record(await self.look())
            if self.delivered and now > saved_at + _SAVE_S:
                saved_at = now
                self.save()

    async def look(self) -> Worker:
        """One cheap read, unless the key's record shows that something has happened to a dispute."""
        page = await self._connection.read(ListWorkers(self._queue, self._connection.account))
        (record,) = page.workers
        disputes = (record.disputes_open, record.disputes_lapsed, record.disputes_won, record.disputes_lost)
        if has_news := disputes != self._disputes_ever:
            await self._connection.names.load()
            await self._read_disputes()
        oldest_ms, by_creator = page.now_ms - _FORGIVEN_AFTER_MS, defaultdict[str, list[int]](list)
        self._memory.disputes = {job: each for job, each in self._memory.disputes.items() if each.since_ms > oldest_ms}
        for dispute in self._memory.disputes.values():
            by_creator[dispute.creator].append(dispute.reward)
        suspects = {creator: rewards for creator, rewards in by_creator.items() if len(rewards) >= _FEWEST_DISPUTES}
        suspects.pop(self._connection.account, None)
        for creator in suspects:
            may_have_paid = record.completed != self._completed and self._unreviewed.get(creator)
            if has_news or (may_have_paid and creator in self.creators):
                self._unreviewed[creator] = await self._read_unreviewed(creator)
        self._disputes_ever, self._completed, self._memory.position = disputes, record.completed, page.position
        if has_news:
            self.save()
        self.creators = tuple(each for each in suspects if self._is_too_much(each, suspects[each], record.earned))
        return record

    def _is_too_much(self, creator: str, disputed: list[int], earned: int) -> bool:
        delivered = self._memory.delivered.get(creator, 0) + self.delivered.get(creator, 0)
        # A result that is disputed between two reads is in neither list, but no creator has paid more than all did.
        paid = min(max(0, delivered - self._unreviewed.get(creator, 0) - sum(disputed)), earned)
        show = self._connection.genesis.token.show
        is_too_much = paid < _PAID_PER_DISPUTED * sum(disputed)
        if is_too_much != (creator in self.creators):
            log.warning(
                "%s %s: it has disputed %d results worth %s with no ruling in its favour, and paid %s for others.",
                "No longer serving" if is_too_much else "Again serving",
                *(self._connection.names.full(creator), len(disputed), show(sum(disputed)), show(paid)),
            )
        return is_too_much

    async def _read_disputes(self) -> None:
        read, me, disputes = self._connection.read, self._connection.account, self._memory.disputes
        listing = ListJobs(queue=self._queue, worker=me, states=("disputed", "expired"), limit=MAX_PAGE)
        async for page in pages(read, listing):
            for job in page.jobs:
                if self._is_lost(job):
                    disputes.pop(job.id, None)
                elif job.contested:
                    disputes[job.id] = _Dispute(job.creator, job.reward, job.created_ms)
        # A job can be ruled on and closed between two looks, and then only its money shows.
        async for history in pages(read, GetHistory(address=me, after=self._memory.position)):
            for event in [event for moment in history.moments for event in moment.events]:
                if event.what == "slashed":
                    disputes.pop(event.job, None)
                elif event.what == "bond_award" and event.job not in disputes:
                    await self._read_won_dispute(event.job)

    def _is_lost(self, job: Job) -> bool:
        return sum(not vote.worker_wins for vote in job.votes) >= self._terms.arbiter_threshold

    async def _read_won_dispute(self, job: int) -> None:
        timeline = pages(self._connection.read, GetHistory(job=job))
        events = {e.what: (e, moment) async for page in timeline for moment in page.moments for e in moment.events}
        if "paid" in events:
            (disputed, moment), (paid, _) = events["disputed"], events["paid"]
            self._memory.disputes[job] = _Dispute(disputed.address, paid.amount, moment.time_ms)

    async def _read_unreviewed(self, creator: str) -> int:
        """The rewards of results that the creator may yet dispute."""
        me, rewards = self._connection.account, list[int]()
        listing = ListJobs(queue=self._queue, creator=creator, worker=me, states=("submitted",), limit=MAX_PAGE)
        async for page in pages(self._connection.read, listing):
            rewards += [job.reward for job in page.jobs]
            if len(rewards) >= _MOST_UNREVIEWED:
                break
        return sum(rewards)
