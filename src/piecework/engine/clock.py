"""The market's clock, in milliseconds. It never runs backwards."""

import time


class Clock:
    """Follows the wall clock forwards. If that steps back, or lags the last writer's, this keeps ticking from where
    it was, so that no back-off or window stands still."""

    # A longer gap between two steps of the engine is a stall. Workers keep a wider margin before their deadlines.
    stall_ms = 250

    def __init__(self) -> None:
        self._lead_ms = -(2**63)

    def now_ms(self) -> int:
        steady_ms = time.monotonic_ns() // 1_000_000
        if (lead_ms := time.time_ns() // 1_000_000 - steady_ms) > self._lead_ms:
            self._lead_ms = lead_ms
        return steady_ms + self._lead_ms

    def catch_up(self, time_ms: int) -> None:
        behind_ms = time_ms - self.now_ms()
        if behind_ms > 0:
            self._lead_ms += behind_ms


class StillClock(Clock):
    """Moves only when it is told to."""

    # A jump stands for time in which the market was there.
    stall_ms = 2**63

    def __init__(self, start_ms: int) -> None:
        self._now_ms = start_ms

    def now_ms(self) -> int:
        return self._now_ms

    def catch_up(self, time_ms: int) -> None:
        self._now_ms = max(self._now_ms, time_ms)
