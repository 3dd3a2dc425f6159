"""The order book: open jobs, best first. It is an index, and is rebuilt from the jobs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from typing import Final

from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job

_ID_MASK: Final = MAX_INTEGER
_SWEEP_SLACK: Final = 10_000


class Book:
    """A heap of ranks per queue and kind. A job that stops being open leaves its rank behind until that surfaces."""

    def __init__(self, jobs: dict[int, Job]) -> None:
        self._jobs = jobs
        self._heaps: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._delayed: list[tuple[int, int]] = []
        self._abandoned = 0
        # The queues and kinds that gained a job since the engine last took this.
        self.fresh: set[tuple[str, str]] = set()

    def offer(self, job: Job, now_ms: int) -> None:
        if job.not_before > now_ms:
            heappush(self._delayed, (job.not_before, job.id))
            return
        # One integer sorts as (highest reward, highest priority, lowest id), in a third of a tuple's memory.
        heappush(self._heaps[job.queue][job.kind], job.id - ((job.reward << 8 | job.priority) << 64))
        self.fresh.add((job.queue, job.kind))

    def abandon(self, now_ms: int) -> None:
        """Note that an offered job was taken or cancelled by its id, and sweep once such leftovers are many."""
        self._abandoned += 1
        if self._abandoned > len(self._jobs) + _SWEEP_SLACK:
            self.rebuild(now_ms)

    def rebuild(self, now_ms: int) -> None:
        self._heaps.clear()
        self._delayed.clear()
        self._abandoned = 0
        for job in self._jobs.values():
            if job.state == "open" and not job.task:
                self.offer(job, now_ms)

    @property
    def next_release_ms(self) -> int | None:
        return self._delayed[0][0] if self._delayed else None

    def release(self, now_ms: int) -> None:
        """Offer the delayed jobs whose time has come."""
        while self._delayed and self._delayed[0][0] <= now_ms:
            job = self._jobs.get(heappop(self._delayed)[1])
            if job is not None and job.state == "open":
                self.offer(job, now_ms)

    def best_first(self, queue: str, kinds: Iterable[str] | None, min_reward: int, now_ms: int) -> Iterator[Job]:
        """The jobs that fit. The caller claims each one before it asks for the next."""
        by_kind, jobs = self._heaps[queue], self._jobs
        wanted = by_kind if kinds is None else set(kinds)
        tops = [(by_kind[kind][0], kind) for kind in wanted if by_kind.get(kind)]
        heapify(tops)
        while tops:
            rank, kind = tops[0]
            job = jobs.get(rank & _ID_MASK)
            if job is not None and job.state == "open" and job.not_before <= now_ms:
                if job.reward < min_reward:
                    return
                yield job
            heap = by_kind[kind]
            heappop(heap)
            if heap:
                heapreplace(tops, (heap[0], kind))
            else:
                del by_kind[kind]
                heappop(tops)
