"""What `post --wait` and `auction` share: a commentary on the side, and an interrupt that leaves nothing behind."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from piecework.protocol.errors import PieceworkError

H = TypeVar("H")


@asynccontextmanager
async def alongside(commentary: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    running = asyncio.create_task(commentary)
    try:
        yield running
    finally:
        running.cancel()
        # The main wait meets the same failure, and reports it.
        with suppress(PieceworkError):
            await asyncio.wait([running])
            if not running.cancelled():
                running.result()


@asynccontextmanager
async def undone_on_interrupt(
    creating: Coroutine[Any, Any, H], undo: Callable[[H], Awaitable[None]]
) -> AsyncIterator[H]:
    """Ctrl-C or SIGTERM lets `creating` finish first, since its transaction may be on its way and commit regardless."""
    loop, waiting, is_terminated = asyncio.get_running_loop(), asyncio.current_task(), False

    def terminate() -> None:
        nonlocal is_terminated
        is_terminated = True
        loop.remove_signal_handler(signal.SIGTERM)
        assert waiting is not None
        waiting.cancel()

    loop.add_signal_handler(signal.SIGTERM, terminate)
    created = asyncio.create_task(creating)
    try:
        yield await asyncio.shield(created)
    except asyncio.CancelledError:
        await undo(await created)
        if is_terminated:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
