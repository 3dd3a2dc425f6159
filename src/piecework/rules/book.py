"""The book: the open jobs, best first. It is only an index, and is rebuilt from the jobs.

The order that it gives depends on the records alone, never on how it happens to hold them, so an audit and a market
that has restarted give the same.
"""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Final

from piecework.protocol.delta import worker_key
from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job, Queue, Worker

if TYPE_CHECKING:
    from piecework.rules.matching import Claimant

_ID_MASK: Final = MAX_INTEGER
_SWEEP_SLACK: Final = 10_000

_place_of = attrgetter(
    "queue", "kind", "creator", "reward", "priority", "workers", "exclude", "newcomer_limit", "failed_by"
)

# A queue, a named worker or None for anyone, and a kind or None for any.
Scope = tuple[str, str | None, str | None]


class Lane:
    """Open jobs of which a worker may take all or none, so that a claim can pass over them in one step.

    `ranks` is a heap of integers that sort the jobs from best to worst. The rank of a job that has been taken or
    cancelled stays until it comes to the top.
    """

    __slots__ = ("excluded", "failed_by", "key", "owner", "ranks", "scopes")

    def __init__(self, key: object, job: Job, named: str | None, excluded: frozenset[str], owner: str) -> None:
        self.key, self.excluded, self.failed_by, self.owner = key, excluded, job.failed_by, owner
        self.scopes: tuple[Scope, Scope] = (job.queue, named, job.kind), (job.queue, named, None)
        self.ranks: list[int] = []

    def __lt__(self, other: "Lane") -> bool:
        # Heaps compare lanes only when their ranks are equal, and then either may come first.
        return False


class _LaneHeap:
    """Lanes, best first. Each is in `tops` with a rank that is at least as good as its best, maybe more than once."""

    __slots__ = ("lanes", "tops")

    def __init__(self) -> None:
        self.lanes: set[Lane] = set()
        self.tops: list[tuple[int, Lane]] = []

    def note(self, lane: Lane) -> None:
        self.lanes.add(lane)
        heappush(self.tops, (lane.ranks[0], lane))
        self.tidy()

    def tidy(self) -> None:
        """Make the first rank exact, and keep the entries that are out of date from piling up."""
        tops = self.tops
        if len(tops) > 2 * len(self.lanes):
            self.tops = tops = [(lane.ranks[0], lane) for lane in self.lanes]
            heapify(tops)
        while True:
            rank, lane = tops[0]
            if not lane.ranks:
                heappop(tops)
            elif lane.ranks[0] > rank:
                heapreplace(tops, (lane.ranks[0], lane))
            else:
                return


