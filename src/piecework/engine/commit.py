"""A committed entry, as the parts of the engine pass it on."""

import time
from dataclasses import dataclass, field

from piecework.protocol.delta import Delta
from piecework.protocol.events import Event
from piecework.store.pending import CommittedTransaction


@dataclass(eq=False)
class Commit:
    """The records in `delta` are the live ones, so they show later changes too."""

    position: int
    time_ms: int
    delta: Delta
    events: list[Event]
    transactions: list[CommittedTransaction]
    # How long until it was known to be on disk, and how late the oldest thing that was due in it was cranked.
    write_s: float = 0.0
    crank_lag_ms: int | None = None
    made_at: float = field(default_factory=time.monotonic)
