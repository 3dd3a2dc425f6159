"""Claiming for a handler that waits for jobs of its own kind, as one that calls itself does."""

from time import monotonic

from piecework.protocol.instructions import ClaimJob
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.worker.capacity import Capacity
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.stake import NO_ROOM, Stake

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


def _may_have_posted(waiter: Job, job: Job) -> bool:
    # An earlier attempt may have posted it, under an idempotency key.
    is_new = job.created_ms >= waiter.claimed_ms or waiter.attempt > 1
    return job.kind == waiter.kind and job.id > waiter.id and is_new


class SubJobs:
    """Fills a lent slot with the account's newest job of a kind that ordinary claims leave out.

    Ordinary claims take the oldest, which would start every job of one level before any of the next. With the newest,
    only as many handlers wait as the jobs have levels.
    """

    def __init__(self, held: HeldJobs, capacity: Capacity, stake: Stake) -> None:
        self._held, self._capacity, self._stake = held, capacity, stake
        self.is_claiming = False
        self._tried: set[int] = set()
        self._waiters: set[int] = set()
        self._pause_s = self._next_at = 0.0

    def act(self) -> None:
        """Most handlers wait for jobs of other kinds, so it asks less and less often while it finds none."""
        if (waiters := {job.id for job in self._held.waiters}) != self._waiters:
            self._waiters, self._pause_s, self._next_at = waiters, 0.0, 0.0
        if not (self.is_claiming or self._stake.must_wait or monotonic() < self._next_at) and self._kinds_with_room():
            self.is_claiming = True
            self._held.background.start(self._claim())

    def _kinds_with_room(self) -> list[str]:
        capacity = self._capacity
        kinds = capacity.kinds_left_out() & {job.kind for job in self._held.waiters}
        return [kind for kind in kinds if capacity.room([], kind, may_borrow=True) > 0]

    async def _claim(self) -> None:
        held, found = self._held, list[Job]()
        for kind in self._kinds_with_room():
            own = ListJobs(queue=held.plan.queue, kind=kind, creator=held.connection.account, states=("open",))
            found += (await held.connection.read(own)).jobs
        kinds, now_ms = self._kinds_with_room(), held.connection.now_ms()
        wanted = {
            job.id: job
            for job in found
            if job.kind in kinds and not (job.task or job.waiting_for) and job.not_before <= now_ms
            if any(_may_have_posted(waiter, job) for waiter in held.waiters)
        }
        # Each is tried in turn, so that one that this worker may not take does not hide the others.
        self._tried = self._tried & wanted.keys() if wanted.keys() - self._tried else set()
        is_taken = bool(wanted) and await self._take(wanted[max(wanted.keys() - self._tried)])
        self._pause_s = 0 if is_taken else min(2 * self._pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self._next_at, self.is_claiming = monotonic() + self._pause_s, False
        held.changed()

    async def _take(self, job: Job) -> bool:
        held, active = self._held, self._capacity.active
        self._tried.add(job.id)
        claim = ClaimJob(job.id, holder=held.holders.name, heartbeats=held.promises_heartbeats, offers=held.plan.offers)
        self._capacity.add_claims(job.kind, 1)
        try:
            receipt = await held.connection.commit([*self._stake.make_room(active + 1), claim])
        finally:
            self._capacity.add_claims(job.kind, -1)
        held.take(held.ours(receipt.jobs), receipt)
        if (outcome := receipt.outcomes[-1]).code in NO_ROOM and outcome.code != "not_allowed":
            await self._stake.refused(outcome, active)
        return outcome.code is None
