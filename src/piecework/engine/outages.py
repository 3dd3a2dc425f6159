"""The times when the market was not there, which must not count against anybody."""

import logging
from collections import deque
from typing import Final

from piecework.engine.clock import Clock
from piecework.engine.crank import Crank
from piecework.protocol.instructions import Resume
from piecework.protocol.limits import HOUR, MINUTE, SECOND
from piecework.rules.market import Market

log = logging.getLogger("piecework.engine")

# The engine steps at least this often, so a longer gap between two steps shows that it was held up.
TICK_MS: Final = 100
OUTAGE_MS: Final = 5 * SECOND
COMEBACK_MS: Final = 10 * SECOND
# Reviews and auctions stand still too, which the jobs without files should not have to bear for ever.
LONGEST_FILE_OUTAGE_MS: Final = HOUR
_SAME_FILE_OUTAGE_MS: Final = MINUTE


class Outages:
    """Says when deadlines have to move.

    A restart or a long gap moves them at once. A shorter gap, a *stall*, is common on a busy machine and mostly harms
    nobody, so it moves them only if a worker would otherwise miss its deadline soon afterwards. While transfers
    wait for stored files that cannot be reached, deadlines move once a second.
    """

    def __init__(self, market: Market, clock: Clock, crank: Crank) -> None:
        self._market, self._clock, self._crank = market, clock, crank
        self._restarted = True
        # When each recent stall ended, and what it is worth.
        self._stalls: deque[tuple[int, int]] = deque()
        self._away_ms = 0
        # The latest outage of the stored files: its start, its end plus the comeback, and how far it has been counted.
        self._files_from_ms = self._files_until_ms = self._files_counted_ms = 0

    def note_files_away(self, for_ms: int) -> None:
        now_ms = self._market.now_ms
        if now_ms > self._files_until_ms + _SAME_FILE_OUTAGE_MS:
            self._files_from_ms = now_ms - for_ms
            log.warning("the stored files cannot be reached: deadlines move with this outage, for an hour at most")
        if now_ms > self._files_until_ms:
            self._files_counted_ms = now_ms - for_ms
        self._files_until_ms = now_ms + COMEBACK_MS

    @property
    def listening_ms(self) -> int:
        """The market's time less its gaps, logged or not, and the time to come back after each outage."""
        return self._market.now_ms - self._away_ms

    def resume_after(self, gap_ms: int) -> Resume | None:
        """Call this at the start of each step, with the time since the start of the last."""
        market = self._market
        restarted, self._restarted = self._restarted, False
        if restarted or gap_ms > OUTAGE_MS:
            self._away_ms += gap_ms + COMEBACK_MS
            down_ms = gap_ms + COMEBACK_MS if self._has_work_in_flight() else 0
        else:
            down_ms = max(self._owed_for_stalls(gap_ms), self._owed_for_files())
        if (down_ms := min(down_ms, market.now_ms - market.totals.resumed_ms)) <= 0:
            return None
        self._stalls.clear()
        level = logging.DEBUG if market.now_ms <= self._files_until_ms + SECOND else logging.INFO
        log.log(level, "the market was away or stalled: every deadline moves %d ms later", down_ms)
        return Resume(down_ms)

    def _owed_for_stalls(self, gap_ms: int) -> int:
        now_ms, stalls = self._market.now_ms, self._stalls
        # Only the excess counts, so that time still passes on a server whose every step is slow.
        if (stall_ms := gap_ms - self._clock.stall_ms) > 0:
            self._away_ms += stall_ms
            # What was sent meanwhile has yet to be read, so add up to a second for that.
            stalls.append((now_ms, stall_ms + min(stall_ms, SECOND)))
        while stalls and stalls[0][0] < now_ms - COMEBACK_MS:
            stalls.popleft()
        return sum(owed_ms for _, owed_ms in stalls) if stalls and self._crank.has_overdue_claim() else 0

    def _owed_for_files(self) -> int:
        end_ms = min(self._market.now_ms, self._files_until_ms, self._files_from_ms + LONGEST_FILE_OUTAGE_MS)
        if (owed_ms := end_ms - self._files_counted_ms) < SECOND:
            return 0
        self._files_counted_ms = end_ms
        return owed_ms if self._has_work_in_flight() else 0

    def _has_work_in_flight(self) -> bool:
        return any(
            queue.jobs["claimed"] or queue.jobs["submitted"] or queue.jobs["disputed"] or queue.tasks["accepting_bids"]
            for queue in self._market.queues.values()
        )
