"""Bidding: following the queue's tasks, taking seats while there is capacity, and starting what is won."""

import asyncio
from collections.abc import Iterable
from typing import Final, NamedTuple

from piecework.protocol.attachments import unpack
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import PlaceBid, WithdrawBid
from piecework.protocol.limits import MAX_PAGE, SECOND
from piecework.protocol.queries import GetChanges, ListJobs, ListTasks
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Records
from piecework.worker.desk import Desk
from piecework.worker.failures import reason_for
from piecework.worker.plan import OpenTask, Pricer, is_async
from piecework.worker.stake import NO_ROOM, Stake
from piecework.worker.voice import log, printable

_MOST_BIDS: Final = 500


class _Seat(NamedTuple):
    task: int
    # Records from before this position do not show the bid yet.
    position: int


class _Auction:
    """A round of bidding, as last seen."""

    __slots__ = ("is_priced", "position", "price", "task")

    def __init__(self, task: Task, position: int, price: int | None) -> None:
        self.task, self.position, self.price, self.is_priced = task, position, price, price is not None

    def would_seat(self, address: str) -> bool:
        task = self.task
        if address in task.delivered or any(bid.worker == address for bid in task.bids):
            return False
        if not self.is_priced:
            return True
        most = task.ceiling if len(task.bids) < task.seats else max(bid.price for bid in task.bids) - 1
        return self.price is not None and self.price <= most


