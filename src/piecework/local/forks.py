"""What a forked process has to let go of. It has its parent's objects and sockets, but none of its threads."""

import ctypes
import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child. It has to be quick, and must start no thread."""


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def notify_after_fork(owner: ForkAware) -> None:
    _aware.add(owner)


def abandon(*objects: object) -> None:
    """Keep objects from ever being finalized, even at exit.

    A child shares its parent's event loop with it in the kernel. If the child's copy of a connection were closed, the
    parent would hear no more from that connection.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _after_fork() -> None:
    for owner in list(_aware):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
