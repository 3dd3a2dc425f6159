"""Taking jobs back from holders that promised heartbeats and have stopped sending them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final

from piecework.engine.access import is_cut_off
from piecework.protocol.http import BUSY_HEARTBEAT_MS, OFFLINE_MS
from piecework.protocol.instructions import Instruction, ReclaimSilent, ReleaseJob
from piecework.protocol.limits import MAX_INSTRUCTIONS, SECOND
from piecework.protocol.records import Job
from piecework.rules.market import Market

# However short a job's `heartbeat_ms`, a worker that beats as often as it should has to be safe.
SHORTEST_SILENCE_MS: Final = 2 * BUSY_HEARTBEAT_MS + SECOND
_CHECK_EVERY_MS: Final = 250


def claim_number(job: Job) -> Hashable:
    """Differs between any two claims of a job. The attempt alone does not, since a release uses no retry."""
    return job.retry_count, len(job.released_by)


@dataclass(slots=True)
class _Claim:
    number: Hashable
    # None if the claim is older than this writer, which then cannot know.
    is_started: bool | None


@dataclass(slots=True)
class _Holder:
    heard_ms: int
    check_ms: int
    claims: dict[int, _Claim] = field(default_factory=dict)
    # The key that it was last heard with.
    key: str | None = None


class Silence:
    """Knows when each holder of a job was last heard, and which of its jobs it has started.

    A job comes here only once it has been held for a moment, so quick jobs cost nothing, and a holder is forgotten
    with its last job. Times are on a clock that leaves out the market's outages and stalls.
    """

    def __init__(self, market: Market) -> None:
        self._market = market
        self._holders: dict[tuple[str | None, str | None], _Holder] = {}
        self._inherited = [job for job in market.jobs.values() if job.heartbeats]
        self._now_ms = self._check_ms = 0

    def advance(self, listening_ms: int, comeback_ms: int) -> None:
        """Call this in each step. The holders from before a restart get `comeback_ms` in which to reconnect."""
        self._now_ms = listening_ms
        while self._inherited:
            job = self._inherited.pop()
            if job.state == "claimed":
                self.watch(job).is_started = None
                self._holders[job.worker, job.holder].heard_ms = listening_ms + comeback_ms

    def watch(self, job: Job) -> _Claim:
        """Begin to expect heartbeats for a claimed job, unless that is so already."""
        key, number = (job.worker, job.holder), claim_number(job)
        holder = self._holders.get(key) or self._holders.setdefault(key, _Holder(self._now_ms, self._now_ms))
        claim = holder.claims.get(job.id)
        if claim is None or claim.number != number:
            claim = holder.claims[job.id] = _Claim(number, False)
        return claim

    def hear(self, address: str, name: str | None, key: str) -> None:
        if holder := self._holders.get((address, name)):
            holder.heard_ms, holder.key = self._now_ms, key

    def at_deadline(self, job: Job) -> Instruction | None:
        """The release of a job whose deadline has passed, if its holder never started it or has been cut off."""
        if not (job.heartbeats and job.state == "claimed"):
            return None
        is_at_fault = self.watch(job).is_started and not is_cut_off(
            self._market, self._holders[job.worker, job.holder].key
        )
        return None if is_at_fault else ReleaseJob(job.id)

    def take(self) -> list[Instruction]:
        """Up to one transaction of what is due."""
        due: list[Instruction] = []
        # The clock steps back after an outage.
        if abs(self._now_ms - self._check_ms) < _CHECK_EVERY_MS:
            return due
        self._check_ms = self._now_ms
        for key, holder in list(self._holders.items()):
            if holder.check_ms <= self._now_ms and len(due) < MAX_INSTRUCTIONS:
                due += self._check(holder)
                if not holder.claims:
                    del self._holders[key]
        return due[:MAX_INSTRUCTIONS]

    def _check(self, holder: _Holder) -> list[Instruction]:
        """Also forgets the claims that have ended, and says when to check next."""
        market = self._market
        due: list[Instruction] = []
        holder.check_ms = self._now_ms + BUSY_HEARTBEAT_MS
        for id, claim in list(holder.claims.items()):
            job = market.jobs.get(id)
            if job is None or job.state != "claimed" or claim_number(job) != claim.number:
                del holder.claims[id]
                continue
            if is_cut_off(market, holder.key):
                # It cannot give its jobs back, so the node does.
                due.append(ReleaseJob(id))
                continue
            if claim.is_started is False:
                patience_ms = OFFLINE_MS
            elif job.heartbeat_ms:
                patience_ms = max(job.heartbeat_ms, SHORTEST_SILENCE_MS if claim.is_started else OFFLINE_MS)
            else:
                continue
            holder.check_ms = min(holder.check_ms, holder.heard_ms + patience_ms)
            if holder.heard_ms + patience_ms > self._now_ms:
                continue
            if not claim.is_started:
                due.append(ReleaseJob(id))
            elif market.due_in(0) >= job.claimed_ms + job.heartbeat_ms:
                due.append(ReclaimSilent(id))
        return due
