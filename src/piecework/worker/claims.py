"""Results out and claims in.

A busy worker's claim goes in the transaction that carries its results. An idle worker's claim waits on the server.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Final

from piecework.client.outbox import ONE_ATTACHMENT_AT_FAULT
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ClaimJob, Instruction, ReleaseJob
from piecework.protocol.limits import MAX_AVOIDED, MAX_CLAIM, MAX_KINDS
from piecework.protocol.replies import Receipt
from piecework.protocol.transactions import Outcome
from piecework.worker.answers import MOST_IN_FLIGHT, Batch
from piecework.worker.avoided import Avoided
from piecework.worker.capacity import Capacity
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.link import SMALL_BYTES
from piecework.worker.logs import log
from piecework.worker.stake import Stake

_GATHER_S: Final = 0.04
_ENOUGH_RESULTS: Final = 500


@dataclass
class _Group:
    """Kinds that can share a claim, and no more than one may name.

    They have the same `min_reward` and batch size. A kind with a rate is alone.
    """

    kinds: tuple[str, ...]
    min_reward: int
    # Whether the last claim found few jobs, so that the next had better wait on the server.
    is_empty: bool = True
    in_flight: int = 0
    # The limit of the claim that is waiting, its kinds and what it avoids, and the event that takes it back.
    waiting_for: int = 0
    waits_with: tuple[tuple[str, ...], Avoided] | None = None
    stop_waiting: asyncio.Event | None = None


def _warn_of_refusals(batch: Batch, receipt: Receipt) -> None:
    """A refused release loses nothing: the market has taken the job back by itself."""
    refused = [
        outcome.message
        for job, answer, outcome in zip(batch.jobs, batch.instructions, receipt.outcomes, strict=False)
        if outcome.code is not None and job.id not in batch.dropped and not isinstance(answer, ReleaseJob)
    ]
    if refused:
        log.warning("The market refused %d results or give-backs. The first: %s", len(refused), refused[0])


class Claims:
    """Sends the answers of `HeldJobs`, and claims as many jobs as `Capacity` has room for."""

    def __init__(self, held: HeldJobs, capacity: Capacity, stake: Stake) -> None:
        self._held, self._capacity, self._stake = held, capacity, stake
        alike: dict[tuple[int, int | None, str | None], list[str]] = {}
        for kind, handler in held.plan.handlers.items():
            reward = held.session.token.to_units(handler.min_reward)
            alike.setdefault((reward, handler.batch, kind if handler.rate else None), []).append(kind)
        self._groups = deque(
            _Group(tuple(kinds[start : start + MAX_KINDS]), reward)
            for (reward, _, _), kinds in alike.items()
            for start in range(0, len(kinds), MAX_KINDS)
        )
        # The quick transactions under way, with or without answers.
        self._in_flight = 0
        self._answered_at = 0.0
        self._left_out: set[str] = set()

    @property
    def is_quiet(self) -> bool:
        return not (
            self._in_flight
            or self._held.undelivered
            or any(group.waiting_for or group.in_flight for group in self._groups)
        )

    def act(self, *, may_claim: bool) -> None:
        """Send what can be sent."""
        held = self._held
        measured, running_ms = held.prefetch.measured_kinds(), held.running_ms()
        if held.kinds_that_wait:
            measured = [kind for kind in measured if kind not in held.kinds_that_wait]
            self._left_out = self._capacity.kinds_left_out()
        while batch := held.answers.next_batch(running_ms, may_be_quick=self._may_send_results()):
            self._answered_at = time.monotonic()
            if batch.speed != "urgent":
                held.prefetch.result_bytes = batch.size // len(batch.jobs)
            group = next((each for each in self._groups if not (each.is_empty or each.waiting_for)), None)
            may_add = may_claim and batch.speed != "slow"
            self._send(group, self._claims(group, measured) if group and may_add else [], batch)
        for group in list(self._groups):
            # Only work whose speed is known is claimed ahead.
            kinds = measured if all(kind in measured for kind in self._kinds(group)) else []
            if group.stop_waiting is None:
                if may_claim:
                    self._claim_alone(group, self._room(group, kinds))
            elif (
                not may_claim
                or group.waits_with != (self._kinds(group), held.avoided)
                or self._capacity.is_too_large(group.waiting_for, self._room(group, kinds), kinds, group.kinds[0])
            ):
                group.stop_waiting.set()

    def _may_send_results(self) -> bool:
        """While the slots have plenty to do, results wait a moment for others, since a transaction outweighs many."""
        is_few = self._held.answers.unsent < min(len(self._held.ready) / 2, _ENOUGH_RESULTS)
        is_gathering = is_few and time.monotonic() < self._answered_at + _GATHER_S
        return self._in_flight < MOST_IN_FLIGHT and not is_gathering

    def _room(self, group: _Group, measured: list[str]) -> int:
        may_borrow = all(job.kind in self._left_out for job in self._held.waiters)
        return self._capacity.room(measured, group.kinds[0], may_borrow=may_borrow)

    def _claim(self, group: _Group, kinds: tuple[str, ...], limit: int) -> ClaimJob:
        held = self._held
        creators, paused = held.avoided
        pairs = [(creator, kind) for creator, kind in paused if creator is not None and kind in kinds]
        return ClaimJob(
            queue=held.plan.queue,
            kinds=kinds,
            min_reward=group.min_reward,
            limit=min(limit, MAX_CLAIM),
            holder=held.holders.name,
            avoid=creators[:MAX_AVOIDED],
            avoid_kinds=tuple(pairs[-MAX_AVOIDED:]),
            heartbeats=held.promises_heartbeats,
            offers=held.plan.offers,
        )

    def _kinds(self, group: _Group) -> tuple[str, ...]:
        """Those that may be claimed now."""
        avoided, left_out = self._held.avoided, self._left_out
        if not (avoided.paused or left_out):
            return group.kinds
        return tuple(kind for kind in group.kinds if kind not in left_out and not avoided.covers_kind(kind))

    def _claims(self, group: _Group, measured: list[str]) -> list[ClaimJob]:
        """The claims to send along with answers."""
        if (room := self._room(group, measured)) <= 0 or not (kinds := self._kinds(group)):
            return []
        known = tuple(kind for kind in kinds if kind in measured)
        if len(known) == len(kinds):
            return [self._claim(group, known, room)]
        free_slots = max(self._room(group, []), 1)
        if not known or room <= free_slots:
            return [self._claim(group, kinds, min(room, free_slots))]
        # Only measured work is claimed ahead. One job of the other kinds comes along, so that they do not starve.
        others = tuple(kind for kind in kinds if kind not in measured)
        return [self._claim(group, others, 1), self._claim(group, known, min(room, MAX_CLAIM) - 1)]

    def _claim_alone(self, group: _Group, room: int) -> None:
        if room <= 0 or self._stake.must_wait or self._in_flight >= MOST_IN_FLIGHT or not (kinds := self._kinds(group)):
            return
        claim = self._claim(group, kinds, room)
        if not group.is_empty:
            # With one claim under way, a second is worth its signature only if it is large.
            if not group.in_flight or claim.limit == MAX_CLAIM:
                self._send(group, [claim])
        elif not group.in_flight:
            # A waiting claim travels alone, so it cannot raise `max_active`.
            if self._stake.is_short(self._capacity.active + claim.limit):
                self._send(group, [claim])
            else:
                group.waiting_for, group.stop_waiting = claim.limit, asyncio.Event()
                group.waits_with = kinds, self._held.avoided
                self._held.background.start(self._wait_for_jobs(group, claim, group.stop_waiting))

    def _send(self, group: _Group | None, claims: list[ClaimJob], batch: Batch | None = None) -> None:
        held, group = self._held, group if claims else None
        # The answers come first in the transaction, so their jobs no longer count when the claims are made.
        answers = batch.instructions if batch else []
        active, asked = self._capacity.active - len(answers), sum(claim.limit for claim in claims)
        instructions = [*answers, *(self._stake.make_room(active + asked) if claims else ()), *claims]

        def count(sign: int) -> None:
            self._in_flight += sign * (batch is None or batch.speed == "quick")
            if group is not None:
                self._capacity.add_claims(group.kinds[0], sign * asked)
                group.in_flight += sign

        async def exchange() -> None:
            try:
                receipt = await self._commit(instructions, batch)
            finally:
                count(-1)
                if batch is not None:
                    held.answers.ended(batch)
                held.changed()
            if receipt is not None and batch is not None:
                self._stake.freed()
                _warn_of_refusals(batch, receipt)
            if receipt is not None and group is not None:
                await self._take(group, claims[-1], receipt.outcomes[-1], receipt, active)

        count(+1)
        if group is not None:
            # The groups take turns.
            self._groups.remove(group)
            self._groups.append(group)
        held.background.start(exchange())

    async def _commit(self, instructions: list[Instruction], batch: Batch | None) -> Receipt | None:
        """Send one transaction, and measure the link by it. None means that an attachment had all of it refused."""
        held, attachments, size = self._held, batch.attachments if batch else [], batch.size if batch else 0
        sent_at, outage_ms = time.monotonic(), held.connection.outage_ms
        try:
            if batch is not None and batch.speed == "urgent":
                reasons = list(dict.fromkeys(filter(None, attachments)))
                receipt = await held.link.hurry(held.connection.commit(instructions, reasons))
            else:
                if batch is not None:
                    batch.task = asyncio.current_task()
                receipt = await held.connection.commit(instructions, attachments)
        except Refused as refusal:
            if batch is None or refusal.code not in ONE_ATTACHMENT_AT_FAULT:
                raise
            if len(batch.jobs) > 1:
                held.answers.split(batch)
            elif not batch.dropped:
                held.refused(batch.jobs[0], refusal)
            return None
        if held.connection.outage_ms == outage_ms:
            seconds = time.monotonic() - sent_at
            is_download = held.note_download(receipt, seconds)
            if size > SMALL_BYTES:
                held.link.up.took(size, seconds)
            elif not is_download:
                held.link.answered_in(seconds)
        return receipt

    async def _wait_for_jobs(self, group: _Group, claim: ClaimJob, stop: asyncio.Event) -> None:
        try:
            receipt = await self._held.connection.claim_waiting(claim, stop)
        finally:
            group.waiting_for, group.stop_waiting = 0, None
        if receipt is not None:
            await self._take(group, claim, receipt.outcomes[0], receipt, self._capacity.active)
        self._held.changed()

    async def _take(self, group: _Group, claim: ClaimJob, outcome: Outcome, receipt: Receipt, active: int) -> None:
        """`active` is how much of `max_active` this process was using before the claim."""
        held = self._held
        if jobs := held.ours(receipt.jobs):
            held.prefetch.arrived({job.kind for job in jobs})
            held.take(jobs, receipt)
        if outcome.code is not None:
            group.is_empty = False
            await self._stake.refused(outcome, active)
            held.changed()
            return
        self._stake.freed()
        group.is_empty = len(jobs) < min(claim.limit, 2)
        if jobs and len(jobs) < claim.limit:
            self._stake.note_short_claim(jobs[-1], min(active + len(jobs), held.count + held.undelivered))
