"""How many more jobs and bids a worker may take. Nothing else works that out."""

from collections import Counter
from collections.abc import Collection

from piecework.protocol.limits import MAX_ACTIVE
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.plan import Plan


class Capacity:
    """Three limits bind a worker: what it can start soon, its handlers' rates, and its account's `max_active`.

    Held jobs count against all, and so do the two things that may turn into jobs: claims under way, and bids.
    What it can start soon is counted in calls of a handler, since a whole batch takes one slot.
    """

    def __init__(self, plan: Plan, held: HeldJobs) -> None:
        self._held, self._prefetch = held, held.prefetch
        self._slots, self._max_active = plan.concurrency, plan.max_active or MAX_ACTIVE
        self._claiming = self._claiming_calls = self._seats = 0
        self.is_draining = False

    def add_claims(self, kind: str, jobs: int) -> None:
        """Count the jobs like `kind` that a claim may bring, and with a negative number, its end.

        A claim that waits on the server is not counted, since it is taken back when its room goes to something else.
        """
        calls = self._held.batches.calls_for(kind, abs(jobs))
        self._claiming += jobs
        self._claiming_calls += calls if jobs > 0 else -calls
        self._promise(kind, jobs)

    def add_seat(self, kind: str, step: int) -> None:
        """Count a bid that is being placed or that stands (1), or one that is over (-1)."""
        self._seats += step
        self._promise(kind, step)

    def _promise(self, kind: str, jobs: int) -> None:
        if rate := self._held.rates.get(kind):
            rate.promised += jobs

    @property
    def is_unused(self) -> bool:
        return not (self._held.count or self._seats)

    @property
    def active(self) -> int:
        """How much of the account's `max_active` this process may be using."""
        return self._held.count + self._claiming + self._seats + self._held.undelivered

    @property
    def _held_calls(self) -> int:
        return self._held.count - self._held.batches.sharing(self._held.ready)

    def kinds_left_out(self) -> set[str]:
        """A kind whose handler waits for jobs gets no more than the ordinary slots, and none that is lent.

        More of its jobs would only wait too, until the stake is used up and nothing can run the jobs they wait for.
        """
        held = self._held
        if not held.kinds_that_wait:
            return set()
        counts = Counter(job.kind for job in (*held.running(), *held.waiting()))
        left_out = {kind for kind in held.kinds_that_wait if held.batches.calls_for(kind, counts[kind]) >= self._slots}
        if self.is_draining or self._held_calls + self._seats >= self._slots:
            left_out |= {job.kind for job in held.waiters}
        return left_out

    def room(self, kinds: Collection[str], like: str | None = None, *, may_borrow: bool = False) -> int:
        """How many more jobs fit if all are as slow as the slowest of `kinds`. With no kinds, only free slots count.

        They have the batch size and the rate of the kind `like`. With `may_borrow`, slots whose handlers wait are free.
        """
        held = self._held
        slots = self._slots + len(held.waiters) * may_borrow
        calls = slots + self._prefetch.ahead(kinds) - self._held_calls - self._claiming_calls - self._seats
        # A backlog of results means that the market is the slower side, and more jobs would only lengthen it.
        soon = 0 if held.is_backed_up else (calls - held.answers.unsent) * held.batches.sizes.get(like or "", 1)
        return min(soon, self._max_active - self.active, self.within_rate(like))

    def within_rate(self, kind: str | None) -> int:
        """How many more jobs of this kind its rate lets start now."""
        if (rate := self._held.rates.get(kind or "")) is None:
            return MAX_ACTIVE
        return rate.free() - rate.promised - sum(job.kind == kind for job in self._held.waiting())

    def is_too_large(self, claim_limit: int, room: int, kinds: Collection[str], like: str) -> bool:
        """Whether to take back a waiting claim. Estimates wobble, so one for jobs ahead may be twice the room."""
        return claim_limit > min(room * (2 if self._prefetch.ahead(kinds) else 1), self.within_rate(like))

    def surplus(self) -> int:
        """How many held calls will not start soon. Estimates wobble, so twice the calls ahead are allowed."""
        slots = self._slots + len(self._held.waiters)
        return self._held_calls - slots - 2 * self._prefetch.ahead(self._prefetch.measured_kinds())
