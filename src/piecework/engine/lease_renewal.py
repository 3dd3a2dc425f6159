"""Renewing the writer's lease, which also puts the market's time on disk."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from piecework.engine.clock import Clock
from piecework.protocol.limits import SECOND
from piecework.store.database import StoreError
from piecework.store.store import Beat, Store

RENEW_MS: Final = SECOND


class LeaseRenewal:
    """Shows standbys that the writer is alive, and tells the next writer how long the outage was."""

    def __init__(self, store: Store, clock: Clock, url: str) -> None:
        self._store = store
        self._clock = clock
        self._url = url
        last = store.log.last()
        entry = store.log.entry(last[0]) if last else None
        # When the market was last known to be serving. A snapshot does not count: it is logged before serving resumes.
        self.alive_ms = max(store.last_beat().clock_ms, entry.time_ms if entry and entry.snapshot is None else 0)
        clock.catch_up(max(self.alive_ms, entry.time_ms if entry else 0))
        self._renewed_ms = 0

    @property
    def next_ms(self) -> int:
        return self._renewed_ms + RENEW_MS

    def renew_if_due(self) -> None:
        """It stores `alive_ms` and not the present time, so that an outage is not forgotten before its `resume`."""
        if self._clock.now_ms() >= self.next_ms:
            self.renew()

    def renew(self) -> None:
        self._renewed_ms = self._clock.now_ms()
        self._store.write_beat(Beat(self.alive_ms, self._url))

    @contextmanager
    def renewing_in_background(self) -> Iterator[None]:
        """Renew from another thread, or standbys would depose every node that took long to load the market."""
        done = threading.Event()

        def renew_until_done() -> None:
            # The engine's own first renewal will fail in the same way, and report it.
            with suppress(StoreError):
                while not done.wait(RENEW_MS / SECOND):
                    self.renew()

        self.renew()
        thread = threading.Thread(target=renew_until_done, name="piecework-lease")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
