"""The four workers of `piecework demo`. Each is an ordinary worker, started with `piecework worker`."""

import math
import os
import signal
import time

from piecework.worker.worker import Worker


def smallest_factor(number: int) -> int:
    return next(divisor for divisor in range(3, number + 1, 2) if number % divisor == 0)


def count_primes(below: int) -> int:
    sieve = bytearray([0, 0]) + bytearray([1]) * (below - 2)
    for number in range(2, math.isqrt(below) + 1):
        if sieve[number]:
            sieve[number * number :: number] = bytes(len(range(number * number, below, number)))
    return sum(sieve)


_WORKER_PID = os.getpid()
honest, upright, mortal, liar = Worker(), Worker(), Worker(), Worker()

honest.handler("factor")(smallest_factor)
upright.handler("factor")(smallest_factor)
honest.handler("primes", bid="1.5")(count_primes)
mortal.handler("primes", bid="1.8")(count_primes)


@mortal.handler("factor")
def kill_the_worker(number: int) -> None:
    """Kill the whole worker. If only this handler's process died, the worker would give the job back unharmed."""
    # A job that the market has not heard of as started would go back with no slash.
    time.sleep(1)
    os.kill(_WORKER_PID, signal.SIGKILL)


@liar.handler("factor")
def guess_a_factor(number: int) -> int:
    time.sleep(1)
    return math.isqrt(number)


@liar.handler("primes", bid="0.9")
def estimate_primes(below: int) -> int:
    return round(below / math.log(below))
