"""SIGINT drains, SIGTERM drains for a while, and a second signal gives everything back."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Final

_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Catcher:
    """A signal handler of ours, which knows the one that it replaced."""

    def __init__(self, number: int, action: Callable[[int], None]) -> None:
        self.number = number
        self.action: Callable[[int], None] | None = action
        self._previous = signal.signal(number, self) or signal.SIG_DFL

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.action is not None:
            self.action(number)
        else:
            # Another worker in this process has put this handler back.
            self.remove()
            signal.raise_signal(number)

    def remove(self) -> None:
        self.action = None
        current: object = signal.getsignal(self.number)
        if current is self:
            signal.signal(self.number, self._previous)


@contextmanager
def stop_on_signals(stop: Callable[[float], None], grace_s: float, *, pass_on: bool) -> Iterator[None]:
    """With `pass_on`, the program around the worker gets the signal once the worker has stopped."""
    received: list[int] = []

    def handle(number: int) -> None:
        received.append(number)
        stop(0 if len(received) > 1 else float("inf") if number == signal.SIGINT else grace_s)

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    # A closed terminal, unless the worker runs under nohup.
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    catchers = [_Catcher(number, handle) for number in numbers]
    try:
        yield
    finally:
        for catcher in catchers:
            catcher.remove()
    if received and pass_on:
        signal.raise_signal(received[0])


def leave_signals_to_the_worker() -> None:
    """A service manager signals every process at once, and it is for the worker to decide what stops."""
    # Unlike ignoring the signals, catching them is not passed on to the programs that handlers start.
    for number in (signal.SIGINT, signal.SIGTERM):
        _Catcher(number, lambda _: None)


# A process that a handler forks gets the usual handlers back, or `Pool.terminate()` would wait for it for ever.
# Signals are held across the fork, because Python drops one that arrives before the child has been set up.
_forking: Any = threading.local()


def _hold_signals() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _remove_catchers() -> None:
    for number in _STOP_SIGNALS:
        while isinstance(catcher := signal.getsignal(number), _Catcher):
            catcher.remove()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_remove_catchers)
