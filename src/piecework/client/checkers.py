"""Buying a second answer from another account, without waiting for ever when none is there."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Final

from msgspec.structs import replace

from piecework.client.errors import ResultTimeout
from piecework.client.handle import Deadline, deadline_in
from piecework.client.job import FAILED, UNANSWERED, AsyncJob
from piecework.client.session import Session
from piecework.protocol.attachments import needs_for_parts
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateJob
from piecework.protocol.queries import CountTakers

_LOOK_AGAIN_S: Final = 1.0
_TAKERS_KEPT_S: Final = 0.1
_HIGHEST_PRIORITY: Final = 255
# So many, because a liar answers bad payloads too, and honest workers then fail its checks.
_MOST_MISSED_CHECKS: Final = 40


class Checkers:
    """The accounts that could do a job like `template`, and the jobs that have been put to them."""

    def __init__(self, session: Session, template: CreateJob) -> None:
        self._session, self._template = session, template
        self._unanswered: set[int] = set()
        self._posting: set[asyncio.Task[AsyncJob]] = set()
        self._takers: set[str] = set()
        self._takers_until = 0.0
        self._reading = asyncio.Lock()
        # How many checks each account has failed since its last result. One that it leaves alone counts as all of them.
        self._missed: Counter[str] = Counter()

    async def takers(self, but_not: Collection[str]) -> set[str]:
        """The accounts that would take such a job now or soon."""
        job = self._template
        async with self._reading:
            if time.monotonic() > self._takers_until:
                query = CountTakers(job.queue, job.kind, job.reward)
                if job.needs:
                    query = replace(query, needs=json.dumps(job.needs))
                found = (await self._session.connection.read(query)).workers
                self._takers = set(found).intersection(job.workers or found).difference(job.exclude)
                self._takers_until = time.monotonic() + _TAKERS_KEPT_S
        return {worker for worker in self._takers.difference(but_not) if self._missed[worker] < _MOST_MISSED_CHECKS}

    def count_only_readers_of_parts(self) -> None:
        """From now on, a worker that cannot read a payload with parts is no taker."""
        self._template = replace(self._template, needs=needs_for_parts(self._template.needs))

    def note_active(self, workers: Iterable[str | None]) -> None:
        for worker in workers:
            del self._missed[worker or ""]

    async def post(self, payload: Any, key: str | None, but_not: Collection[str], *, is_check: bool) -> AsyncJob:
        """It goes before the creator's other jobs. A check is open even to a worker that is at its limit."""
        create = replace(
            self._template,
            idempotency_key=key,
            exclude=tuple(sorted({*self._template.exclude, *but_not})),
            priority=_HIGHEST_PRIORITY,
            newcomer_limit=None if is_check else self._template.newcomer_limit,
        )
        create, attachment, _ = await self._session.attach(create, payload)

        async def post() -> AsyncJob:
            record, _, receipt = await self._session.create(create, attachment)
            self._unanswered.add(record.id)
            return AsyncJob(self._session, record, receipt.position, payload)

        self._posting.add(posting := asyncio.create_task(post()))
        posting.add_done_callback(self._posting.discard)
        return await asyncio.shield(posting)

    async def unanswered(self) -> set[int]:
        """The jobs that may still be open, with those that are on their way to the market."""
        await asyncio.gather(*self._posting, return_exceptions=True)
        return self._unanswered

    async def wait_for(self, job: AsyncJob, deadline: Deadline | None = None) -> None:
        """A check is cancelled once nobody is there to take it, or nobody has for a whole timeout."""
        self._unanswered.add(job.id)
        is_check, loop = job.record.newcomer_limit is None, asyncio.get_running_loop()
        offered_at = loop.time()
        while job.state in UNANSWERED:
            next_look = deadline_in(_LOOK_AGAIN_S) if is_check else None
            if deadline and next_look and deadline.at < next_look.at:
                await job._until(lambda: job.state not in UNANSWERED, deadline)
            with suppress(ResultTimeout):
                await job._until(lambda: job.state not in UNANSWERED, next_look)
            if job.state == "claimed":
                offered_at = loop.time()
            elif job.state == "open":
                takers = await self.takers(job.record.exclude)
                if not takers or loop.time() - offered_at > job.record.timeout_ms / 1000:
                    self._missed.update(dict.fromkeys(takers, _MOST_MISSED_CHECKS))
                    with suppress(Refused):
                        await job.cancel()
        self._unanswered.discard(job.id)
        self._missed.update(job.record.failed_by if is_check else ())
        if job.state not in FAILED:
            self.note_active([job.worker])
