"""Firing schedules. What has been fired is in their records, so a new writer neither repeats a tick nor skips one."""

from heapq import heapify, heappop, heappush
from typing import Final

from piecework.engine.commit import Commit
from piecework.engine.requests import Request
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateSchedule, FireSchedule, Instruction
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MAX_INSTRUCTIONS, MAX_REQUEST_BYTES, MAX_SCHEDULES, SECOND
from piecework.protocol.records import Schedule
from piecework.protocol.replies import Scheduled
from piecework.rules.market import Market
from piecework.rules.schedules import require_can_fire

_TRY_AGAIN_MS: Final = SECOND
_SWEEP_SLACK: Final = 1000
# Each job gets a copy of its schedule's payload, and a commit should be no larger than a request.
_MOST_PAYLOADS: Final = MAX_REQUEST_BYTES // MAX_ATTACHMENT_BYTES


def _next_tick(schedule: Schedule | CreateSchedule, after_ms: int) -> int:
    # Most markets have no schedule, and need not load the tables of time zones.
    from piecework.protocol.cron import next_tick

    return next_tick(schedule.cron, schedule.tz, after_ms)


def check_new_schedules(request: Request, now_ms: int) -> None:
    """Refuses a transaction with a schedule that could never fire, since no rule can."""
    orders = [order for declared, group in request.groups if declared is CreateSchedule for order in group]
    if len(orders) > MAX_SCHEDULES:
        raise Refused("too_large", f"a transaction makes at most {MAX_SCHEDULES} schedules. Send it in parts.")
    for order in orders:
        _next_tick(order, now_ms)


class Schedules:
    """Knows each schedule's next tick. Ticks are plain times, which an outage does not move."""

    def __init__(self, market: Market) -> None:
        self._market = market
        # A tick, or why there is none.
        self._next: dict[str, int | str] = {}
        # When to look at each schedule, with the tick that was next when this was planned.
        self._due: list[tuple[int, str, int]] = []
        for key, schedule in market.schedules.items():
            self._plan(key, schedule)

    def note(self, commit: Commit) -> None:
        for key, schedule in commit.delta.schedules.items():
            self._plan(key, schedule)
        if len(self._due) > 2 * len(self._next) + _SWEEP_SLACK:
            self._due = [(tick_ms, key, tick_ms) for key, tick_ms in self._next.items() if isinstance(tick_ms, int)]
            heapify(self._due)

    def _plan(self, key: str, schedule: Schedule | None) -> None:
        if schedule is None or schedule.left < schedule.job.reward:
            self._next.pop(key, None)
            return
        try:
            tick_ms = self._next[key] = _next_tick(schedule, schedule.last_tick_ms)
        except Refused as refusal:
            self._next[key] = refusal.message
        else:
            heappush(self._due, (tick_ms, key, tick_ms))

    def next_ms(self) -> float:
        return self._due[0][0] if self._due else float("inf")

    def take(self) -> list[Instruction]:
        """Up to one transaction of what is due."""
        market, seen, payloads = self._market, set(), 0
        fires: list[Instruction] = []
        while self.next_ms() <= market.now_ms and len(fires) < MAX_INSTRUCTIONS and payloads < _MOST_PAYLOADS:
            _, key, tick_ms = heappop(self._due)
            if self._next.get(key) != tick_ms or key in seen or (schedule := market.schedules.get(key)) is None:
                continue
            seen.add(key)
            # This is passed over if the schedule fires, since its next tick is then another.
            heappush(self._due, (market.now_ms + _TRY_AGAIN_MS, key, tick_ms))
            if self._obstacle(schedule, market.now_ms) is None:
                # Giving the present as the tick makes one of all those that were missed.
                fires.append(FireSchedule(schedule.creator, schedule.name, market.now_ms))
                payloads += schedule.job.payload_hash is not None
        return fires

    def _obstacle(self, schedule: Schedule, now_ms: int) -> str | None:
        try:
            require_can_fire(self._market, schedule, now_ms)
        except Refused as refusal:
            return refusal.message
        return None

    def described(self, key: str, now_ms: int) -> Scheduled:
        schedule, upcoming = self._market.schedules[key], self._next.get(key)
        if isinstance(upcoming, str):
            return Scheduled(schedule, None, upcoming)
        return Scheduled(schedule, upcoming, self._obstacle(schedule, now_ms))
