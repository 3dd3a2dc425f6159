"""Which worker processes have been heard, and what they take. It is kept in memory, and is empty after a restart."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from piecework.engine.access import is_cut_off
from piecework.protocol.delta import worker_key
from piecework.protocol.http import IDLE_HEARTBEAT_MS, OFFLINE_MS
from piecework.protocol.instructions import ClaimJob
from piecework.protocol.limits import HOUR, MAX_KINDS, MAX_WAIT_MS, SECOND
from piecework.protocol.queries import SendHeartbeat
from piecework.protocol.records import Job, PastClaim, Worker
from piecework.protocol.replies import Seen
from piecework.rules.market import Market
from piecework.rules.matching import with_claim

# A worker with several lists of kinds asks for them in turn, so its claims over this long all count as its latest.
_LATEST_MS: Final = 30 * SECOND
# A process that sends no heartbeats is heard once for each waiting claim.
_OFFLINE_WITHOUT_HEARTBEATS_MS: Final = MAX_WAIT_MS + 10 * SECOND
_MISSED_HEARTBEAT_MS: Final = IDLE_HEARTBEAT_MS + 2 * SECOND
# What one worker's processes may make the server remember, counted in names: kinds, offers and avoided creators.
MOST_NAMES: Final = 50_000
_NAMES_FOR_A_PROCESS: Final = 40
# Beyond this many, a worker's processes are forgotten once they have been gone for an hour.
_ALWAYS_KEPT: Final = 10


class Process:
    """What one holder last said: its heartbeat, and its latest claim for each list of kinds, newest first."""

    __slots__ = ("_market", "claims", "heard_ms", "heartbeat", "holder", "names", "running", "signer")

    def __init__(self, market: Market, holder: str | None) -> None:
        self._market, self.holder = market, holder
        # The key that it was last heard with.
        self.signer: str | None = None
        self.heartbeat: SendHeartbeat | None = None
        self.claims: list[PastClaim] = []
        self.heard_ms = self.running = self.names = 0

    def is_online(self, now_ms: int) -> bool:
        if is_cut_off(self._market, self.signer):
            return False
        if self.heartbeat is None:
            return now_ms - self.heard_ms <= _OFFLINE_WITHOUT_HEARTBEATS_MS
        return now_ms - self.heard_ms <= OFFLINE_MS and not self.heartbeat.leaving

    def as_claim(self) -> ClaimJob:
        """One claim that stands for all that the process takes."""
        latest = self.claims[0].claim if self.claims else ClaimJob(queue="")
        if self.heartbeat is not None:
            beat = self.heartbeat
            return replace(latest, kinds=beat.kinds, min_reward=beat.min_reward, offers=beat.offers)
        lists = [past.claim.kinds for past in self.claims]
        kinds = None if None in lists else tuple(dict.fromkeys(kind for kinds in lists for kind in kinds or ()))
        return replace(latest, kinds=kinds)

    def min_reward_for(self, kind: str) -> int:
        """Each of its handlers may ask its own price, and a heartbeat has only the lowest."""
        claims = (past.claim for past in self.claims if past.claim.kinds is None or kind in past.claim.kinds)
        return (next(claims, None) or self.as_claim()).min_reward

    def running_for(self, worker: Worker) -> int:
        """The last heartbeat still counts the jobs that were delivered since."""
        return min(self.running, worker.active)

    def count_names(self) -> int:
        names = _NAMES_FOR_A_PROCESS
        if beat := self.heartbeat:
            names += len(beat.kinds or ()) + len(beat.offers or ())
        for past in self.claims:
            claim = past.claim
            names += len(claim.kinds or ()) + len(claim.offers or ()) + len(claim.avoid) + len(claim.avoid_kinds)
        return names


class _Processes(OrderedDict[str | None, Process]):
    """One worker's, by holder, the one that was heard last at the end."""

    names = 0


