"""How many jobs to claim ahead of the free slots: 100 ms of measured work, and enough to cover the round trip."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from piecework.protocol.limits import MIB
from piecework.worker.link import Link

_AHEAD_S: Final = 0.1
_MOST_AHEAD: Final = 3000
# A round trip is worth covering if it is longer than this, and than this share of a job.
_NEAR_S: Final = 0.02
_WORTH_COVERING: Final = 0.03
# The jobs ahead hold no more than the link carries in this time, or in that of a job.
_TRANSFER_S: Final = 1.0
_AHEAD_BYTES: Final = 32 * MIB
# One quick job proves little, so each success allows only this many jobs ahead.
_RAMP: Final = 4
# A measurement is soon dropped, because the next batch may be nothing like the last.
_VALID_S: Final = 1.0
_WINDOW_S: Final = 0.2
_WINDOW_JOBS: Final = 8


class Meter:
    """How long the jobs of one kind take. Slots add to `new_jobs` and `new_seconds`."""

    __slots__ = ("_jobs", "_seconds", "job_s", "new_jobs", "new_seconds", "seen_at", "successes")

    def __init__(self) -> None:
        self.seen_at = float("-inf")
        self.forget()

    def forget(self) -> None:
        self.new_jobs = self.new_seconds = self._jobs = self._seconds = self.successes = self.job_s = 0.0

    def settle(self, now: float) -> None:
        """Take the new jobs into `job_s`."""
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


class Prefetch:
    """Measures each kind of job. `Capacity` turns that into room."""

    def __init__(self, kinds: Iterable[str], concurrency: int, link: Link, batch_sizes: Mapping[str, int]) -> None:
        self._batch_sizes = batch_sizes
        self.meters = {kind: Meter() for kind in kinds}
        self.concurrency, self._link = concurrency, link
        # Of the latest job.
        self.timeout_s = math.inf
        # The average size in the latest batch of each.
        self.payload_bytes = self.result_bytes = 0

    def arrived(self, kinds: Iterable[str]) -> None:
        """Claims came in. A kind that has been away is measured afresh, and until then nothing is claimed ahead."""
        now = time.monotonic()
        for kind in kinds:
            meter = self.meters[kind]
            meter.settle(now)
            if not self._is_fresh(kind, now):
                meter.forget()
                meter.seen_at = now

    def measured_kinds(self) -> list[str]:
        """The kinds that have just run or arrived."""
        now = time.monotonic()
        for meter in self.meters.values():
            meter.settle(now)
        return [kind for kind in self.meters if self._is_fresh(kind, now)]

    def call_s(self, kind: str) -> float:
        """How long its handler takes for one job, or for a full batch."""
        return self.meters[kind].job_s * self._batch_sizes.get(kind, 1)

    def _is_fresh(self, kind: str, now: float) -> bool:
        far_s = self._far_s(call_s := self.call_s(kind))
        return now - self.meters[kind].seen_at <= _VALID_S + (far_s + call_s if far_s else 0)

    def _far_s(self, job_s: float) -> float:
        """How long a claim takes, if that matters. It may have to wait for the reply to an earlier one."""
        round_trip_s = self._link.round_trip_s
        # A job that waits behind another uses up its own time.
        matters = round_trip_s > max(_NEAR_S, _WORTH_COVERING * job_s) and 4 * job_s < self.timeout_s
        return 2 * round_trip_s if matters else 0

    def shortest_job_s(self) -> float:
        return min((meter.job_s for meter in self.meters.values() if meter.job_s), default=0)

    def ahead(self, kinds: Collection[str]) -> int:
        """How many jobs, or full batches, may wait for a slot, if all are like the slowest of `kinds`."""
        meters = [self.meters[kind] for kind in kinds]
        if not meters or not all(meter.successes for meter in meters):
            return 0
        call_s, size = max(map(self.call_s, kinds)), max(self._batch_sizes.get(kind, 1) for kind in kinds)
        transfer_s = max(_TRANSFER_S, call_s)
        calls = _AHEAD_S * self.concurrency / call_s + math.ceil(self._far_s(call_s) * self.concurrency / call_s)
        jobs = min(
            self._link.up.carries(transfer_s) / (self.result_bytes + 1),
            self._link.down.carries(transfer_s) / (self.payload_bytes + 1),
            _RAMP * min(meter.successes for meter in meters),
            _AHEAD_BYTES / (self.payload_bytes + self.result_bytes + 1),
            _MOST_AHEAD,
        )
        return int(min(calls, jobs / size))
