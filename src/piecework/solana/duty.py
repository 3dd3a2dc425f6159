"""Work that is done again and again, whatever goes wrong."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from piecework.protocol.errors import PieceworkError

log = logging.getLogger("piecework.vault")


class Duty:
    """`trouble` says why the last round failed. It is logged once, and not again until it changes."""

    def __init__(self, purpose: str, round: Callable[[], Awaitable[None]]) -> None:
        self._purpose = purpose
        self._round = round
        self.trouble: str | None = f"has yet to {purpose}."

    async def run(self, poll_s: float) -> NoReturn:
        while True:
            await self.once()
            await asyncio.sleep(poll_s)

    async def once(self) -> None:
        try:
            await self._round()
            self.trouble = None
        except Exception as error:
            before, self.trouble = self.trouble, f"cannot {self._purpose}: {error}"
            if self.trouble != before:
                # Part of it may be the words of another machine.
                printable = "".join(char if char.isprintable() else " " for char in self.trouble)
                log.warning("%s", printable, exc_info=not isinstance(error, PieceworkError | OSError))
