"""Jobs that come after others: when they can be claimed, and how they end if one of those fails."""

from collections.abc import Callable
from typing import Final

from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_DEPENDENTS
from piecework.protocol.records import Job, JobState, Queue
from piecework.rules.guards import require_creator, require_standalone
from piecework.rules.market import Market

# About how many links between jobs one instruction follows. The crank cancels the jobs that it leaves.
_MOST_LINKS: Final = 1000


def count_awaited(market: Market, creator: str, after: tuple[int, ...], find: Callable[[int], Job]) -> int:
    """How many of these jobs are not completed. Refuses unless a new job may come after them."""
    awaited, grant = 0, market.acting
    for earlier in map(find, dict.fromkeys(after)):
        require_creator(market, earlier, creator)
        require_standalone(earlier)
        # Whoever takes the new job reads their results, which would let a key pass on what it may not see itself.
        if grant is not None and earlier.posted_by != grant.key and {"read", "review"}.isdisjoint(grant.can):
            raise Refused("not_allowed", f"this key did not post job {earlier.id}, and may not read its result.")
        if earlier.state in ("expired", "cancelled"):
            raise Refused("wrong_state", f"job {earlier.id} is {earlier.state}, so nothing can come after it.")
        if len(market.book.dependents.get(earlier.id, ())) >= MAX_DEPENDENTS:
            raise Refused("at_capacity", f"{MAX_DEPENDENTS:,} jobs come after job {earlier.id}. Let some finish first.")
        awaited += earlier.state != "completed"
    return awaited


def require_unneeded(market: Market, job: Job) -> None:
    if later := market.book.dependents.get(job.id):
        raise Refused("wrong_state", f"job {min(later)} comes after job {job.id}. Let it finish, or cancel it, first.")


def note_completed(market: Market, jobs: list[Job]) -> None:
    dependents = market.book.dependents
    for job in jobs:
        dependents.remove(job)
        for later in map(market.jobs.__getitem__, dependents.get(job.id, ())):
            later.waiting_for -= 1
            market.rewrite(later)
            if not later.waiting_for:
                later.not_before = max(later.not_before, market.now_ms)
                market.book.offer([later], market.now_ms)


def end_unfinished(market: Market, queue: Queue, job: Job, state: JobState) -> None:
    """End a job that has been refunded, and cancel what comes after it."""
    market.move_job(queue, job, state)
    dependents = market.book.dependents
    if not dependents:
        return
    dependents.remove(job)
    doomed = _doom_dependents(market, job)
    links = len(doomed)
    while doomed and links <= _MOST_LINKS:
        later = doomed.pop()
        later_queue = market.queue(later.queue)
        market.refund("cancelled", later_queue, later, later.reward)
        market.move_job(later_queue, later, "cancelled")
        dependents.remove(later)
        doomed += _doom_dependents(market, later)
        links += len(later.after) + len(dependents.get(later.id, ()))


def _doom_dependents(market: Market, failed: Job) -> list[Job]:
    """Mark the jobs that wait for `failed` as due to be ended, and return them with the oldest last."""
    waiting = map(market.jobs.__getitem__, sorted(market.book.dependents.get(failed.id, ()), reverse=True))
    doomed = [job for job in waiting if not job.failed_after]
    for job in doomed:
        job.failed_after, job.due_ms = failed.id, market.due_in(0)
        market.rewrite(job)
    return doomed
