"""A connection for a process that runs for good."""

import asyncio
from typing import Final

from piecework.client.connection import Connection
from piecework.client.session import Session
from piecework.worker.logs import log
from piecework.worker.plan import Plan

_QUIET_START_S: Final = 2.0


async def open_session(plan: Plan) -> Session:
    """It waits for the market for as long as that takes, now and in every later request."""
    notice = asyncio.get_running_loop().call_later(
        _QUIET_START_S, log.warning, "Waiting for the market to answer. Is `piecework serve` running?"
    )
    try:
        return Session(await Connection.open(plan.url, plan.key, patience_s=float("inf")))
    finally:
        notice.cancel()
