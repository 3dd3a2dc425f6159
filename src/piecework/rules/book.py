"""The book: the open jobs, best first. It is only an index, and is rebuilt from the jobs.

The order that it gives depends on the records alone, never on how it happens to hold them, so an audit and a market
that has restarted give the same.
"""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, heapreplace
from itertools import groupby
from typing import TYPE_CHECKING, Final

from piecework.protocol.delta import worker_key
from piecework.protocol.fields import Offers, meets
from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import LIVE, Activity, Job, Queue, Worker
from piecework.rules.dependents import Dependents
from piecework.rules.ranking import Front, Ranked, Ranking, front_of, step

if TYPE_CHECKING:
    from piecework.rules.matching import Claimant

_ID_MASK: Final = MAX_INTEGER
_REWARD_SHIFT: Final = 72
_SWEEP_SLACK: Final = 10_000
_REMEMBERED_MACHINES: Final = 256

# Needs or offers in a form that can be a key.
Traits = frozenset[tuple[str, str | float]]
# A queue, a named worker or None for anyone, a kind or None for any, and a machine's offers or None for no needs.
ScopeKey = tuple[str, str | None, str | None, Traits | None]


class Lane(Ranked):
    """Open jobs of which a worker may take all or none, so that a claim can pass over them in one step.

    `ranks` is a heap of integers that sort the jobs from best to worst. The rank of a job that has been taken or
    cancelled stays until it comes to the top.
    """

    __slots__ = (
        "delayed_for",
        "excluded",
        "failed_by",
        "key",
        "lowest_id",
        "needs",
        "owners",
        "place",
        "ranks",
        "rejected_by",
        "released_by",
    )

    def __init__(
        self, key: object, job: Job, named: str | None, owner: str, excluded: frozenset[str], delayed_for: str | None
    ) -> None:
        self.key, self.excluded, self.failed_by, self.released_by = key, excluded, job.failed_by, job.released_by
        self.place, self.needs, self.lowest_id = (job.queue, named, job.kind, owner), job.needs, MAX_INTEGER
        self.rejected_by, self.delayed_for = job.rejected_by, delayed_for
        self.ranks: list[int] = []
        # One in the scope of its kind and one in that of any kind. With needs, such a pair for each machine that fits.
        self.owners: list[_Owner] = []


def _place_of(j: Job) -> object:
    # Spelled out, since `attrgetter` takes over twice as long.
    return (
        j.queue,
        j.kind,
        j.creator,
        j.reward,
        j.priority,
        j.workers,
        j.exclude,
        j.newcomer_limit,
        j.failed_by,
        j.released_by,
        j.needs,
        j.rejected_by,
        j.delay,
    )


def _best_rank(lane: Lane) -> int:
    return lane.ranks[0]


class _Owner(Ranking[Lane]):
    """One creator's lanes in a scope. In a queue without fair shares, all lanes have the one owner ""."""

    __slots__ = ("address", "lowest_id", "scope")

    def __init__(self, scope: "_Scope", address: str) -> None:
        super().__init__()
        self.scope, self.address, self.lowest_id = scope, address, MAX_INTEGER

    def note_lane(self, lane: Lane) -> None:
        """Note a lane that is new here, or that has gained a better or an older job."""
        self.lowest_id = min(lane.lowest_id, self.lowest_id)
        self.note(lane.ranks[0], lane)
        # Nothing is lower than this key, and the next claim makes it exact.
        self.scope.note((), self)


class _Scope(Ranking[_Owner]):
    """The owners that have open jobs under a `ScopeKey`, in the order of their turns."""

    __slots__ = ("by_address", "key")

    def __init__(self, key: ScopeKey) -> None:
        super().__init__()
        self.key = key
        self.by_address: dict[str, _Owner] = {}


