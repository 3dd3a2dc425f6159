"""The event loop of `Worker.run`."""

from typing import Any

import uvloop

from piecework.worker.context import async_context


class EventLoop(uvloop.Loop):
    """Notes the programs that async handlers start, since cancelling a handler would leave them running."""

    async def subprocess_exec(self, *arguments: Any, **options: Any) -> Any:
        return _noted(await super().subprocess_exec(*arguments, **options))

    async def subprocess_shell(self, *arguments: Any, **options: Any) -> Any:
        return _noted(await super().subprocess_shell(*arguments, **options))


def _noted(started: Any) -> Any:
    if (context := async_context.get()) is not None and context.job is not None:
        running = [(job, program) for job, program in context.programs if program.get_returncode() is None]
        context.programs = [*running, (context.job, started[0])]
    return started
