"""Claims that found no job and wait for one."""

from asyncio import TimerHandle
from collections.abc import Iterator
from typing import Final, NamedTuple

from piecework.engine.requests import Request
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ClaimJob
from piecework.rules.book import Lane
from piecework.rules.market import Market
from piecework.rules.matching import Claimant

MOST_PER_SIGNER: Final = 2048

Interest = tuple[str | None, str | None]


class Waiter(NamedTuple):
    """`account` is the one that the claim's key acted for when it began to wait."""

    request: Request
    claim: ClaimJob
    account: str


def _interests(claim: ClaimJob) -> set[Interest]:
    return {(claim.queue, None)} if claim.kinds is None else {(claim.queue, kind) for kind in claim.kinds}


class WaitingClaims:
    """Indexed by queue and kind, so that a new job wakes only workers that could take it, longest waiting first."""

    def __init__(self) -> None:
        self._waiting: dict[Request, tuple[Waiter, TimerHandle]] = {}
        self._by_interest: dict[Interest, dict[Request, Waiter]] = {}
        self._by_account: dict[str, dict[Request, Waiter]] = {}
        self._to_try_again: list[Waiter] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def require_room(self, account: str) -> None:
        if len(self._by_account.get(account, ())) >= MOST_PER_SIGNER:
            raise Refused("busy", f"this account has {MOST_PER_SIGNER} claims waiting already.")

    def add(self, waiter: Waiter, timer: TimerHandle) -> None:
        self._waiting[waiter.request] = (waiter, timer)
        self._by_account.setdefault(waiter.account, {})[waiter.request] = waiter
        for interest in _interests(waiter.claim):
            self._by_interest.setdefault(interest, {})[waiter.request] = waiter

    def remove(self, request: Request) -> bool:
        """Whether it was waiting."""
        if request not in self._waiting:
            return False
        waiter, timer = self._waiting.pop(request)
        timer.cancel()
        del self._by_account[waiter.account][request]
        for interest in _interests(waiter.claim):
            del self._by_interest[interest][request]
            if not self._by_interest[interest]:
                del self._by_interest[interest]
        return True

    def for_kind(self, queue: str, kind: str) -> list[Waiter]:
        interests = self._by_interest
        return [*interests.get((queue, kind), {}).values(), *interests.get((queue, None), {}).values()]

    def try_again(self, account: str, holder: str) -> None:
        """Note that this holder's claims may have been passed over."""
        self._to_try_again += [one for one in self._by_account.get(account, {}).values() if one.claim.holder == holder]

    def to_try(self, market: Market) -> Iterator[Waiter]:
        """The claims that may now find a job, or be refused. Apply each before asking for the next."""
        lanes, admitted = market.take_openings()
        while self._to_try_again:
            if (again := self._to_try_again.pop()).request in self._waiting:
                yield again
        if not self._waiting or not (lanes or admitted):
            return
        # Accounts that have failed or released one of these jobs come last, since a claim takes all that it can.
        failed = {address for lane in lanes for address in lane.failed_by + lane.released_by}
        for have_failed in (False, True) if failed else (False,):
            for lane in lanes:
                yield from self._takers_of(market, lane, failed, have_failed=have_failed)
        for address in admitted:
            yield from list(self._by_account.get(address, {}).values())

    def _takers_of(self, market: Market, lane: Lane, failed: set[str], *, have_failed: bool) -> Iterator[Waiter]:
        job = market.book.best_in(lane, market.now_ms)
        for waiter in self.for_kind(job.queue, job.kind) if job else ():
            if job is None:
                return
            if (waiter.account in failed) != have_failed or job.reward < waiter.claim.min_reward:
                continue
            if Claimant(market, market.queues[job.queue], waiter.account, waiter.claim).may_take(job):
                yield waiter
                job = market.book.best_in(lane, market.now_ms)
