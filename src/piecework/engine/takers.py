"""Who would take a job now or soon."""

from typing import Final

import msgspec
from msgspec.structs import replace

from piecework.engine.presence import Presence
from piecework.engine.waiting import WaitingClaims
from piecework.protocol.errors import Refused
from piecework.protocol.fields import Needs
from piecework.protocol.instructions import ClaimJob
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import CountTakers
from piecework.protocol.records import PastClaim, Worker
from piecework.protocol.replies import Takers
from piecework.rules.market import Market
from piecework.rules.matching import is_blocked, wanted_lately, wants
from piecework.rules.workers import may_work

_RECENT_MS: Final = 5 * SECOND

# A creator, a kind, a reward and needs.
_Wanted = tuple[str, str, int, Needs | None]


def count_takers(
    market: Market, waiting: WaitingClaims, presence: Presence, query: CountTakers, creator: str, now_ms: int
) -> Takers:
    """A worker that has paused this creator's jobs will soon take them again, so it is among the `workers`.

    Otherwise a few bad payloads, which only honest workers fail, would leave a liar with nobody to check it.
    """
    job = (creator, query.kind, query.reward, _needs(query))
    if (known := market.accounts.get(creator)) is not None and known.removed:
        return Takers(waiting=0)
    idle = [
        (claim, account)
        for _, claim, account in waiting.for_kind(query.queue, query.kind)
        if wants(_unpaused(claim), *job)
        and not is_blocked(market, creator, account)
        and not presence.has_gone_silent(account, claim, now_ms)
    ]
    idle_once = {account for _, account in idle}
    workers = [
        worker.address
        for worker in market.workers.values()
        if worker.queue == query.queue
        and may_work(market.queues[worker.queue], worker)
        and not is_blocked(market, creator, worker.address)
        and (worker.address in idle_once or _would_take(worker, presence, job, now_ms))
    ]
    return Takers(waiting=sum(wants(claim, *job) for claim, _ in idle), workers=sorted(workers))


def _unpaused(claim: ClaimJob) -> ClaimJob:
    return replace(claim, avoid_kinds=()) if claim.avoid_kinds else claim


def _would_take(worker: Worker, presence: Presence, job: _Wanted, now_ms: int) -> bool:
    if not (processes := presence.processes_of(worker)):
        return presence.may_be_busy_unheard(worker, job[1], now_ms)
    for process in processes:
        if process.heartbeat is not None and not process.is_online(now_ms):
            continue
        claims = [PastClaim(past.time_ms, _unpaused(past.claim)) for past in process.claims]
        if wanted_lately(claims, 0 if worker.active else now_ms - _RECENT_MS, *job):
            return True
        if worker.active and not process.claims and wants(process.as_claim(), *job):
            return True
    return False


def _needs(query: CountTakers) -> Needs | None:
    try:
        return msgspec.json.decode(query.needs, type=Needs) if query.needs else None
    except msgspec.DecodeError as error:
        raise Refused("invalid", f"needs is a JSON object of texts and numbers: {error}") from None