class Book:
    """Finds the best open jobs that a claim may take."""

    def __init__(self, jobs: dict[int, Job], queues: dict[str, Queue], workers: dict[str, Worker]) -> None:
        self._jobs, self._queues, self._workers = jobs, queues, workers
        self._lanes: dict[object, Lane] = {}
        # In each scope, the lanes by owner. That is their creator in a queue with fair shares, and otherwise "".
        self._scopes: dict[Scope, dict[str, _LaneHeap]] = {}
        self._delayed: list[tuple[int, int]] = []
        self._abandoned = 0
        # The lanes that gained a job since the engine last took this.
        self.fresh: set[Lane] = set()

    def offer(self, jobs: Iterable[Job], now_ms: int) -> None:
        for _, alike in groupby(jobs, _place_of):
            ids = []
            for job in alike:
                if job.not_before > now_ms:
                    heappush(self._delayed, (job.not_before, job.id))
                else:
                    ids.append(job.id)
            # One integer sorts as (highest reward, highest priority, lowest id), in a third of a tuple's memory.
            worth = (job.reward << 8 | job.priority) << 64
            for named in job.workers or (None,) if ids else ():
                self._add(self._lane_for(job, named), [id - worth for id in ids])
            if job.workers:
                # Whoever takes such a job leaves its rank in the lanes of the other named workers.
                self._abandoned += len(ids)

    def _lane_for(self, job: Job, named: str | None) -> Lane:
        # Only workers count, or a batch that excluded a new address in each job would have a lane for each.
        excluded = frozenset([one for one in job.exclude if worker_key(job.queue, one) in self._workers])
        # Whether a worker that failed a job has to leave it to others depends on who else could take it.
        retry = job.failed_by and (job.failed_by, job.reward, job.workers, job.exclude)
        key = (job.queue, job.kind, job.creator, named, excluded, job.newcomer_limit, retry)
        lane = self._lanes.get(key)
        if lane is None:
            owner = job.creator if self._queues[job.queue].terms.fair_share else ""
            lane = self._lanes[key] = Lane(key, job, named, excluded, owner)
        return lane

    def _add(self, lane: Lane, ranks: list[int]) -> None:
        heap = lane.ranks
        best = heap[0] if heap else None
        for rank in ranks:
            heappush(heap, rank)
        self.fresh.add(lane)
        for scope in lane.scopes if heap[0] != best else ():
            owners = self._scopes.setdefault(scope, {})
            if lane.owner not in owners:
                owners[lane.owner] = _LaneHeap()
            owners[lane.owner].note(lane)

    def _drop(self, lane: Lane) -> None:
        """Forget a lane that is empty."""
        if self._lanes.get(lane.key) is not lane:
            return
        del self._lanes[lane.key]
        for scope in lane.scopes:
            owners = self._scopes[scope]
            owners[lane.owner].lanes.remove(lane)
            if not owners[lane.owner].lanes:
                del owners[lane.owner]
            if not owners:
                del self._scopes[scope]

    def abandon(self) -> None:
        """Note that an offered job was taken or cancelled by its id, which leaves its rank. Many cause a rebuild."""
        self._abandoned += 1

    def rebuild(self, now_ms: int) -> None:
        for index in (self._lanes, self._scopes, self._delayed, self.fresh):
            index.clear()
        self.offer((job for job in self._jobs.values() if job.state == "open" and not job.task), now_ms)
        self._abandoned = 0

    @property
    def next_release_ms(self) -> int | None:
        return self._delayed[0][0] if self._delayed else None

    def release(self, now_ms: int) -> None:
        """Offer the delayed jobs whose time has come."""
        if self._abandoned > len(self._jobs) + _SWEEP_SLACK:
            self.rebuild(now_ms)
        due = []
        while self._delayed and self._delayed[0][0] <= now_ms:
            job = self._jobs.get(heappop(self._delayed)[1])
            if job is not None and job.state == "open":
                due.append(job)
        if due:
            self.offer(due, now_ms)

    def best_in(self, lane: Lane, now_ms: int) -> Job | None:
        ranks = lane.ranks
        while ranks:
            job = self._jobs.get(ranks[0] & _ID_MASK)
            # A job that has been open before may have left a rank behind, here or in another lane.
            if (
                job is not None
                and job.worker is None
                and job.state == "open"
                and job.not_before <= now_ms
                and job.failed_by == lane.failed_by
            ):
                return job
            heappop(ranks)
        self._drop(lane)
        return None

    def best_first(self, claimant: "Claimant", now_ms: int) -> Iterator[Job]:
        """The jobs that a claim may take. Give each its worker before asking for the next.

        The highest reward comes first. At equal reward, the owner whose last turn was longest ago does.
        """
        self.release(now_ms)
        by_owner: dict[str, list[_LaneHeap]] = {}
        for kind in (None,) if claimant.kinds is None else claimant.kinds:
            for named in (None, claimant.address):
                for owner, lanes in self._scopes.get((claimant.queue.name, named, kind), {}).items():
                    by_owner.setdefault(owner, []).append(lanes)
        offers = [self._by_rank(heaps, claimant, now_ms) for heaps in by_owner.values()]
        return offers[0] if len(offers) == 1 else _in_turns(offers, claimant)

    def _by_rank(self, heaps: list[_LaneHeap], claimant: "Claimant", now_ms: int) -> Iterator[Job]:
        # The lanes that are passed over have to stay for other claims, so the shared heaps are walked and not popped.
        # An entry has a rank, a lane, and the heap and position that it was found at, whose children follow it.
        front: list[tuple[int, Lane, list[tuple[int, Lane]], int]] = []
        for lanes in heaps:
            lanes.tidy()
            heappush(front, (*lanes.tops[0], lanes.tops, 0))
        least = claimant.claim.min_reward
        while front:
            _, lane, tops, at = heappop(front)
            for child in range(2 * at + 1, min(2 * at + 3, len(tops))):
                heappush(front, (*tops[child], tops, child))
            ranks, runner_up, is_open = lane.ranks, front[0][0] if front else MAX_INTEGER, False
            while (job := self.best_in(lane, now_ms)) is not None:
                if ranks[0] > runner_up:
                    heappush(front, (ranks[0], lane, [], 0))
                    break
                if job.reward < least:
                    return
                if job.exclude and claimant.address in job.exclude and claimant.address not in lane.excluded:
                    # The worker registered after this job was offered, so offer it again, in another lane.
                    heappush(self._delayed, (now_ms, job.id))
                elif is_open or (is_open := claimant.may_take(job)):
                    yield job
                    if job.newcomer_limit:
                        is_open = claimant.use_room(job)
                else:
                    break
                heappop(ranks)


def _in_turns(offers: list[Iterator[Job]], claimant: "Claimant") -> Iterator[Job]:
    """Merge the jobs of several creators. Of those that have had no turn, the one with the older job comes first."""
    line = [
        (-job.reward, claimant.last_turn_of(job.creator), job.id, job, rest)
        for rest in offers
        if (job := next(rest, None)) is not None
    ]
    heapify(line)
    turn = claimant.queue.claims
    while line:
        _, _, _, job, rest = line[0]
        yield job
        turn += 1
        if (job := next(rest, None)) is None:
            heappop(line)
        else:
            heapreplace(line, (-job.reward, turn, job.id, job, rest))
