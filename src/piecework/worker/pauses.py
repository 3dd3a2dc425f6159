"""The pauses that keep bad payloads from using up a worker, and a broken worker from using up a batch."""

from collections import deque
from time import monotonic
from typing import Final, NamedTuple

from piecework.protocol.records import Job

FAILURES: Final = 5
# Failures from this many creators, with no success between them, point to the handler and not to the payloads.
_CREATORS: Final = 3
# A success makes up for failed jobs worth this many times its own reward.
_MAKES_UP_FOR: Final = 2
_FIRST_PAUSE_S: Final = 10.0
_DOUBLINGS: Final = 6
# A job has this many attempts by default.
_FREE_ATTEMPTS: Final = 4
_REMEMBERED_JOBS: Final = 10_000


class Scope(NamedTuple):
    """What a pause covers: one creator's jobs of a kind, or with no `creator`, everybody's."""

    creator: str | None
    kind: str


class _Owed:
    """The rewards of one creator's failed jobs of one kind that no success has made up for."""

    def __init__(self) -> None:
        self.rewards: deque[int] = deque(maxlen=FAILURES * (_DOUBLINGS + 1))
        self.failures_left = FAILURES

    def make_up(self, amount: int) -> None:
        while self.rewards and self.rewards[0] <= amount:
            amount -= self.rewards.popleft()
            self.failures_left = min(self.failures_left + 1, FAILURES)
        if self.rewards:
            self.rewards[0] -= amount


class _Streak:
    """The failures of one kind since its last success."""

    def __init__(self) -> None:
        self.creators: set[str] = set()
        self.failures = self.pauses = 0


class Pauses:
    """Decides whose jobs of which kind a worker leaves alone for a while, for longer each time.

    Failures are weighed against successes by reward, so cheap good jobs do not excuse dear bad ones.
    """

    def __init__(self) -> None:
        # False while `succeeded` has nothing to do, which saves a busy worker the call.
        self.has_failures = False
        self._owed: dict[tuple[str, str], _Owed] = {}
        self._streaks: dict[str, _Streak] = {}
        self._until: dict[Scope, float] = {}
        self._failed: dict[int, None] = {}

    def current(self) -> list[Scope]:
        """The pauses that are in force, oldest first."""
        if self._until:
            now = monotonic()
            self._until = {scope: until for scope, until in self._until.items() if now < until}
        return list(self._until)

    def succeeded(self, job: Job) -> None:
        if self._streaks.pop(job.kind, None):
            self._until.pop(Scope(None, job.kind), None)
        if owed := self._owed.get((job.creator, job.kind)):
            owed.make_up(_MAKES_UP_FOR * job.reward)
            if len(owed.rewards) < FAILURES:
                self._until.pop(Scope(job.creator, job.kind), None)
            if not owed.rewards:
                del self._owed[job.creator, job.kind]
        self.has_failures = bool(self._owed or self._streaks)

    def failed(self, job: Job) -> dict[Scope, float]:
        """The pauses that start now, with their lengths in seconds."""
        own, everybody = Scope(job.creator, job.kind), Scope(None, job.kind)
        # The usual retries of one bad job are no pattern.
        if (job.id in self._failed and job.attempt <= _FREE_ATTEMPTS) or {own, everybody} & set(self.current()):
            return {}
        self._failed[job.id] = None
        if len(self._failed) > _REMEMBERED_JOBS:
            del self._failed[next(iter(self._failed))]

        started, self.has_failures = {}, True
        owed = self._owed.setdefault((job.creator, job.kind), _Owed())
        owed.rewards.append(job.reward)
        owed.failures_left -= 1
        if not owed.failures_left:
            owed.failures_left, started[own] = FAILURES, _pause_s(len(owed.rewards) // FAILURES - 1)
        streak = self._streaks.setdefault(job.kind, _Streak())
        streak.creators.add(job.creator)
        streak.failures += 1
        if streak.failures >= FAILURES and len(streak.creators) >= _CREATORS:
            started[everybody] = _pause_s(streak.pauses)
            streak.creators, streak.failures, streak.pauses = set(), 0, streak.pauses + 1
        self._until |= {scope: monotonic() + seconds for scope, seconds in started.items()}
        return started


def _pause_s(earlier_pauses: int) -> float:
    return _FIRST_PAUSE_S * (1 << min(earlier_pauses, _DOUBLINGS))
