"""Bidding: following the queue's tasks, taking seats while there is capacity, and starting what is won."""

import asyncio
import inspect
import time
from collections.abc import Iterable
from typing import Final, NamedTuple

from piecework.protocol.errors import Refused
from piecework.protocol.fields import meets
from piecework.protocol.instructions import PlaceBid, WithdrawBid
from piecework.protocol.limits import MAX_PAGE, SECOND
from piecework.protocol.paging import pages
from piecework.protocol.queries import GetChanges, ListJobs, ListTasks
from piecework.protocol.records import Job, Task
from piecework.worker.avoided import Avoided
from piecework.worker.capacity import Capacity
from piecework.worker.failures import Failure
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.logs import log, printable
from piecework.worker.plan import OpenTask, Pricer, is_async
from piecework.worker.stake import NO_ROOM, Stake

_MOST_BIDS: Final = 500
_BLOCKED_S: Final = 10.0


class _Seat(NamedTuple):
    task: int
    kind: str
    # Records from before this position do not show the bid yet.
    position: int


class _Auction:
    """A round of bidding, as last seen."""

    __slots__ = ("is_priced", "position", "price", "task")

    def __init__(self, task: Task, position: int, price: int | None) -> None:
        self.task, self.position, self.price, self.is_priced = task, position, price, price is not None

    def would_seat(self, address: str) -> bool:
        task = self.task
        if address in task.delivered or address in [bid.worker for bid in task.bids]:
            return False
        if address in task.exclude or (task.workers is not None and address not in task.workers):
            return False
        if not self.is_priced:
            return True
        most = task.ceiling if len(task.bids) < task.seats else max(bid.price for bid in task.bids) - 1
        return self.price is not None and self.price <= most


