"""The book: the open jobs, best first. It is only an index, and is rebuilt from the jobs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from typing import Final

from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job

_ID_MASK: Final = MAX_INTEGER
_SWEEP_SLACK: Final = 10_000


class Book:
    """Finds the best open job for a claim.

    Each queue and kind has a heap of ranks: integers that sort jobs from best to worst. The rank of a job that is no
    longer open stays in its heap until it comes to the top.
    """

    def __init__(self, jobs: dict[int, Job]) -> None:
        self._jobs = jobs
        self._heaps: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        # For claims of any kind: a heap per queue with, for each kind, a rank that is at least as good as its best.
        self._tops: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        self._delayed: list[tuple[int, int]] = []
        self._abandoned = 0
        # The queues and kinds that gained a job since the engine last took this.
        self.fresh: set[tuple[str, str]] = set()

    def offer(self, jobs: Iterable[Job], now_ms: int) -> None:
        queue = kind = ""
        reward = priority = worth = 0
        heap: list[int] = []
        for job in jobs:
            if job.not_before > now_ms:
                heappush(self._delayed, (job.not_before, job.id))
                continue
            if job.reward != reward or job.priority != priority or job.kind != kind or job.queue != queue:
                queue, kind, reward, priority = job.queue, job.kind, job.reward, job.priority
                # One integer sorts as (highest reward, highest priority, lowest id), in a third of a tuple's memory.
                heap, worth = self._heaps[queue][kind], (reward << 8 | priority) << 64
                self.fresh.add((queue, kind))
            heappush(heap, rank := job.id - worth)
            if heap[0] is rank:
                self._note_top(queue, kind, rank)

    def _note_top(self, queue: str, kind: str, rank: int) -> None:
        by_kind, tops = self._heaps[queue], self._tops[queue]
        heappush(tops, (rank, kind))
        if len(tops) > 2 * len(by_kind):
            self._tops[queue] = _tops_of(by_kind, by_kind)

    def abandon(self, now_ms: int) -> None:
        """Note that an offered job was taken or cancelled by its id, which leaves its rank. Many cause a rebuild."""
        self._abandoned += 1
        if self._abandoned > len(self._jobs) + _SWEEP_SLACK:
            self.rebuild(now_ms)

    def rebuild(self, now_ms: int) -> None:
        self._heaps.clear()
        self._tops.clear()
        self._delayed.clear()
        self._abandoned = 0
        self.offer((job for job in self._jobs.values() if job.state == "open" and not job.task), now_ms)

    @property
    def next_release_ms(self) -> int | None:
        return self._delayed[0][0] if self._delayed else None

    def release(self, now_ms: int) -> None:
        """Offer the delayed jobs whose time has come."""
        while self._delayed and self._delayed[0][0] <= now_ms:
            job = self._jobs.get(heappop(self._delayed)[1])
            if job is not None and job.state == "open":
                self.offer([job], now_ms)

    def best_first(self, queue: str, kinds: Iterable[str] | None, min_reward: int, now_ms: int) -> Iterator[Job]:
        """The jobs that fit. Asking for the next removes the one before from the book, so claim that one first."""
        by_kind, jobs = self._heaps[queue], self._jobs
        taken = None
        tops = self._tops[queue] if kinds is None else _tops_of(by_kind, by_kind.keys() & kinds)
        while tops:
            kind = tops[0][1]
            if tops[0] in tops[1:3]:
                # A kind that was listed twice would otherwise cost twice for every job.
                heappop(tops)
                continue
            heap, runner_up = by_kind.get(kind), min(tops[1:3], default=(MAX_INTEGER,))[0]
            while heap and heap[0] <= runner_up:
                job = jobs.get(heap[0] & _ID_MASK)
                # A job that was offered again may have left an equal rank behind.
                if job is not None and job is not taken and job.state == "open" and job.not_before <= now_ms:
                    if job.reward < min_reward:
                        return
                    yield (taken := job)
                heappop(heap)
            if heap:
                heapreplace(tops, (heap[0], kind))
            else:
                by_kind.pop(kind, None)
                heappop(tops)


def _tops_of(by_kind: dict[str, list[int]], kinds: Iterable[str]) -> list[tuple[int, str]]:
    tops = [(by_kind[kind][0], kind) for kind in kinds]
    heapify(tops)
    return tops
