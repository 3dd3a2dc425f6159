"""What the watchdog does while its worker cannot act."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Final

from piecework.client.connection import Connection, Location
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import FailJob, WithdrawBid
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_INSTRUCTIONS, SECOND
from piecework.protocol.records import Job
from piecework.worker.context import give_up_ms
from piecework.worker.holders import held_by
from piecework.worker.logs import log, log_to_stderr_by_default
from piecework.worker.watchdog.pulse import INTERRUPT, Pulse, wait_for_death

_READ_EVERY_S: Final = 0.4
_RECOVERY_S: Final = 0.2
# A claim that was on its way when the worker died can commit after the first look.
_LOOKS_AFTER_DEATH: Final = 2


def rescue(pulse: Pulse, url: Location | None, seed: bytes, queue: str, names: Collection[str]) -> None:
    """Returns when the worker's loop turns again, or when it is dead and holds nothing."""
    log_to_stderr_by_default()
    with suppress(PieceworkError):
        asyncio.run(_rescue(pulse, url, Key(seed), queue, names))


async def _rescue(pulse: Pulse, url: Location | None, key: Key, queue: str, names: Collection[str]) -> None:
    connection = await Connection.open(url, key, check_history=False)
    try:
        while pulse.is_stalled and not wait_for_death(0):
            await _relieve(connection, pulse, await held_by(connection, queue, names))
            wait_for_death(_READ_EVERY_S)
        for _ in range(_LOOKS_AFTER_DEATH if wait_for_death(0) and pulse.running[0] else 0):
            await _give_back(connection, await held_by(connection, queue, names), pulse, "killed the worker")
            await asyncio.sleep(_READ_EVERY_S)
    finally:
        await connection.close()


async def _relieve(connection: Connection, pulse: Pulse, jobs: list[Job]) -> None:
    """Break off a handler whose time is up, and if the worker is still stuck, give back what is nearly late."""
    soon_ms = connection.now_ms() - connection.outage_ms + _READ_EVERY_S * SECOND
    late = jobs if pulse.must_leave else [job for job in jobs if job.state == "claimed" and give_up_ms(job) < soon_ms]
    if (pulse.must_leave or any(job.id == pulse.running[0] for job in late)) and not wait_for_death(0):
        os.kill(os.getppid(), INTERRUPT)
        wait_for_death(_RECOVERY_S)
    if pulse.is_stalled:
        await _give_back(connection, late, pulse, "blocked the worker's event loop for too long")


async def _give_back(connection: Connection, jobs: list[Job], pulse: Pulse, deed: str) -> None:
    culprit = next((job.id for job in jobs if job.id == pulse.running[0]), None)
    own, other = pack_reason(f"the handler {deed}."), pack_reason(f"something other than this job {deed}.")
    orders = [
        WithdrawBid(job.task)
        if job.state == "open"
        else FailJob(job.id, job.attempt, digest(own if job.id == culprit else other))
        for job in jobs
    ]
    for start in range(0, len(orders), MAX_INSTRUCTIONS):
        await connection.commit(orders[start : start + MAX_INSTRUCTIONS], [own, other])
    if jobs:
        log.warning("Gave back %d jobs: %s %s.", len(jobs), f"job {culprit}" if culprit else "something", deed)
