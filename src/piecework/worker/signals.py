"""SIGINT drains, SIGTERM drains for a while, and a second signal gives everything back."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stop_on_signals(stop: Callable[[float], None], grace_s: float, *, pass_on: bool) -> Iterator[None]:
    """With `pass_on`, the program around the worker gets the signal once the worker has stopped."""
    received: list[int] = []
    is_over = False

    def handle(number: int, _: FrameType | None) -> None:
        if is_over:
            # Another worker in this process has put this handler back.
            signal.signal(number, previous[number])
            signal.raise_signal(number)
            return
        received.append(number)
        stop(0 if len(received) > 1 else float("inf") if number == signal.SIGINT else grace_s)

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    # A closed terminal, unless the worker runs under nohup.
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    previous = {int(number): signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        is_over = True
        for number, handler in previous.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
    if received and pass_on:
        signal.raise_signal(received[0])
