"""Tells a worker that one of its handlers waits for other jobs, which the same worker may have to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Gets 1 when a wait begins, and -1 when it ends.
Listener = Callable[[int], None]


class Handlers:
    # The worker's package sets this. It finds the listener of the handler that is calling, if one is.
    find_listener: Callable[[], Listener | None] = staticmethod(lambda: None)


@contextmanager
def for_jobs() -> Iterator[None]:
    """Put this round a wait for a job or a task. Outside a handler it does nothing."""
    listener = Handlers.find_listener() or (lambda _: None)
    listener(1)
    try:
        yield
    finally:
        listener(-1)
