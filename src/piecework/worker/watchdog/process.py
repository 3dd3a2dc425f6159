"""The watchdog's process. It only reads a few numbers, and loads the client when it has something to do."""

import pickle
import signal
import sys
from typing import Final

from piecework.worker.watchdog.pulse import Pulse, wait_for_death

_LOOK_S: Final = 0.2


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pulse = Pulse(int(sys.argv[1]))
    url, seed, heartbeat = pickle.load(sys.stdin.buffer)
    while True:
        is_dead = wait_for_death(_LOOK_S)
        # A worker that is killed from outside may be started again, and then goes on with what it held.
        if pulse.running[0] if is_dead else pulse.is_stalled:
            from piecework.worker.watchdog.rescue import rescue

            rescue(pulse, url, seed, heartbeat)
        if is_dead:
            return
