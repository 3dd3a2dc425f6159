"""Results out and claims in.

A busy worker's claim rides in the transaction that carries its results. An idle one's waits on the server.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from typing import Final

from piecework.client.outbox import BATCH_BYTES
from piecework.protocol.instructions import ClaimJob, Instruction
from piecework.protocol.limits import MAX_CLAIM, MAX_INSTRUCTIONS
from piecework.protocol.replies import Receipt
from piecework.protocol.transactions import Outcome
from piecework.worker.desk import Desk
from piecework.worker.stake import Stake
from piecework.worker.voice import log

_MOST_IN_FLIGHT: Final = 3
# Leaves room for two claims and a new `max_active`.
_MOST_ANSWERS: Final = MAX_INSTRUCTIONS - 3


@dataclass
class _Source:
    """The kinds that share a `min_reward`, and so can share a claim."""

    kinds: tuple[str, ...]
    min_reward: int
    # Whether the last claim emptied it, so that the next had better wait.
    is_dry: bool = True
    riding: int = 0
    waiting_for: int = 0
    stop_waiting: asyncio.Event | None = None


class Courier:
    def __init__(self, desk: Desk, stake: Stake) -> None:
        self._desk = desk
        self._stake = stake
        by_reward: dict[int, list[str]] = {}
        for kind, handler in desk.plan.handlers.items():
            by_reward.setdefault(desk.session.token.to_units(handler.min_reward), []).append(kind)
        self._sources = deque(_Source(tuple(kinds), reward) for reward, kinds in by_reward.items())
        self._in_flight = self._answers_in_flight = 0
        # How many jobs the claims in flight may bring, apart from those that wait.
        self.asked = 0

    @property
    def is_quiet(self) -> bool:
        return not (self._in_flight or self._desk.answers or any(source.waiting_for for source in self._sources))

    @property
    def undelivered(self) -> int:
        return len(self._desk.answers) + self._answers_in_flight

    def act(self, seats: int, *, may_claim: bool) -> None:
        """Send what can be sent. `seats` is the capacity that bids have taken."""
        desk = self._desk
        fresh = desk.pace.fresh_kinds()
        capacity = desk.pace.capacity(fresh) if may_claim else 0
        while desk.answers and self._in_flight < _MOST_IN_FLIGHT:
            answers, attachments = self._next_answers()
            active = desk.held + seats + self.asked + self.undelivered
            source = next((each for each in self._sources if not (each.is_dry or each.waiting_for)), None)
            self._send(answers, attachments, source, self._claims(source, fresh, capacity, seats, active), active)
        for source in list(self._sources):
            self._claim_alone(source, fresh, capacity, seats)

    def _next_answers(self) -> tuple[list[Instruction], list[bytes]]:
        desk = self._desk
        sizes = list(accumulate(map(len, desk.attachments[:_MOST_ANSWERS])))
        count = min(bisect_left(sizes, BATCH_BYTES) + 1, len(sizes))
        batch = desk.answers[:count], desk.attachments[:count]
        del desk.answers[:count], desk.attachments[:count]
        desk.unsent_bytes -= sizes[count - 1]
        desk.pace.result_bytes = sizes[count - 1] // count
        return batch

    def _room(self, capacity: int, seats: int, active: int) -> int:
        # A backlog of results means that the market is the slower side, and more claims would only lengthen it.
        taken = self._desk.held + seats + self.asked + len(self._desk.answers)
        return min(capacity - taken, self._stake.slots_left(active), MAX_CLAIM)

    def _claim(self, source: _Source, kinds: tuple[str, ...], limit: int) -> ClaimJob:
        return ClaimJob(None, self._desk.plan.queue, kinds, source.min_reward, limit, self._desk.holders.name)

    def _claims(
        self, source: _Source | None, fresh: list[str], capacity: int, seats: int, active: int
    ) -> list[ClaimJob]:
        if source is None or (room := self._room(capacity, seats, active)) <= 0:
            return []
        measured = tuple(kind for kind in source.kinds if kind in fresh)
        if len(measured) == len(source.kinds):
            return [self._claim(source, measured, room)]
        free_lanes = self._room(self._desk.plan.concurrency, seats, active)
        if not measured or room <= max(free_lanes, 1):
            return [self._claim(source, source.kinds, min(room, max(free_lanes, 1)))]
        # Only measured work is claimed ahead. One job of the other kinds comes along, so that they do not starve.
        others = tuple(kind for kind in source.kinds if kind not in fresh)
        return [self._claim(source, others, 1), self._claim(source, measured, room - 1)]

    def _claim_alone(self, source: _Source, fresh: list[str], capacity: int, seats: int) -> None:
        desk = self._desk
        active = desk.held + seats + self.asked + self.undelivered
        if not all(kind in fresh for kind in source.kinds):
            capacity = min(capacity, desk.plan.concurrency)
        room = self._room(capacity, seats, active)
        if source.stop_waiting is not None:
            # Estimates wobble, so a claim ahead is taken back only when it is far too large.
            if source.waiting_for > (room if capacity <= desk.plan.concurrency else 2 * room):
                source.stop_waiting.set()
            return
        if room <= 0 or self._stake.must_wait or self._in_flight >= _MOST_IN_FLIGHT:
            return
        claim = self._claim(source, source.kinds, room)
        if not source.is_dry:
            # With one claim under way, a second is worth its signature only if it is large.
            if not source.riding or room == MAX_CLAIM:
                self._send([], [], source, [claim], active)
        elif not source.riding:
            if raising := self._stake.make_room(active + room):
                self._send([], [], source, [claim], active, raising)
            else:
                source.waiting_for, source.stop_waiting = room, asyncio.Event()
                desk.spawn(self._wait_for_jobs(source, claim, source.stop_waiting, seats))

    def _send(
        self,
        answers: list[Instruction],
        attachments: list[bytes],
        source: _Source | None,
        claims: list[ClaimJob],
        active: int,
        raising: list[Instruction] | None = None,
    ) -> None:
        asked = sum(claim.limit for claim in claims)
        if source is not None and claims:
            raising = raising or self._stake.make_room(active + asked)
            source.riding += 1
            self._sources.remove(source)
            self._sources.append(source)
        self._in_flight += 1
        self._answers_in_flight += len(answers)
        self.asked += asked
        self._desk.spawn(self._exchange(answers, attachments, source, raising or [], claims, active))

    async def _exchange(
        self,
        answers: list[Instruction],
        attachments: list[bytes],
        source: _Source | None,
        raising: list[Instruction],
        claims: list[ClaimJob],
        active: int,
    ) -> None:
        desk = self._desk
        try:
            receipt = await desk.connection.commit([*answers, *raising, *claims], attachments)
        finally:
            self._in_flight -= 1
            self._answers_in_flight -= len(answers)
            self.asked -= sum(claim.limit for claim in claims)
            if source is not None and claims:
                source.riding -= 1
            desk.changed()
        if answers:
            self._stake.freed()
        if refused := [outcome for outcome in receipt.outcomes[: len(answers)] if outcome.code is not None]:
            log.warning("The market refused %d results or give-backs. The first: %s", len(refused), refused[0].message)
        if source is not None and claims:
            await self._take(source, claims[-1], receipt.outcomes[-1], receipt, active)

    async def _wait_for_jobs(self, source: _Source, claim: ClaimJob, stop: asyncio.Event, seats: int) -> None:
        desk = self._desk
        try:
            receipt = await desk.connection.claim_waiting(claim, stop)
        finally:
            source.waiting_for, source.stop_waiting = 0, None
        if receipt is not None:
            await self._take(source, claim, receipt.outcomes[0], receipt, desk.held + seats + self.undelivered)
        desk.changed()

    async def _take(self, source: _Source, claim: ClaimJob, outcome: Outcome, receipt: Receipt, active: int) -> None:
        desk = self._desk
        if jobs := desk.ours(receipt.jobs):
            desk.pace.arrived({job.kind for job in jobs})
            desk.take(jobs, receipt)
        if outcome.code is not None:
            source.is_dry = False
            await self._stake.refused(outcome, active)
            desk.changed()
            return
        self._stake.freed()
        source.is_dry = len(jobs) < min(claim.limit, 2)
        if jobs and len(jobs) < claim.limit:
            self._stake.note_short_claim(jobs[-1], min(active, desk.held + self.undelivered - len(jobs)) + len(jobs))
