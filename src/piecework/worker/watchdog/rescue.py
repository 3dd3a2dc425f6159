"""What the watchdog does while its worker cannot act."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from piecework.client.connection import Connection, Location
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.costs import releases_left
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import FailJob, Instruction, ReleaseJob, WithdrawBid
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_ACTIVE, MAX_INSTRUCTIONS, SECOND
from piecework.protocol.queries import SendHeartbeat
from piecework.protocol.records import Job
from piecework.worker.context import give_up_ms
from piecework.worker.holders import held_by
from piecework.worker.logs import log, log_to_stderr_by_default
from piecework.worker.watchdog.pulse import INTERRUPT, Pulse, wait_for_death

_READ_EVERY_S: Final = 0.4
_RECOVERY_S: Final = 0.2
# How long jobs that have not started wait for a blocked worker, before others may have them.
_RELEASE_AFTER_S: Final = 2.0
# A claim that was on its way when the worker died can commit after the first look.
_LOOKS_AFTER_DEATH: Final = 2


def rescue(pulse: Pulse, url: Location | None, seed: bytes, heartbeat: bytes) -> None:
    """Returns when the worker's loop turns again, or when it is dead and holds nothing."""
    log_to_stderr_by_default()
    with suppress(PieceworkError):
        asyncio.run(_rescue(pulse, url, Key(seed), msgspec.msgpack.decode(heartbeat, type=SendHeartbeat)))


async def _rescue(pulse: Pulse, url: Location | None, key: Key, heartbeat: SendHeartbeat) -> None:
    queue, names = heartbeat.queue, heartbeat.holders
    connection = await Connection.open(url, key, check_history=False)
    try:
        while pulse.is_stalled and not wait_for_death(0):
            await _relieve(connection, pulse, heartbeat, await held_by(connection, queue, names))
            wait_for_death(_READ_EVERY_S)
        for _ in range(_LOOKS_AFTER_DEATH if wait_for_death(0) and pulse.running[0] else 0):
            await _give_back(connection, await held_by(connection, queue, names), pulse, "killed the worker")
            await asyncio.sleep(_READ_EVERY_S)
    finally:
        await connection.close()


def _is_worker_suspended() -> bool:
    """As by Ctrl-Z. Only Linux says."""
    with suppress(OSError):
        return Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[0] == "T"
    return False


async def _relieve(connection: Connection, pulse: Pulse, heartbeat: SendHeartbeat, jobs: list[Job]) -> None:
    """Send a heartbeat, and break off a handler whose time is up. If it is still stuck, give back what cannot wait."""
    started, is_suspended = pulse.started(), _is_worker_suspended()
    soon_ms = connection.now_ms() - connection.outage_ms + _READ_EVERY_S * SECOND

    def cannot_wait(job: Job) -> bool:
        if job.id not in started:
            is_spare = not job.task and releases_left(job, connection.account) > 0
            if is_spare and pulse.stalled_s > _RELEASE_AFTER_S:
                return True
        # A suspended worker is as silent as a dead one, so its jobs move on as soon, but with no slash.
        is_silent = is_suspended and 0 < job.heartbeat_ms < pulse.stalled_s * SECOND
        return is_silent or give_up_ms(job) < soon_ms

    late = jobs if pulse.must_leave else [job for job in jobs if job.state == "claimed" and cannot_wait(job)]
    lost: list[int] = []
    # With nothing started, silence is what keeps the worker's waiting claim from taking a job.
    if (ids := tuple(id for id in started if 0 < id < 2**63)[:MAX_ACTIVE]) and (jobs or not is_suspended):
        lost = (await connection.read(msgspec.structs.replace(heartbeat, started=ids))).stop
    is_time_up = pulse.running[0] in lost or any(job.id == pulse.running[0] for job in late)
    if (pulse.must_leave or is_time_up) and not wait_for_death(0):
        os.kill(os.getppid(), INTERRUPT)
        wait_for_death(_RECOVERY_S)
    if pulse.is_stalled:
        await _give_back(connection, late, pulse, "blocked the worker's event loop for too long")


async def _give_back(connection: Connection, jobs: list[Job], pulse: Pulse, deed: str) -> None:
    culprit = next((job.id for job in jobs if job.id == pulse.running[0]), None)
    own, other = pack_reason(f"the handler {deed}."), pack_reason(f"something other than this job {deed}.")
    started = pulse.started()

    def order(job: Job) -> Instruction:
        if job.state == "open":
            return WithdrawBid(job.task)
        if job.id in started:
            return FailJob(job.id, job.attempt, digest(own if job.id == culprit else other))
        pulse.has_released[0] = 1
        return ReleaseJob(job.id, job.attempt, job.holder)

    orders = [order(job) for job in jobs]
    for start in range(0, len(orders), MAX_INSTRUCTIONS):
        await connection.commit(orders[start : start + MAX_INSTRUCTIONS], [own, other])
    if jobs:
        log.warning("Gave back %d jobs: %s %s.", len(jobs), f"job {culprit}" if culprit else "something", deed)