class Presence:
    """The processes of every worker. Nothing is slashed on the strength of this, so it may forget."""

    def __init__(self, market: Market, now_ms: int) -> None:
        self._market = market
        self.since_ms = now_ms
        self._by_worker: dict[str, _Processes] = {}
        # By worker, the kinds of the jobs that it held as the writer started, or has claimed by id.
        self._kinds_held: dict[str, set[str]] = {}
        for job in market.jobs.values():
            self._note_held(job)

    def note_claim(self, account: str, signer: str, claim: ClaimJob) -> None:
        if claim.job is not None and (job := self._market.jobs.get(claim.job)):
            self._note_held(job)
        elif claim.queue is not None and (key := worker_key(claim.queue, account)) in self._market.workers:
            now_ms = self._market.now_ms
            process = self._hear(key, claim.holder, signer, now_ms)
            process.claims = with_claim(process.claims, PastClaim(now_ms, claim), now_ms - _LATEST_MS)
            self._keep_within_bounds(key, process)

    def _note_held(self, job: Job) -> None:
        if job.state == "claimed" and job.worker is not None:
            key = worker_key(job.queue, job.worker)
            earlier = self._kinds_held.get(key, set()) if self._market.workers[key].active > 1 else set()
            self._kinds_held[key] = earlier if len(earlier) >= MAX_KINDS else earlier | {job.kind}

    def note_heartbeat(self, address: str, signer: str, beat: SendHeartbeat, running: int, now_ms: int) -> bool:
        """Returns whether the process had gone silent."""
        if (key := worker_key(beat.queue, address)) not in self._market.workers:
            return False
        was_silent = self._is_silent(key, beat.holders[0], now_ms)
        process = self._hear(key, beat.holders[0], signer, now_ms)
        process.heartbeat, process.running = replace(beat, holders=(), started=(), news=[]), running
        self._keep_within_bounds(key, process)
        return was_silent

    def _hear(self, key: str, holder: str | None, signer: str, now_ms: int) -> Process:
        processes = self._by_worker.get(key) or self._by_worker.setdefault(key, _Processes())
        process = processes.get(holder) or processes.setdefault(holder, Process(self._market, holder))
        processes.move_to_end(holder)
        process.heard_ms, process.signer = now_ms, signer
        return process

    def _keep_within_bounds(self, key: str, changed: Process) -> None:
        processes, names = self._by_worker[key], changed.count_names()
        processes.names += names - changed.names
        changed.names = names
        while len(processes) > _ALWAYS_KEPT:
            oldest = next(iter(processes.values()))
            if processes.names <= MOST_NAMES and oldest.heard_ms >= changed.heard_ms - HOUR:
                return
            processes.names -= processes.pop(oldest.holder).names

    def has_gone_silent(self, account: str, claim: ClaimJob, now_ms: int) -> bool:
        """Whether the sender of this waiting claim promised heartbeats, and has missed one."""
        return claim.heartbeats and self._is_silent(worker_key(claim.queue or "", account), claim.holder, now_ms)

    def _is_silent(self, key: str, holder: str | None, now_ms: int) -> bool:
        processes = self._by_worker.get(key)
        process = processes.get(holder) if processes else None
        return process is not None and now_ms - process.heard_ms > _MISSED_HEARTBEAT_MS

    def may_be_busy_unheard(self, worker: Worker, kind: str, now_ms: int) -> bool:
        """Whether a worker that has not told this writer what it takes may take this kind when it has room.

        One that sends heartbeats is heard soon. Of any other, only the kinds that it has been working on are known.
        """
        is_too_soon_to_say = now_ms - self.since_ms <= OFFLINE_MS
        kinds = self._kinds_held.get(worker_key(worker.queue, worker.address), ())
        return worker.active > 0 and (is_too_soon_to_say or kind in kinds)

    def processes_of(self, worker: Worker) -> list[Process]:
        """The one that was heard last comes first."""
        processes = self._by_worker.get(worker_key(worker.queue, worker.address))
        return list(reversed(processes.values())) if processes else []

    def seen(self, queue: str | None, address: str | None, now_ms: int) -> Iterator[Seen]:
        for key in sorted(self._by_worker):
            worker = self._market.workers[key]
            if queue not in (None, worker.queue) or address not in (None, worker.address):
                continue
            for process in sorted(self.processes_of(worker), key=lambda process: process.holder or ""):
                takes, beat = process.as_claim(), process.heartbeat
                yield Seen(
                    address=worker.address,
                    queue=worker.queue,
                    holder=process.holder,
                    kinds=takes.kinds,
                    offers=takes.offers,
                    min_reward=takes.min_reward,
                    slots=beat.slots if beat else None,
                    running=process.running_for(worker),
                    last_seen_ms=process.heard_ms,
                    online=process.is_online(now_ms),
                )
