"""Who would take a job now or soon. This is news: it is kept in memory, and starts empty after a restart."""

from typing import Final

from piecework.engine.waiting import WaitingClaims
from piecework.protocol.delta import worker_key
from piecework.protocol.instructions import ClaimJob
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import CountTakers
from piecework.protocol.records import PastClaim
from piecework.protocol.replies import Takers
from piecework.rules.market import Market
from piecework.rules.matching import is_blocked, wanted_lately, wants, with_claim
from piecework.rules.workers import may_work

_RECENT_MS: Final = 5 * SECOND
# A worker with several lists of kinds asks for them in turn, so its claims over this long all count as its latest.
_LATEST_MS: Final = 30 * SECOND


class RecentClaims:
    """The last few claims of each worker in each queue, whether or not they found a job."""

    def __init__(self, market: Market, waiting: WaitingClaims) -> None:
        self._market, self._waiting = market, waiting
        self._claims: dict[str, list[PastClaim]] = {}

    def note(self, signer: str, claim: ClaimJob) -> None:
        if claim.queue is not None and (key := worker_key(claim.queue, signer)) in self._market.workers:
            now_ms = self._market.now_ms
            self._claims[key] = with_claim(self._claims.get(key, []), PastClaim(now_ms, claim), now_ms - _LATEST_MS)

    def takers(self, query: CountTakers, creator: str, now_ms: int) -> Takers:
        market, job = self._market, (creator, query.kind, query.reward)
        waiting = [
            request.message.signer
            for request, claim in self._waiting.for_kind(query.queue, query.kind)
            if wants(claim, *job) and not is_blocked(market, creator, request.message.signer)
        ]
        idle, found = set(waiting), []
        for key, worker in market.workers.items():
            if worker.queue != query.queue or not may_work(market.queues[worker.queue], worker):
                continue
            if (claims := self._claims.get(key)) is None:
                would = worker.active > 0
            else:
                would = wanted_lately(claims, 0 if worker.active else now_ms - _RECENT_MS, *job)
            if (would or worker.address in idle) and not is_blocked(market, creator, worker.address):
                found.append(worker.address)
        return Takers(waiting=len(waiting), workers=sorted(found))
