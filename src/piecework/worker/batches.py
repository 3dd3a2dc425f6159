"""Which waiting jobs go to a handler together."""

from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from typing import Final

from piecework.worker.messages import Work

_MOST_REMEMBERED: Final = 10_000


class Batches:
    """A batch that fails as a whole is run again in halves, until the payload that causes it fails alone."""

    def __init__(self, sizes: dict[str, int]) -> None:
        # The most jobs in a call, for the kinds whose handlers take batches.
        self.sizes = sizes
        # By slot, the jobs of the call that it is running.
        self.running: dict[object, list[Work]] = {}
        # By job, the most jobs that it may be run with.
        self._limits: OrderedDict[int, int] = OrderedDict()

    def calls_for(self, kind: str, jobs: int) -> int:
        return -(-jobs // self.sizes.get(kind, 1))

    def sharing(self, ready: deque[Work]) -> int:
        """How many of the running and the ready jobs need no slot of their own."""
        if not self.sizes:
            return 0
        waiting = Counter(job.kind for job, _ in ready)
        running = sum(len(call) - 1 for call in self.running.values() if call)
        return running + sum(jobs - self.calls_for(kind, jobs) for kind, jobs in waiting.items())

    def take(self, ready: deque[Work]) -> list[Work]:
        """The first job and others like it. They have one creator, since a batch shares its log and its errors."""
        first, taken, passed = ready[0][0], list[Work](), list[Work]()
        size = self.sizes.get(first.kind, 1)
        limit = self._limits.get(first.id, size)
        while ready and len(taken) < limit:
            job = ready[0][0]
            is_alike = (job.kind, job.creator, self._limits.get(job.id, size)) == (first.kind, first.creator, limit)
            (taken if is_alike else passed).append(ready.popleft())
        ready.extendleft(reversed(passed))
        return taken

    def limit(self, works: Sequence[Work], size: int) -> None:
        for job, _ in works:
            self._limits[job.id] = size
        while len(self._limits) > _MOST_REMEMBERED:
            self._limits.popitem(last=False)
