"""Trying again while no writer answers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from piecework.client.transport import Busy, Unreachable
from piecework.protocol.errors import Unavailable

T = TypeVar("T")


async def retry(call: Callable[[], Awaitable[T]], error: Unavailable, patience_s: float, unreached_s: float) -> T:
    """Call again after `error`, for `patience_s`, or only for `unreached_s` while no node has been reached.

    Raises `Unreachable` only if no attempt got as far as a node, so the caller knows that nothing was sent.
    """
    from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

    started, reached = time.monotonic(), not isinstance(error, Unreachable)

    async def attempt() -> T:
        nonlocal error, reached
        if isinstance(error, Busy):
            await asyncio.sleep(error.retry_after_s)
        try:
            return await call()
        except Unavailable as failure:
            error, reached = failure, reached or not isinstance(failure, Unreachable)
            raise

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_random_exponential(multiplier=0.02, max=0.5),
        stop=lambda _: time.monotonic() - started >= (patience_s if reached else min(unreached_s, patience_s)),
        reraise=True,
    )
    try:
        answer: T = await retrying(attempt)
    except Unreachable as failure:
        raise (Unavailable(str(failure)) if reached else failure) from None
    return answer
