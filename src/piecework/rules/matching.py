"""Who may take which work. The book, claims by id, waiting claims and bids all ask here."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Final

from msgspec.structs import replace

from piecework.protocol.delta import relation_key
from piecework.protocol.errors import Code, Refused
from piecework.protocol.fields import Needs, Offers, meets
from piecework.protocol.instructions import ClaimJob, SetBlock
from piecework.protocol.keys import public_key
from piecework.protocol.limits import MAX_BLOCKED, MAX_INTEGER, SECOND
from piecework.protocol.records import Job, PastClaim, Queue, Task
from piecework.rules.guards import name_of, require_member
from piecework.rules.market import Market
from piecework.rules.workers import may_work

# For how long after a claim that took a job its worker counts as being at work.
AT_WORK_MS: Final = 10 * SECOND
_REMEMBERED_CLAIMS: Final = 8
REMEMBERED_KINDS: Final = 32


def _creator_and_kind(job: Job) -> tuple[str, str]:
    return job.creator, job.kind


def set_block(market: Market, creator: str, order: SetBlock) -> None:
    require_member(market, creator, even_removed=True)
    if not market.is_member(order.worker):
        raise Refused("not_found", f"{order.worker} is not a member, so nothing was changed. Check the address.")
    blocked = market.blocked.get(creator, ())
    if order.blocked == (order.worker in blocked):
        return
    if order.blocked and len(blocked) >= MAX_BLOCKED:
        raise Refused("at_capacity", f"{market.who(creator)} has blocked {MAX_BLOCKED:,} accounts. Unblock one first.")

    relation = market.relation(creator, order.worker)
    relation.blocked = order.blocked
    market.index_block(relation)
    if not order.blocked:
        market.admitted.add(order.worker)


@lru_cache(maxsize=256)
def checked_addresses(addresses: tuple[str, ...]) -> tuple[str, ...]:
    """Refuses a malformed one. The cache also lets the jobs of a batch share one tuple."""
    for address in addresses:
        public_key(address)
    return addresses


def is_blocked(market: Market, creator: str, worker: str) -> bool:
    return worker in market.blocked.get(creator, ())


def is_welcome(market: Market, work: Job | Task, worker: str) -> bool:
    """Whether the creator lets this account do this work."""
    is_named = work.workers is None or worker in work.workers
    return is_named and worker not in work.exclude and not is_blocked(market, work.creator, worker)


def require_match(market: Market, work: Job | Task, worker: str, offers: Offers | None) -> None:
    # Bidders take `not_allowed` to mean the whole queue, and would stop all work while such an auction lasts.
    code: Code = "conflict_of_interest" if isinstance(work, Task) else "not_allowed"
    if not is_welcome(market, work, worker):
        raise Refused(code, f"the creator of {name_of(work)} keeps it from {market.who(worker)}. Take other work.")
    if not meets(offers, work.needs):
        raise Refused(code, f"{name_of(work)} needs {work.needs}, which this machine does not offer. Take other work.")


def wants(claim: ClaimJob, creator: str, kind: str, reward: int, needs: Needs | None = None) -> bool:
    """Whether a claim asks for such a job."""
    return (
        _can_do(claim, kind, needs)
        and reward >= claim.min_reward
        and creator not in claim.avoid
        and (creator, kind) not in claim.avoid_kinds
    )


def _can_do(claim: ClaimJob, kind: str, needs: Needs | None) -> bool:
    return (claim.kinds is None or kind in claim.kinds) and (needs is None or meets(claim.offers, needs))


def with_claim(past: list[PastClaim], latest: PastClaim, since_ms: int) -> list[PastClaim]:
    """A worker's claims since a time, newest first, and only the latest for each list of kinds and offers."""
    same = latest.claim.kinds, latest.claim.offers
    kept = [one for one in past if one.time_ms >= since_ms and (one.claim.kinds, one.claim.offers) != same]
    return [latest, *kept[: _REMEMBERED_CLAIMS - 1]]


def wanted_lately(
    past: list[PastClaim], since_ms: int, creator: str, kind: str, reward: int, needs: Needs | None = None
) -> bool:
    """Whether a worker's latest claim for this kind and these needs was made since a time, and asks for such a job."""
    latest = next((one for one in past if _can_do(one.claim, kind, needs)), None)
    return latest is not None and latest.time_ms >= since_ms and wants(latest.claim, creator, kind, reward, needs)


