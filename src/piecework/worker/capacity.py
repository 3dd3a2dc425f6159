"""How many more jobs and bids a worker may take. Nothing else works that out."""

from collections.abc import Collection

from piecework.protocol.limits import MAX_ACTIVE
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.plan import Plan


class Capacity:
    """Two limits bind a worker: what it can start soon, and the `max_active` that the market holds its key to.

    Held jobs count against both, and so do the two things that may turn into jobs: claims under way, and bids.
    """

    def __init__(self, plan: Plan, held: HeldJobs) -> None:
        self._held, self._prefetch = held, held.prefetch
        self._slots, self._max_active = plan.concurrency, plan.max_active or MAX_ACTIVE
        self._claiming = self._seats = 0

    def add_claims(self, jobs: int) -> None:
        """Count the jobs that a claim may bring, and with a negative number, its end.

        A claim that waits on the server is not counted, since it is taken back when its room goes to something else.
        """
        self._claiming += jobs

    def add_seats(self, seats: int) -> None:
        """Count bids that are being placed or that stand, and with a negative number, those that are over."""
        self._seats += seats

    @property
    def is_unused(self) -> bool:
        return not (self._held.count or self._seats)

    @property
    def active(self) -> int:
        """How much of the key's `max_active` this process may be using."""
        return self._taken + self._held.undelivered

    @property
    def _taken(self) -> int:
        return self._held.count + self._claiming + self._seats

    def room(self, kinds: Collection[str]) -> int:
        """How many more jobs fit if all are like the slowest of `kinds`. With no kinds, only free slots count."""
        # A backlog of results means that the market is the slower side, and more jobs would only lengthen it.
        soon = self._slots + self._prefetch.ahead(kinds) - self._taken - self._held.answers.unsent
        return min(0 if self._held.is_backed_up else soon, self._max_active - self.active)

    def is_too_large(self, claim_limit: int, kinds: Collection[str]) -> bool:
        """Whether to take back a waiting claim. Estimates wobble, so one for jobs ahead may be twice the room."""
        return claim_limit > self.room(kinds) * (2 if self._prefetch.ahead(kinds) else 1)

    def surplus(self) -> int:
        """How many held jobs will not start soon. Estimates wobble, so twice the jobs ahead are allowed."""
        return self._held.count - self._slots - 2 * self._prefetch.ahead(self._prefetch.measured_kinds())