class Bidder:
    """Bids for the handlers that have a `bid`, and hands the jobs that it wins to `HeldJobs`."""

    def __init__(self, held: HeldJobs, capacity: Capacity, stake: Stake) -> None:
        self._held, self._capacity, self._stake = held, capacity, stake
        bids = {kind: handler.bid for kind, handler in held.plan.handlers.items() if handler.bid is not None}
        self._pricers = {kind: bid for kind, bid in bids.items() if callable(bid)}
        self._prices = {kind: held.session.token.to_units(bid) for kind, bid in bids.items() if not callable(bid)}
        if 0 in self._prices.values():
            raise Refused("invalid", "a bid is above 0.")
        self.kinds = set(bids)
        self._auctions: dict[int, _Auction] = {}
        # By kind, those that may be worth a bid. Workers that all take the oldest first fill the same tasks' seats.
        self._candidates: dict[str, dict[int, _Auction]] = {kind: {} for kind in bids}
        # By job id, and the job id by task.
        self._seats: dict[int, _Seat] = {}
        self._seat_in: dict[int, int] = {}
        # Bids that may have won or lost, that should be withdrawn, and whose withdrawal has been sent.
        self._doubtful: set[int] = set()
        self._unwanted: set[int] = set()
        self._withdrawn: set[int] = set()
        self._is_placing = self._is_checking = self._is_pricing = False
        # When to try again with each creator that has blocked this worker.
        self._blocked_until: dict[str, float] = {}
        self._avoided = held.avoided

    def adopt(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._seat(job.id, _Seat(job.task, job.kind, 0))
            self._doubtful.add(job.id)
            if job.kind not in self.kinds:
                self._unwanted.add(job.id)

    async def follow(self) -> None:
        connection, queue = self._held.connection, self._held.plan.queue
        after = connection.position
        listing = ListTasks(queue=queue, states=("accepting_bids",), limit=MAX_PAGE)
        for page in reversed([page async for page in pages(connection.read, listing)]):
            self._see(reversed(page.tasks), page.position)
        while True:
            following = GetChanges(after, queue=queue, about="bids", wait_ms=connection.longest_wait_ms)
            changes = await connection.read(following)
            after = changes.through
            for id in changes.gone_tasks:
                self._end(id)
            self._see(changes.tasks, changes.position)

    def _see(self, tasks: Iterable[Task], position: int) -> None:
        for task in tasks:
            fits = task.kind in self.kinds and (not task.needs or meets(self._held.plan.offers, task.needs))
            if task.state != "accepting_bids" or not fits:
                self._end(task.id)
                continue
            auction = self._auctions.get(task.id)
            if auction is None or auction.task.round != task.round:
                auction = self._auctions[task.id] = _Auction(task, position, self._prices.get(task.kind))
            auction.task, auction.position = task, position
            self._candidates[task.kind][task.id] = auction
            self._doubt_if_unseated(task.id)
        self._held.changed()

    def _end(self, task: int) -> None:
        if auction := self._auctions.pop(task, None):
            self._candidates[auction.task.kind].pop(task, None)
        self._doubt_if_unseated(task)

    def _doubt_if_unseated(self, task: int) -> None:
        if (job := self._seat_in.get(task)) is None:
            return
        auction = self._auctions.get(task)
        if auction is None or (
            auction.position >= self._seats[job].position and job not in [bid.job for bid in auction.task.bids]
        ):
            self._doubtful.add(job)

    def _seat(self, job: int, seat: _Seat) -> None:
        if (earlier := self._seat_in.get(seat.task)) is not None:
            self._doubtful.add(earlier)
        self._capacity.add_seat(seat.kind, job not in self._seats)
        self._seats[job], self._seat_in[seat.task] = seat, job

    def act(self, *, keep_bids: bool, may_bid: bool) -> None:
        held = self._held
        self._update_avoided()
        if not keep_bids:
            self._unwanted = self._seats.keys() - self._withdrawn
        if (self._doubtful or self._unwanted) and not self._is_checking:
            self._is_checking = True
            held.background.start(self._check())
        if not may_bid or self._is_placing or self._is_pricing or self._stake.must_wait:
            return
        if kinds := [kind for kind, candidates in self._candidates.items() if candidates]:
            # The room depends on the kinds that have seats too. Listing them is slow, so skip it if it can add none.
            tasks = self._seat_in.keys() & self._auctions.keys() if len(kinds) < len(self.kinds) else ()
            seated = {self._auctions[task].task.kind for task in tasks}
            room = self._capacity.room({*kinds, *seated, *held.prefetch.measured_kinds()})
            self._bid_on(self._choose(kinds, min(room, _MOST_BIDS)))

    def _update_avoided(self) -> None:
        """When what is avoided changes, withdraw the bids that it covers, and look at every auction again."""
        now, (creators, paused) = time.monotonic(), self._held.avoided
        self._blocked_until = {creator: until for creator, until in self._blocked_until.items() if now < until}
        if (avoided := Avoided((*creators, *self._blocked_until), paused)) != self._avoided:
            self._avoided = avoided
            seated = [auction.task for id, auction in self._auctions.items() if id in self._seat_in]
            covered = {self._seat_in[task.id] for task in seated if self._held.avoided.covers(task)}
            self._unwanted |= covered - self._withdrawn
            self._reconsider(list(self._auctions.values()))

    def _choose(self, kinds: list[str], room: int) -> list[_Auction]:
        chosen: list[_Auction] = []
        running_ms, address = self._held.running_ms(), self._held.session.account
        for kind in sorted(kinds, key=lambda kind: next(iter(self._candidates[kind]))):
            candidates, passed = self._candidates[kind], []
            most = min(room, len(chosen) + self._capacity.within_rate(kind))
            for id, auction in candidates.items():
                if len(chosen) >= most:
                    break
                passed.append(id)
                would_seat = auction.task.due_ms >= running_ms and auction.would_seat(address)
                if would_seat and not self._has_bid(auction) and not self._avoided.covers(auction.task):
                    chosen.append(auction)
            for id in passed:
                del candidates[id]
        return chosen

    def _has_bid(self, auction: _Auction) -> bool:
        job = self._seat_in.get(auction.task.id)
        return job is not None and auction.position < self._seats[job].position

    def _reconsider(self, auctions: list[_Auction]) -> None:
        for kind, candidates in self._candidates.items():
            first = {each.task.id: each for each in auctions if each.task.kind == kind}
            self._candidates[kind] = {id: each for id, each in first.items() if self._auctions.get(id) is each}
            self._candidates[kind] |= candidates

    def _bid_on(self, auctions: list[_Auction]) -> None:
        if not all(auction.is_priced for auction in auctions):
            self._is_pricing = True
            self._held.background.start(self._price(auctions))
        elif auctions:
            self._is_placing = True
            self._count_seats(auctions, 1)
            self._held.background.start(self._place(auctions, self._capacity.active))

    def _count_seats(self, auctions: list[_Auction], step: int) -> None:
        for auction in auctions:
            self._capacity.add_seat(auction.task.kind, step)

    async def _price(self, auctions: list[_Auction]) -> None:
        unpriced = [auction for auction in auctions if not auction.is_priced]
        ids = tuple(auction.task.id for auction in unpriced)
        page = await self._held.connection.read(ListTasks(ids=ids, include=("task_payloads",)))
        for auction in unpriced:
            payload = page.task_payloads.get(auction.task.id)
            if payload is not None or auction.task.payload_hash is None:
                auction.price = await self._ask(self._pricers[auction.task.kind], auction.task, payload)
            elif page.task_payloads:
                # It did not fit this reply.
                continue
            auction.is_priced = True
        self._reconsider(auctions)
        self._is_pricing = False
        self._held.changed()

    async def _ask(self, pricer: Pricer, task: Task, payload: bytes | None) -> int | None:
        token = self._held.session.token
        try:
            async with self._held.files.task_payload(task, payload) as value:
                most, timeout_s = token.to_decimal(task.ceiling), task.timeout_ms / SECOND
                shown = OpenTask(task.id, task.kind, value, most, task.seats, timeout_s, task.creator)
                # On a thread, a slow function holds up the bidding but no deadline.
                price = pricer(shown) if is_async(pricer) else await asyncio.to_thread(pricer, shown)
                price = await price if inspect.isawaitable(price) else price
            return None if price is None else token.to_units(price) or None
        except Exception as error:
            log.warning("No bid on task %d: %s", task.id, printable(Failure.of(error).text))
            return None

    async def _place(self, auctions: list[_Auction], active: int) -> None:
        held = self._held
        holder, heartbeats, offers = held.holders.name, held.promises_heartbeats, held.plan.offers
        bids = [PlaceBid(each.task.id, each.price or 0, holder, heartbeats, offers) for each in auctions]
        try:
            receipt = await held.connection.commit([*self._stake.make_room(active), *bids])
            outcomes = list(zip(auctions, receipt.outcomes[-len(bids) :], strict=True))
            for auction, outcome in outcomes:
                if outcome.code is None and outcome.job:
                    self._seat(outcome.job, _Seat(auction.task.id, auction.task.kind, receipt.committed_at or 0))
                    self._doubt_if_unseated(auction.task.id)
        finally:
            self._is_placing = False
            self._count_seats(auctions, -1)
            held.changed()
        blocking = {auction.task.creator for auction, outcome in outcomes if outcome.code == "not_allowed"}
        if blocking and await self._stake.has_access():
            # That is no reason to keep other creators waiting.
            self._blocked_until |= dict.fromkeys(blocking, time.monotonic() + _BLOCKED_S)
            outcomes = [(auction, outcome) for auction, outcome in outcomes if outcome.code != "not_allowed"]
        if no_room := [(auction, outcome) for auction, outcome in outcomes if outcome.code in NO_ROOM]:
            self._reconsider([auction for auction, _ in no_room])
            await self._stake.refused(no_room[0][1], active - len(no_room))
            held.changed()

    async def _check(self) -> None:
        """Withdraw what is unwanted, and ask the market what became of the seats that are in doubt."""
        held = self._held
        if unwanted := self._unwanted & self._seats.keys():
            self._withdrawn |= unwanted
            await held.session.outbox.send_all([WithdrawBid(self._seats[job].task) for job in unwanted])
            self._doubtful |= unwanted
        self._unwanted -= self._withdrawn | (self._unwanted - self._seats.keys())
        self._doubtful &= self._seats.keys()
        if ids := tuple(sorted(self._doubtful)[:MAX_PAGE]):
            self._doubtful.difference_update(ids)
            page = await held.connection.read(ListJobs(ids=ids, include=("task_payloads",)))
            standing = {job.id for job in page.jobs if job.state == "open" and job.holder in held.holders.names}
            for job in set(ids) - standing:
                task, kind, _ = self._seats.pop(job)
                self._capacity.add_seat(kind, -1)
                self._withdrawn.discard(job)
                self._stake.freed()
                if self._seat_in.get(task) == job:
                    del self._seat_in[task]
            held.take_any(held.ours(page.jobs), page)
        self._is_checking = False
        held.changed()
