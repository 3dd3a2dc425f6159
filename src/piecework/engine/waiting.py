"""Claims that found no job and wait for one."""

from asyncio import TimerHandle
from collections.abc import Iterator
from typing import Final

from piecework.engine.requests import Request
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ClaimJob
from piecework.rules.book import Lane
from piecework.rules.market import Market
from piecework.rules.matching import Claimant

MOST_PER_SIGNER: Final = 2048

Interest = tuple[str | None, str | None]


def _interests(claim: ClaimJob) -> set[Interest]:
    return {(claim.queue, None)} if claim.kinds is None else {(claim.queue, kind) for kind in claim.kinds}


class WaitingClaims:
    """Indexed by queue and kind, so that a new job wakes only workers that could take it, longest waiting first."""

    def __init__(self) -> None:
        self._waiting: dict[Request, tuple[ClaimJob, TimerHandle]] = {}
        self._by_interest: dict[Interest, dict[Request, ClaimJob]] = {}
        self._by_signer: dict[str, dict[Request, ClaimJob]] = {}
        self._to_try_again: list[tuple[Request, ClaimJob]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def require_room(self, signer: str) -> None:
        if len(self._by_signer.get(signer, ())) >= MOST_PER_SIGNER:
            raise Refused("busy", f"this key has {MOST_PER_SIGNER} claims waiting already.")

    def add(self, request: Request, claim: ClaimJob, timer: TimerHandle) -> None:
        self._waiting[request] = (claim, timer)
        self._by_signer.setdefault(request.message.signer, {})[request] = claim
        for interest in _interests(claim):
            self._by_interest.setdefault(interest, {})[request] = claim

    def remove(self, request: Request) -> bool:
        """Whether it was waiting."""
        if request not in self._waiting:
            return False
        claim, timer = self._waiting.pop(request)
        timer.cancel()
        del self._by_signer[request.message.signer][request]
        for interest in _interests(claim):
            del self._by_interest[interest][request]
            if not self._by_interest[interest]:
                del self._by_interest[interest]
        return True

    def for_kind(self, queue: str, kind: str) -> list[tuple[Request, ClaimJob]]:
        interests = self._by_interest
        return [*interests.get((queue, kind), {}).items(), *interests.get((queue, None), {}).items()]

    def try_again(self, signer: str, holder: str) -> None:
        """Note that this holder's claims may have been passed over."""
        self._to_try_again += [one for one in self._by_signer.get(signer, {}).items() if one[1].holder == holder]

    def to_try(self, market: Market) -> Iterator[tuple[Request, ClaimJob]]:
        """The claims that may now find a job. Apply each before asking for the next."""
        lanes, admitted = market.take_openings()
        while self._to_try_again:
            if (again := self._to_try_again.pop())[0] in self._waiting:
                yield again
        if not self._waiting or not (lanes or admitted):
            return
        # Accounts that have failed or released one of these jobs come last, since a claim takes all that it can.
        failed = {address for lane in lanes for address in lane.failed_by + lane.released_by}
        for have_failed in (False, True) if failed else (False,):
            for lane in lanes:
                yield from self._takers_of(market, lane, failed, have_failed=have_failed)
        for address in admitted:
            yield from list(self._by_signer.get(address, {}).items())

    def _takers_of(
        self, market: Market, lane: Lane, failed: set[str], *, have_failed: bool
    ) -> Iterator[tuple[Request, ClaimJob]]:
        job = market.book.best_in(lane, market.now_ms)
        for request, claim in self.for_kind(job.queue, job.kind) if job else ():
            signer = request.message.signer
            if job is None:
                return
            if (signer in failed) != have_failed or job.reward < claim.min_reward:
                continue
            if Claimant(market, market.queues[job.queue], signer, claim).may_take(job):
                yield request, claim
                job = market.book.best_in(lane, market.now_ms)
