"""A committed entry, as the parts of the engine pass it on."""

import time
from dataclasses import dataclass, field

from piecework.protocol.delta import Delta
from piecework.protocol.events import Event
from piecework.protocol.records import Job, Task
from piecework.protocol.tally import Tallies
from piecework.store.pending import CommittedTransaction


@dataclass(eq=False)
class Commit:
    """The records in `delta` are the market's own objects and not copies, so they show later changes too."""

    position: int
    time_ms: int
    delta: Delta
    events: list[Event]
    transactions: list[CommittedTransaction]
    tallies: Tallies
    # The last values of the jobs and tasks that `delta` gives as gone.
    removed: list[Job | Task] = field(default_factory=list)
    # How long the write took.
    write_s: float = 0.0
    # How overdue the oldest deadline was, of those that the crank enforced in this entry.
    crank_lag_ms: int | None = None
    made_at: float = field(default_factory=time.monotonic)