def _room(market: Market, job: Job, worker: str) -> int:
    if job.newcomer_limit is None or job.creator == worker:
        return MAX_INTEGER
    relation = market.relations.get(relation_key(job.creator, worker))
    # Each completed job gives one back.
    return job.newcomer_limit - (relation.undecided - relation.completed if relation else 0)


def others_at_work(
    market: Market, queue: Queue, job: Job, tried: tuple[str, ...], *, or_busy: bool = False
) -> Iterator[str]:
    """The accounts, apart from `tried`, that are taking jobs with claims that would take `job`.

    With `or_busy`, also those that made such a claim longer ago and still hold a job.
    """
    lately_ms = market.due_in(-AT_WORK_MS)
    for key, other in market.activity.items():
        if other.queue != job.queue or other.address in tried or not other.claims:
            continue
        worker = market.workers[key]
        since_ms = 0 if or_busy and worker.active else lately_ms
        if (
            wanted_lately(other.claims, since_ms, job.creator, job.kind, job.reward, job.needs)
            and may_work(queue, worker)
            and is_welcome(market, job, other.address)
            and _room(market, job, other.address) > 0
        ):
            yield other.address


def others_could_take(market: Market, queue: Queue, job: Job, tried: tuple[str, ...]) -> bool:
    """Whether any account apart from `tried` has a stake in the queue and is welcome to the job."""
    return any(
        worker.queue == queue.name
        and worker.address not in tried
        and may_work(queue, worker)
        and is_welcome(market, job, worker.address)
        for worker in market.workers.values()
    )


class Claimant:
    """An account with one claim: says which open jobs it may take."""

    def __init__(self, market: Market, queue: Queue, address: str, claim: ClaimJob) -> None:
        self._market, self.queue, self.address, self.claim = market, queue, address, claim
        self.kinds = None if claim.kinds is None else set(claim.kinds)
        # For each creator, how many jobs with a `newcomer_limit` the book has given to this claim.
        self.limited_taken: dict[str, int] = {}

    def may_take(self, job: Job) -> bool:
        return is_welcome(self._market, job, self.address) and self._obstacle(job) is None

    def require(self, job: Job) -> None:
        require_match(self._market, job, self.address, self.claim.offers)
        if obstacle := self._obstacle(job):
            raise Refused(obstacle[0], f"job {job.id} {obstacle[1]}")

    def _obstacle(self, job: Job) -> tuple[Code, str] | None:
        if not wants(self.claim, job.creator, job.kind, job.reward, job.needs):
            return "not_allowed", "is one that this claim avoids."
        if self.room_for(job) <= 0:
            return "at_capacity", "limits how many results can await its creator. Wait until one is approved."
        if not (job.failed_by or job.released_by):
            return None
        if self.address == job.rejected_by:
            return "not_allowed", "was rejected by this account, which does not get it again."
        if self.address == job.delayed_for(self._market.now_ms):
            return "too_early", "is kept from this account for as long as it asked to wait."
        # An account that failed the job gives way to one that only released it, and both to one that has not had it.
        tried = job.failed_by if self.address in job.failed_by else job.failed_by + job.released_by
        if (
            self.address in tried
            and self.queue.terms.others_first
            and any(others_at_work(self._market, self.queue, job, tried))
        ):
            return "too_early", "came back from this account, and another that is at work comes first."
        return None

    def room_for(self, job: Job) -> int:
        """How many more jobs like this one its `newcomer_limit` allows."""
        if job.newcomer_limit is None:
            return MAX_INTEGER
        return _room(self._market, job, self.address) - self.limited_taken.get(job.creator, 0)

    def note_taken(self, jobs: list[Job]) -> None:
        """Remember what later claims need to know of this one. Call it before the queue has counted `jobs`."""
        market, queue = self._market, self.queue
        if queue.terms.fair_share:
            turn = queue.claims
            for (creator, kind), alike in groupby(jobs, _creator_and_kind):
                turn += len(list(alike))
                turns = market.activity_of(queue, creator).turns
                turns[kind] = turn
                if len(turns) > REMEMBERED_KINDS:
                    del turns[oldest := min(turns, key=turns.__getitem__)]
                    market.book.forget_turn(queue.name, oldest)
        if queue.terms.others_first:
            own, running_ms = market.activity_of(queue, self.address), market.due_in(0)
            wanted = replace(self.claim, limit=1, holder=None)
            own.claims = with_claim(own.claims, PastClaim(running_ms, wanted), running_ms - AT_WORK_MS)
