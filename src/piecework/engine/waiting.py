"""Claims that found no job and wait for one."""

from asyncio import TimerHandle
from collections import Counter
from typing import Final

from piecework.engine.requests import Request
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ClaimJob

MOST_PER_SIGNER: Final = 2048

Interest = tuple[str | None, str | None]


def _interests(claim: ClaimJob) -> set[Interest]:
    return {(claim.queue, None)} if claim.kinds is None else {(claim.queue, kind) for kind in claim.kinds}


class WaitingClaims:
    """Indexed by queue and kind, so that a new job wakes only workers that could take it, longest waiting first."""

    def __init__(self) -> None:
        self._waiting: dict[Request, tuple[ClaimJob, TimerHandle]] = {}
        self._by_interest: dict[Interest, dict[Request, ClaimJob]] = {}
        self._per_signer: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._waiting)

    def require_room(self, signer: str) -> None:
        if self._per_signer[signer] >= MOST_PER_SIGNER:
            raise Refused("busy", f"this key has {MOST_PER_SIGNER} claims waiting already.")

    def add(self, request: Request, claim: ClaimJob, timer: TimerHandle) -> None:
        self._waiting[request] = (claim, timer)
        self._per_signer[request.message.signer] += 1
        for interest in _interests(claim):
            self._by_interest.setdefault(interest, {})[request] = claim

    def remove(self, request: Request) -> bool:
        """Whether it was waiting."""
        if request not in self._waiting:
            return False
        claim, timer = self._waiting.pop(request)
        timer.cancel()
        self._per_signer[request.message.signer] -= 1
        for interest in _interests(claim):
            del self._by_interest[interest][request]
            if not self._by_interest[interest]:
                del self._by_interest[interest]
        return True

    def wanting(self, queue: str, kind: str, reward: int) -> list[Request]:
        return [
            request
            for interest in ((queue, kind), (queue, None))
            for request, claim in self._by_interest.get(interest, {}).items()
            if claim.min_reward <= reward
        ]

    def count(self, queue: str, kind: str, reward: int) -> int:
        return len(self.wanting(queue, kind, reward))
