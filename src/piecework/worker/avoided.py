"""The work that a worker does not take just now. Claims, bids and the jobs in hand all go by it."""

from typing import NamedTuple

from piecework.protocol.records import Job, Task
from piecework.worker.pauses import Scope


class Avoided(NamedTuple):
    """`creators` are those that the user named, and then those whose disputes have piled up."""

    creators: tuple[str, ...] = ()
    paused: tuple[Scope, ...] = ()

    def covers(self, work: Job | Task) -> bool:
        return work.creator in self.creators or (work.creator, work.kind) in self.paused or self.covers_kind(work.kind)

    def covers_kind(self, kind: str) -> bool:
        return (None, kind) in self.paused
