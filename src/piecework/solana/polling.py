"""Work that is done again and again, whatever goes wrong."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from piecework.protocol.errors import PieceworkError

log = logging.getLogger("piecework.vault")


class Poller:
    """Repeats an action. `problem` says why it last failed, and is logged only when it changes."""

    def __init__(self, purpose: str, action: Callable[[], Awaitable[None]]) -> None:
        self._purpose = purpose
        self._action = action
        self.problem: str | None = f"has yet to {purpose}."

    async def run(self, poll_s: float) -> NoReturn:
        while True:
            await self.once()
            await asyncio.sleep(poll_s)

    async def once(self) -> None:
        try:
            await self._action()
            self.problem = None
        except Exception as error:
            before, self.problem = self.problem, f"cannot {self._purpose}: {error}"
            if self.problem != before:
                # Part of it may be the words of another machine.
                printable = "".join(char if char.isprintable() else " " for char in self.problem)
                log.warning("%s", printable, exc_info=not isinstance(error, PieceworkError | OSError))
