"""The results and give-backs that the market does not have yet, and the order in which they use the link."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate
from typing import Final, Literal, NamedTuple

from piecework.client.outbox import BATCH_BYTES
from piecework.protocol.instructions import Instruction, SubmitResult
from piecework.protocol.limits import MAX_INSTRUCTIONS, SECOND
from piecework.protocol.records import Job
from piecework.worker.context import give_up_ms
from piecework.worker.link import SMALL_BYTES, Link

MOST_IN_FLIGHT: Final = 3
# Leaves room for two claims and a new `max_active`.
_MOST_ANSWERS: Final = MAX_INSTRUCTIONS - 3
# Uploads share the link, so with more than this under way each would only arrive later.
_IN_FLIGHT_S: Final = 1.0
_QUICK_S: Final = 0.1

# Each has its own limit of transactions under way, so that none waits for a slower one.
Speed = Literal["urgent", "quick", "slow"]


@dataclass(eq=False)
class Batch:
    """The answers in one transaction. A slow one carries no claim, so it can be broken off."""

    speed: Speed
    jobs: list[Job]
    instructions: list[Instruction]
    # One for each job, and empty if it has none.
    attachments: list[bytes]
    size: int
    # The jobs that have been given back or lost since it was sent.
    dropped: set[int] = field(default_factory=set)
    task: asyncio.Task[None] | None = None
    # Whether a near deadline has already had it sent again.
    is_hurried: bool = False


class _Urgent(NamedTuple):
    job: Job
    instruction: Instruction
    attachment: bytes


def _submissions(jobs: list[Job], results: list[bytes]) -> list[Instruction]:
    pairs = zip(jobs, results, strict=True)
    return [SubmitResult(job.id, sha256(result).digest(), job.retry_count + 1) for job, result in pairs]


class Answers:
    """Give-backs go first. Results go in order, but small ones pass large ones, and any passes one that is too late."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # The results that wait for the link. `HeldJobs` appends to these itself, which saves a call for each job.
        self.jobs: list[Job] = []
        self.results: list[bytes] = []
        self.unsent_bytes = 0
        self._urgent: list[_Urgent] = []
        self._batches: set[Batch] = set()
        self._most_at_once = _MOST_ANSWERS

    @property
    def unsent(self) -> int:
        return len(self.jobs) + len(self._urgent)

    @property
    def in_flight(self) -> int:
        return sum(len(batch.instructions) for batch in self._batches)

    @property
    def bytes_in_flight(self) -> int:
        return sum(batch.size for batch in self._batches)

    def results_owed(self) -> Iterator[Job]:
        """The jobs whose results have not arrived, and for whose deadlines something can still be done."""
        yield from self.jobs
        for batch in self._batches:
            if batch.speed != "urgent" and not batch.is_hurried:
                yield from (job for job in batch.jobs if job.id not in batch.dropped) if batch.dropped else batch.jobs

    def add_urgent(self, job: Job, instruction: Instruction, attachment: bytes = b"") -> None:
        self._urgent.append(_Urgent(job, instruction, attachment))

    def next_batch(self, running_ms: int, *, may_be_quick: bool) -> Batch | None:
        """What to send now, if anything. It counts as in flight until `ended`."""
        if batch := self._next_urgent() or self._next_results(running_ms, may_be_quick):
            self._batches.add(batch)
        return batch

    def _count(self, speed: Speed) -> int:
        return sum(batch.speed == speed for batch in self._batches)

    def _next_urgent(self) -> Batch | None:
        if not self._urgent or self._count("urgent") >= MOST_IN_FLIGHT:
            return None
        taken, self._urgent = self._urgent[: self._most_at_once], self._urgent[self._most_at_once :]
        attachments = [each.attachment for each in taken]
        jobs, instructions = [each.job for each in taken], [each.instruction for each in taken]
        return Batch("urgent", jobs, instructions, attachments, sum(map(len, attachments)))

    def _next_results(self, running_ms: int, may_be_quick: bool) -> Batch | None:
        if not self.jobs:
            return None
        up, in_flight = self._link.up, self.bytes_in_flight
        most_bytes, quick_bytes = (
            min(up.carries(_IN_FLIGHT_S), BATCH_BYTES),
            max(SMALL_BYTES, up.bytes_per_s * _QUICK_S),
        )
        if self._count("slow") < MOST_IN_FLIGHT and in_flight < up.carries(_IN_FLIGHT_S):
            self._put_off_hopeless(running_ms, in_flight)
            sizes = list(accumulate(map(len, self.results[: self._most_at_once])))
            count = min(bisect_left(sizes, most_bytes) + 1, len(sizes))
        else:
            self._bring_small_forward()
            sizes = list(accumulate(map(len, self.results[: self._most_at_once])))
            count, quick_bytes = bisect_left(sizes, SMALL_BYTES), SMALL_BYTES
        if not count or ((size := sizes[count - 1]) <= quick_bytes and not may_be_quick):
            return None
        jobs, results = self.jobs[:count], self.results[:count]
        del self.jobs[:count], self.results[:count]
        self.unsent_bytes -= size
        return Batch("quick" if size <= quick_bytes else "slow", jobs, _submissions(jobs, results), results, size)

    def _put_off_hopeless(self, running_ms: int, bytes_ahead: int) -> None:
        """Otherwise each result in a long line would be cut off at its deadline, and make the next one as late."""
        for at, (job, result) in enumerate(zip(self.jobs, self.results, strict=True)):
            if running_ms + (bytes_ahead + len(result)) * SECOND / self._link.up.bytes_per_s < give_up_ms(job):
                if at:
                    self.jobs[:] = self.jobs[at:] + self.jobs[:at]
                    self.results[:] = self.results[at:] + self.results[:at]
                return

    def _bring_small_forward(self) -> None:
        pairs = sorted(zip(self.jobs, self.results, strict=True), key=lambda pair: len(pair[1]) >= SMALL_BYTES)
        self.jobs[:], self.results[:] = [job for job, _ in pairs], [result for _, result in pairs]

    def ended(self, batch: Batch) -> None:
        self._batches.discard(batch)
        if not (self._batches or self.unsent):
            self._most_at_once = _MOST_ANSWERS

    def split(self, batch: Batch) -> None:
        """The market has refused a transaction for one of its results. Send them again, fewer at a time."""
        self._most_at_once = max(1, len(batch.instructions) // 2)
        for job, instruction, attachment in zip(batch.jobs, batch.instructions, batch.attachments, strict=True):
            if batch.speed == "urgent":
                self.add_urgent(job, instruction, attachment)
            elif job.id not in batch.dropped:
                self.jobs.append(job)
                self.results.append(attachment)
                self.unsent_bytes += len(attachment)

    def hurry(self, ids: set[int]) -> list[tuple[Job, int]]:
        """Deadlines are near. Small results get a last try. The rest are dropped, and returned with their sizes."""
        for batch in self._batches:
            if batch.size <= SMALL_BYTES and not batch.is_hurried and any(job.id in ids for job in batch.jobs):
                batch.is_hurried = True
                self._link.resend_silent()
        dropped, room = [], self._link.up.carries(_QUICK_S)
        for job, result in self.drop(ids):
            if len(result) <= min(room, SMALL_BYTES):
                room -= len(result)
                self.add_urgent(job, _submissions([job], [result])[0], result)
            else:
                dropped.append((job, len(result)))
        return dropped

    def drop(self, ids: set[int]) -> list[tuple[Job, bytes]]:
        """Forget the results of these jobs, and break off the uploads that have no others."""
        pairs = list(zip(self.jobs, self.results, strict=True))
        dropped = [pair for pair in pairs if pair[0].id in ids]
        self.jobs[:] = [job for job, _ in pairs if job.id not in ids]
        self.results[:] = [result for job, result in pairs if job.id not in ids]
        self.unsent_bytes = sum(map(len, self.results))
        for batch in [each for each in self._batches if each.speed != "urgent" and each.size > SMALL_BYTES]:
            gone = ids - batch.dropped
            dropped += [pair for pair in zip(batch.jobs, batch.attachments, strict=True) if pair[0].id in gone]
            batch.dropped |= ids & {job.id for job in batch.jobs}
            if len(batch.dropped) == len(batch.jobs) and batch.speed == "slow" and batch.task is not None:
                batch.task.cancel()
        return dropped
