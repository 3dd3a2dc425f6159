"""Which waiting jobs go to a handler together."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Final

from piecework.worker.messages import Work

_MOST_REMEMBERED: Final = 10_000


class Batches:
    """A batch that fails as a whole is run again in halves, until the payload that causes it fails alone."""

    def __init__(self) -> None:
        # By job, the most jobs that it may be run with.
        self._limits: OrderedDict[int, int] = OrderedDict()

    def take(self, ready: deque[Work], size: int) -> list[Work]:
        """The first job and others like it. They have one creator, since a batch shares its log and its errors."""
        first, taken, passed = ready[0][0], list[Work](), list[Work]()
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