class Book:
    """Finds the best open jobs that a claim may take."""

    def __init__(
        self, jobs: dict[int, Job], queues: dict[str, Queue], workers: dict[str, Worker], activity: dict[str, Activity]
    ) -> None:
        self._jobs, self._queues, self._workers, self._activity = jobs, queues, workers, activity
        self._lanes: dict[object, Lane] = {}
        self._scopes: dict[ScopeKey, _Scope] = {}
        # The lanes with needs, and the offers of the machines that have claimed beside them, most recent last. Each
        # machine has scopes of its own, so its claims never see the lanes that it does not fit.
        self._with_needs: set[Lane] = set()
        self._machines: dict[Traits, Offers] = {}
        self._delayed: list[tuple[int, int]] = []
        self._abandoned = 0
        self.dependents = Dependents()
        # The lanes that gained a job since the engine last took this.
        self.fresh: set[Lane] = set()

    def offer(self, jobs: Iterable[Job], now_ms: int) -> None:
        for _, alike in groupby(jobs, _place_of):
            ids = []
            for job in alike:
                if job.not_before > now_ms:
                    heappush(self._delayed, (job.not_before, job.id))
                elif not job.waiting_for:
                    ids.append(job.id)
            if job.delay is not None and job.delayed_for(now_ms):
                # Afterwards they belong in a lane that the worker who asked for the wait may take from.
                for id in ids:
                    heappush(self._delayed, (job.delay.until_ms, id))
            # One integer sorts as (highest reward, highest priority, lowest id), in a third of a tuple's memory.
            worth = (job.reward << 8 | job.priority) << 64
            for named in (job.workers or (None,)) if ids else ():
                self._add(self._lane_for(job, named, job.delayed_for(now_ms)), ids, worth)
            if job.workers:
                # Whoever takes such a job leaves its rank in the lanes of the other named workers.
                self._abandoned += len(ids)

    def _lane_for(self, job: Job, named: str | None, delayed_for: str | None) -> Lane:
        # Only workers count, or a batch that excluded a new address in each job would have a lane for each.
        excluded = frozenset([one for one in job.exclude if worker_key(job.queue, one) in self._workers])
        # Whether a worker that failed a job has to leave it to others depends on who else could take it.
        came_back = job.failed_by or job.released_by
        retry = came_back and (
            job.failed_by,
            job.released_by,
            job.rejected_by,
            delayed_for,
            job.reward,
            job.workers,
            job.exclude,
        )
        needs = job.needs and frozenset(job.needs.items())
        key = (job.queue, job.kind, job.creator, named, excluded, job.newcomer_limit, retry, needs)
        lane = self._lanes.get(key)
        if lane is None:
            owner = job.creator if self._queues[job.queue].terms.fair_share else ""
            lane = self._lanes[key] = Lane(key, job, named, owner, excluded, delayed_for)
            if not needs:
                self._show(lane, None)
                return lane
            self._with_needs.add(lane)
            for machine, offers in self._machines.items():
                if meets(offers, job.needs):
                    self._show(lane, machine)
        return lane

    def _show(self, lane: Lane, machine: Traits | None) -> None:
        """Put a lane in the scopes of one machine, or in those that all have."""
        queue, named, kind, address = lane.place
        for key in (queue, named, kind, machine), (queue, named, None, machine):
            scope = self._scopes.get(key) or self._scopes.setdefault(key, _Scope(key))
            owner = scope.by_address.get(address) or scope.by_address.setdefault(address, _Owner(scope, address))
            lane.owners.append(owner)
            if lane.ranks:
                owner.note_lane(lane)

    def _machine(self, offers: Offers) -> Traits:
        """The key of a machine's scopes, which its first claim fills."""
        machine = frozenset(offers.items())
        if self._machines.pop(machine, None) is None:
            if len(self._machines) == _REMEMBERED_MACHINES:
                self._forget_machine(next(iter(self._machines)))
            for lane in self._with_needs:
                if meets(offers, lane.needs):
                    self._show(lane, machine)
        self._machines[machine] = offers
        return machine

    def _forget_machine(self, machine: Traits) -> None:
        del self._machines[machine]
        for lane in self._with_needs:
            for owner in [owner for owner in lane.owners if owner.scope.key[3] == machine]:
                lane.owners.remove(owner)
                self._leave(owner, lane)

    def _add(self, lane: Lane, ids: list[int], worth: int) -> None:
        ranks, lane.lowest_id = lane.ranks, min(lane.lowest_id, min(ids))
        best = ranks[0] if ranks else None
        for id in ids:
            heappush(ranks, id - worth)
        self.fresh.add(lane)
        for owner in lane.owners:
            if ranks[0] != best or lane.lowest_id < owner.lowest_id:
                owner.note_lane(lane)

    def _drop(self, lane: Lane) -> None:
        """Forget a lane, and leave no reference cycle, since the audit runs without the garbage collector."""
        if self._lanes.get(lane.key) is not lane:
            return
        del self._lanes[lane.key]
        for owner in lane.owners:
            self._leave(owner, lane)
        lane.owners.clear()
        self._with_needs.discard(lane)
        if not self._with_needs:
            self._machines.clear()

    def _leave(self, owner: _Owner, lane: Lane) -> None:
        scope = owner.scope
        owner.items.remove(lane)
        if not owner.items:
            scope.items.remove(owner)
            del scope.by_address[owner.address]
        if not scope.items:
            del self._scopes[scope.key]
            scope.heap = None

    def forget_turn(self, queue: str, kind: str) -> None:
        """Note that a creator's turn in this kind has left its activity, which moves it forward."""
        for machine in (None, *self._machines):
            if scope := self._scopes.get((queue, None, kind, machine)):
                scope.heap = None

    def abandon(self) -> None:
        """Note that an offered job was taken or cancelled by its id, which leaves its rank. Many cause a rebuild."""
        self._abandoned += 1

    def rebuild(self, now_ms: int) -> None:
        for lane in list(self._lanes.values()):
            self._drop(lane)
        self._delayed.clear()
        self.fresh.clear()
        self.dependents.clear()
        for job in self._jobs.values():
            if job.after and job.state in LIVE:
                self.dependents.add(job)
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
                and job.released_by == lane.released_by
                and (
                    not job.failed_by
                    or (job.rejected_by, job.delayed_for(now_ms)) == (lane.rejected_by, lane.delayed_for)
                )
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
        offers = claimant.claim.offers
        machines = (None, self._machine(offers)) if offers and self._with_needs else (None,)
        scopes = [
            scope
            for kind in ((None,) if claimant.kinds is None else claimant.kinds)
            for named in (None, claimant.address)
            for machine in machines
            if (scope := self._scopes.get((claimant.queue.name, named, kind, machine)))
        ]
        if len(scopes) == 1 and len(scopes[0].items) == 1:
            return self._by_rank(list(scopes[0].items), claimant, now_ms)
        return self._in_turns(scopes, claimant, now_ms)

    def _in_turns(self, scopes: list[_Scope], claimant: "Claimant", now_ms: int) -> Iterator[Job]:
        """Of owners that have had no turn, the one with the older job comes first."""
        front = front_of([*scopes], self._place_in_line)
        # The owners that have been looked at, by their next job. One joins when it could be ahead of the first.
        line: list[tuple[tuple[int, int, int], Job, Iterator[Job]]] = []
        seen: set[str] = set()
        turn = claimant.queue.claims
        while True:
            while front and (not line or front[0][0] <= line[0][0]):
                if front[0][0] > (-claimant.claim.min_reward, MAX_INTEGER):
                    front.clear()
                elif (address := step(front).address) not in seen:
                    seen.add(address)
                    owners = [scope.by_address[address] for scope in scopes if address in scope.by_address]
                    rest = self._by_rank([*owners], claimant, now_ms)
                    if (job := next(rest, None)) is not None:
                        last_turn = self._last_turn(job.queue, address, claimant.kinds)
                        heappush(line, ((-job.reward, last_turn, job.id), job, rest))
            if not line:
                return
            _, job, rest = line[0]
            yield job
            if len(line) == 1 and not front:
                yield from rest
                return
            turn += 1
            if (job := next(rest, None)) is None:
                heappop(line)
            else:
                heapreplace(line, ((-job.reward, turn, job.id), job, rest))

    def _place_in_line(self, owner: _Owner) -> tuple[int, int, int]:
        """No claim puts an owner's jobs in this scope further forward than this."""
        queue, named, kind, _ = owner.scope.key
        best_reward = (_ID_MASK - owner.tidied(_best_rank)[0][0]) >> _REWARD_SHIFT
        last_turn = 0 if named else self._last_turn(queue, owner.address, None if kind is None else {kind})
        return -best_reward, last_turn, owner.lowest_id

    def _last_turn(self, queue: str, creator: str, kinds: set[str] | None) -> int:
        """Only a claim's kinds count, so a creator's busy kind does not hold back one that other workers do."""
        activity = self._activity.get(worker_key(queue, creator))
        turns = activity.turns.items() if activity else ()
        return max([turn for kind, turn in turns if kinds is None or kind in kinds], default=0)

    def _by_rank(self, owners: list[Ranking[Lane]], claimant: "Claimant", now_ms: int) -> Iterator[Job]:
        front: Front[Lane] = front_of(owners, _best_rank)
        least, taken = claimant.claim.min_reward, claimant.limited_taken
        while front:
            lane = step(front)
            ranks, runner_up, room = lane.ranks, front[0][0] if front else MAX_INTEGER, 0
            while (job := self.best_in(lane, now_ms)) is not None:
                if ranks[0] > runner_up:
                    heappush(front, (ranks[0], lane, [], 0))
                    break
                if job.reward < least:
                    return
                if job.exclude and claimant.address in job.exclude and claimant.address not in lane.excluded:
                    # The worker registered after this job was offered, so offer it again, in another lane.
                    heappush(self._delayed, (now_ms, job.id))
                elif room or (room := claimant.room_for(job) if claimant.may_take(job) else 0):
                    yield job
                    if job.newcomer_limit:
                        room -= 1
                        taken[job.creator] = taken.get(job.creator, 0) + 1
                else:
                    break
                heappop(ranks)
