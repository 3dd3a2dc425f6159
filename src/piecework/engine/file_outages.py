"""Noticing that the place where files are kept is down while transfers wait for it."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final, TypeVar

from piecework.local.threads import in_thread
from piecework.protocol.errors import Unavailable
from piecework.protocol.limits import SECOND
from piecework.store.database import FormatError, StoreError

log = logging.getLogger("piecework.files")
T = TypeVar("T")

_FAILURES: Final = (OSError, StoreError, FormatError)
_LOOK_S: Final = 0.5
_ANSWER_WITHIN_S: Final = 1.0
_LOG_EVERY_S: Final = 10.0


class FileOutages:
    """A transfer that fails or is slow may have a fault of its own, so only a `probe` that does too shows an outage.

    `on_outage` is told for how many milliseconds transfers have been held up, again and again while that lasts.
    """

    def __init__(self, probe: Callable[[], object], on_outage: Callable[[int], None]) -> None:
        self._probe, self._on_outage = probe, on_outage
        # When each call that is under way began, and the first of those that have failed since the last look.
        self._began_at: list[float] = []
        self._failed_from: float | None = None
        self._logged_at = float("-inf")

    async def call(self, call: Callable[[], T], *, is_for_transfer: bool = True) -> T:
        began_at = time.monotonic()
        if is_for_transfer:
            self._began_at.append(began_at)
        try:
            return await in_thread(call)
        except _FAILURES as error:
            if is_for_transfer:
                self._failed_from = self._failed_from or began_at
            raise self.failed(error) from error
        finally:
            if is_for_transfer:
                self._began_at.remove(began_at)

    def failed(self, error: Exception) -> Unavailable:
        """The cause is for the operator: it names the server's folders or its bucket."""
        if time.monotonic() > self._logged_at + _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.error("stored files: %s", error, extra={"event": "files_failed"})
        return Unavailable("the market cannot reach its stored files. Its log says why.")

    async def watch(self) -> None:
        probing: asyncio.Task[bool] | None = None
        try:
            while True:
                await asyncio.sleep(_LOOK_S)
                slow = [at for at in self._began_at[:1] if at < time.monotonic() - _LOOK_S]
                since, self._failed_from = min(filter(None, [*slow, self._failed_from]), default=None), None
                if since is None:
                    continue
                # A probe that hangs keeps its thread, so there is only one at a time.
                if probing is None or probing.done():
                    probing = asyncio.create_task(in_thread(self._answers))
                    probed_at = time.monotonic()
                await asyncio.wait([probing], timeout=_ANSWER_WITHIN_S)
                if not (probing.done() and probing.result()):
                    # A long upload may have been going well until the look before this one.
                    self._on_outage(int((time.monotonic() - max(since, probed_at - 2 * _LOOK_S)) * SECOND))
        finally:
            if probing is not None:
                probing.cancel()

    def _answers(self) -> bool:
        try:
            self._probe()
        except _FAILURES:
            return False
        return True