class Bidder:
    def __init__(self, desk: Desk, stake: Stake) -> None:
        self._desk = desk
        self._stake = stake
        bids = {kind: handler.bid for kind, handler in desk.plan.handlers.items() if handler.bid is not None}
        self._pricers = {kind: bid for kind, bid in bids.items() if callable(bid)}
        self._prices = {kind: desk.session.token.to_units(bid) for kind, bid in bids.items() if not callable(bid)}
        if 0 in self._prices.values():
            raise Refused("invalid", "a bid is above 0.")
        self.kinds = set(bids)
        self._auctions: dict[int, _Auction] = {}
        # By kind, those that may be worth a bid. Workers that all take the oldest first fill the same tasks' seats.
        self._candidates: dict[str, dict[int, _Auction]] = {kind: {} for kind in bids}
        # By job id, and the job id by task.
        self._seats: dict[int, _Seat] = {}
        self._seat_in: dict[int, int] = {}
        self._doubtful: set[int] = set()
        self._unwanted: set[int] = set()
        self._withdrawn: set[int] = set()
        self._placing = 0
        self._is_checking = self._is_pricing = False

    @property
    def seats(self) -> int:
        """The capacity that bids hold."""
        return len(self._seats) + self._placing

    def adopt(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._seat(job.id, _Seat(job.task, 0))
            self._doubtful.add(job.id)
            if job.kind not in self.kinds:
                self._unwanted.add(job.id)

    async def follow(self) -> None:
        connection, queue = self._desk.connection, self._desk.plan.queue
        after, before = connection.position, None
        pages: list[Records] = []
        while not pages or before is not None:
            listing = ListTasks(queue=queue, states=("accepting_bids",), before=before, limit=MAX_PAGE)
            pages.append(await connection.read(listing))
            before = pages[-1].next
        for page in reversed(pages):
            self._see(reversed(page.tasks), page.position)
        del pages
        while True:
            following = GetChanges(after, queue=queue, about="bids", wait_ms=connection.longest_wait_ms)
            changes = await connection.read(following)
            after = changes.through
            self._see(changes.tasks, changes.position)
            for id in changes.gone_tasks:
                self._end(id)

    def _see(self, tasks: Iterable[Task], position: int) -> None:
        for task in tasks:
            if task.state != "accepting_bids" or task.kind not in self.kinds:
                self._end(task.id)
                continue
            auction = self._auctions.get(task.id)
            if auction is None or auction.task.round != task.round:
                auction = self._auctions[task.id] = _Auction(task, position, self._prices.get(task.kind))
            auction.task, auction.position = task, position
            self._candidates[task.kind][task.id] = auction
            self._doubt_if_unseated(task.id)
        self._desk.changed()

    def _end(self, task: int) -> None:
        if auction := self._auctions.pop(task, None):
            self._candidates[auction.task.kind].pop(task, None)
        self._doubt_if_unseated(task)

    def _doubt_if_unseated(self, task: int) -> None:
        if (job := self._seat_in.get(task)) is None:
            return
        auction = self._auctions.get(task)
        if auction is None or (
            auction.position >= self._seats[job].position and all(bid.job != job for bid in auction.task.bids)
        ):
            self._doubtful.add(job)
            self._desk.changed()

    def _seat(self, job: int, seat: _Seat) -> None:
        if (earlier := self._seat_in.get(seat.task)) is not None:
            self._doubtful.add(earlier)
        self._seats[job], self._seat_in[seat.task] = seat, job

    def act(self, taken: int, active: int, *, may_bid: bool) -> None:
        """`taken` is the capacity, and `active` the market's slots, that jobs use besides the seats."""
        desk = self._desk
        if not desk.wants_work:
            self._unwanted = self._seats.keys() - self._withdrawn
        if (self._doubtful or self._unwanted) and not self._is_checking:
            self._is_checking = True
            desk.spawn(self._check())
        if not may_bid or self._placing or self._is_pricing or self._stake.must_wait:
            return
        if kinds := [kind for kind, candidates in self._candidates.items() if candidates]:
            # With a seat in thousands of tasks this is slow, and it can only add a kind that has no candidate.
            tasks = self._seat_in.keys() & self._auctions.keys() if len(kinds) < len(self.kinds) else ()
            seated = {self._auctions[task].task.kind for task in tasks}
            capacity = desk.pace.capacity({*kinds, *seated, *desk.pace.fresh_kinds()})
            room = min(capacity - taken - self.seats, self._stake.slots_left(active + self.seats), _MOST_BIDS)
            self._bid_on(self._choose(kinds, room), active)

    def _choose(self, kinds: list[str], room: int) -> list[_Auction]:
        chosen: list[_Auction] = []
        running_ms, address = self._desk.running_ms(), self._desk.session.address
        for kind in sorted(kinds, key=lambda kind: next(iter(self._candidates[kind]))):
            candidates, passed = self._candidates[kind], []
            for id, auction in candidates.items():
                if len(chosen) >= room:
                    break
                passed.append(id)
                if auction.task.due_ms >= running_ms and auction.would_seat(address) and not self._has_bid(auction):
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

    def _bid_on(self, auctions: list[_Auction], active: int) -> None:
        if not all(auction.is_priced for auction in auctions):
            self._is_pricing = True
            self._desk.spawn(self._price(auctions))
        elif auctions:
            self._placing = len(auctions)
            self._desk.spawn(self._place(auctions, active + self.seats))

    async def _price(self, auctions: list[_Auction]) -> None:
        unpriced = [auction for auction in auctions if not auction.is_priced]
        ids = tuple(auction.task.id for auction in unpriced)
        page = await self._desk.connection.read(ListTasks(ids=ids, include=("task_payloads",)))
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
        self._desk.changed()

    async def _ask(self, pricer: Pricer, task: Task, payload: bytes | None) -> int | None:
        token = self._desk.session.token
        try:
            value, most = payload and unpack(payload, task.payload_hash), token.to_decimal(task.ceiling)
            shown = OpenTask(task.id, task.kind, value, most, task.seats, task.timeout_ms / SECOND, task.creator)
            # On a thread, a slow function holds up the bidding but no deadline.
            price = await (pricer(shown) if is_async(pricer) else asyncio.to_thread(pricer, shown))
            return None if price is None else token.to_units(price) or None
        except Exception as error:
            log.warning("No bid on task %d: %s", task.id, printable(reason_for(error)))
            return None

    async def _place(self, auctions: list[_Auction], active: int) -> None:
        desk = self._desk
        bids = [PlaceBid(auction.task.id, auction.price or 0, desk.holders.name) for auction in auctions]
        try:
            receipt = await desk.connection.commit([*self._stake.make_room(active), *bids])
            outcomes = list(zip(auctions, receipt.outcomes[-len(bids) :], strict=True))
            for auction, outcome in outcomes:
                if outcome.code is None and outcome.job:
                    self._seat(outcome.job, _Seat(auction.task.id, receipt.committed_at or 0))
                    self._doubt_if_unseated(auction.task.id)
        finally:
            self._placing = 0
            desk.changed()
        if no_room := [(auction, outcome) for auction, outcome in outcomes if outcome.code in NO_ROOM]:
            self._reconsider([auction for auction, _ in no_room])
            await self._stake.refused(no_room[0][1], active - len(no_room))
            desk.changed()

    async def _check(self) -> None:
        """Withdraw what is unwanted, and ask the market what became of the seats that are in doubt."""
        desk = self._desk
        if unwanted := self._unwanted & self._seats.keys():
            self._withdrawn |= unwanted
            await desk.session.outbox.send_all([WithdrawBid(self._seats[job].task) for job in unwanted])
            self._doubtful |= unwanted
        self._unwanted -= self._withdrawn | (self._unwanted - self._seats.keys())
        self._doubtful &= self._seats.keys()
        if ids := tuple(sorted(self._doubtful)[:MAX_PAGE]):
            self._doubtful.difference_update(ids)
            page = await desk.connection.read(ListJobs(ids=ids, include=("task_payloads",)))
            standing = {job.id for job in page.jobs if job.state == "open" and job.holder in desk.holders.names}
            for job in set(ids) - standing:
                task = self._seats.pop(job).task
                self._withdrawn.discard(job)
                self._stake.freed()
                if self._seat_in.get(task) == job:
                    del self._seat_in[task]
            desk.take_any(desk.ours(page.jobs), page)
        self._is_checking = False
        desk.changed()
