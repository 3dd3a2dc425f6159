"""How much to hold: a job for each lane, and at most 100 ms of measured work besides."""

import time
from collections.abc import Iterable
from typing import Final

from piecework.protocol.limits import MIB

_AHEAD_S: Final = 0.1
_MOST_AHEAD: Final = 3000
_AHEAD_BYTES: Final = 32 * MIB
# One quick job proves little, so each success earns only so many claims.
_RAMP: Final = 4
# The next batch may be nothing like the last.
_FRESH_S: Final = 1.0
_WINDOW_S: Final = 0.2
_WINDOW_JOBS: Final = 8


class Meter:
    """How long the jobs of one kind take. Lanes add to `new_jobs` and `new_seconds`."""

    __slots__ = ("_jobs", "_seconds", "job_s", "new_jobs", "new_seconds", "seen_at", "successes")

    def __init__(self) -> None:
        self.seen_at = float("-inf")
        self.forget()

    def forget(self) -> None:
        self.new_jobs = self.new_seconds = self._jobs = self._seconds = self.successes = self.job_s = 0.0

    def settle(self, now: float) -> None:
        if not self.new_jobs:
            return
        self.successes += self.new_jobs
        self._jobs += self.new_jobs
        self._seconds += self.new_seconds
        # The estimate rises at once and falls slowly.
        self.job_s = max(self.new_seconds / self.new_jobs, self._seconds / self._jobs, 1e-7)
        if (kept := max(_WINDOW_S / (self._seconds or 1e-9), _WINDOW_JOBS / self._jobs)) < 1:
            self._jobs *= kept
            self._seconds *= kept
        self.new_jobs = self.new_seconds = 0.0
        self.seen_at = now


class Pace:
    def __init__(self, kinds: Iterable[str], concurrency: int) -> None:
        self.meters = {kind: Meter() for kind in kinds}
        self.concurrency = concurrency
        # The average size in the latest batch of each.
        self.payload_bytes = self.result_bytes = 0

    def arrived(self, kinds: Iterable[str]) -> None:
        """Claims came in. A kind that has been away is measured afresh, and until then nothing is claimed ahead."""
        now = time.monotonic()
        for kind in kinds:
            meter = self.meters[kind]
            meter.settle(now)
            if now - meter.seen_at > _FRESH_S:
                meter.forget()
                meter.seen_at = now

    def fresh_kinds(self) -> list[str]:
        now = time.monotonic()
        for meter in self.meters.values():
            meter.settle(now)
        return [kind for kind, meter in self.meters.items() if now - meter.seen_at <= _FRESH_S]

    def capacity(self, kinds: Iterable[str]) -> int:
        """How many jobs may be held if all are like the slowest of `kinds`."""
        meters = [self.meters[kind] for kind in kinds]
        if not meters or not all(meter.successes for meter in meters):
            return self.concurrency
        return self.concurrency + int(
            min(
                _AHEAD_S * self.concurrency / max(meter.job_s for meter in meters),
                _RAMP * min(meter.successes for meter in meters),
                _AHEAD_BYTES / (self.payload_bytes + self.result_bytes + 1),
                _MOST_AHEAD,
            )
        )
