"""Tasks that run beside their owner."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Background:
    """Holds tasks until they end, and hands `on_error` whatever they raise."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._on_error(error)

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def finish_within(self, seconds: float) -> None:
        """Wait so long for the tasks, and cancel those that are left."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        await self.cancel()

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish()
