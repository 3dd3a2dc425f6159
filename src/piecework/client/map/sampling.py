"""Which of a worker's results to check."""

from collections import deque
from math import ceil, floor
from random import Random
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Lot(NamedTuple, Generic[T]):
    """Results of one worker that wait for the check of one of them. With no `sample`, they go unchecked."""

    results: list[T]
    sample: T | None


def lot_size_for(verify: bool | float, slash: int, reward: int) -> float:
    """For how many of a trusted worker's results one check is enough, unless `verify` gives the share.

    A lie saves its worker a reward at most. If it is drawn, it costs that reward and the slash, and the worker loses
    the rest of the run, which is counted as one more reward.
    """
    return 2 + slash // reward if verify is True else 1 / verify


def _lot_size_after(passed: int, trusted_size: float) -> float:
    return min(1 + passed // 2, trusted_size)


def checks_needed(results: int, trusted_size: float) -> int:
    """How many of an honest worker's results are checked."""
    checks, left = 0, float(results)
    while left > 0 and (size := _lot_size_after(checks, trusted_size)) < trusted_size:
        checks, left = checks + 1, left - size
    return checks + max(0, ceil(left / trusted_size))


class Sampler(Generic[T]):
    """Holds one worker's results, and cuts them into lots. The lots grow as the worker passes checks."""

    def __init__(self, chance: Random) -> None:
        self._chance = chance
        self.held: deque[T] = deque()
        self.passed = 0

    def draw(self, trusted_size: float, *, flush: bool, is_last: bool) -> list[Lot[T]]:
        """The lots to check next, at most one more than have passed, so that a newcomer's first lie costs little.

        With `flush`, a lot that is not full is taken too, and is checked with a chance that keeps the share. The
        `is_last` one always is, since no later check could find its worker out.
        """
        lots: list[Lot[T]] = []
        size, chance = _lot_size_after(self.passed, trusted_size), self._chance
        while self.held and len(lots) <= self.passed and (flush or len(self.held) >= size):
            wanted = floor(size + chance.random())
            results = [self.held.popleft() for _ in range(min(wanted, len(self.held)))]
            is_checked = is_last or chance.random() * wanted < len(results)
            lots.append(Lot(results, chance.choice(results) if is_checked else None))
        return lots
