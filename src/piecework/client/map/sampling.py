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
    # Whether that is because no other account can check them.
    is_uncheckable: bool = False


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
        # The samples whose payloads no other account could do.
        self._tried: set[T] = set()

    def draw(self, trusted_size: float, *, flush: bool, is_last: bool) -> list[Lot[T]]:
        """The lots to check next, at most one more than were drawn before, so that a newcomer's first lie costs little.

        With `flush`, a lot that is not full is taken too, and is checked with a chance that keeps the share. The
        `is_last` one always is, since no later check could find its worker out.
        """
        lots: list[Lot[T]] = []
        size, chance = _lot_size_after(self.passed, trusted_size), self._chance
        while self.held and len(lots) <= self.passed + len(self._tried) and (flush or len(self.held) >= size):
            wanted = floor(size + chance.random())
            results = [self.held.popleft() for _ in range(min(wanted, len(self.held)))]
            if not (is_last or chance.random() * wanted < len(results)):
                lots.append(Lot(results, None))
            elif untried := [result for result in results if result not in self._tried]:
                lots.append(Lot(results, chance.choice(untried)))
            else:
                lots.append(Lot(results, None, is_uncheckable=True))
        return lots

    def release(self, lot: Lot[T]) -> list[T]:
        self.passed += lot.sample is not None
        if self._tried:
            self._tried.difference_update(lot.results)
        return lot.results

    def try_again(self, lot: Lot[T]) -> None:
        """A liar answers even what nobody else can, so the lot waits behind the rest for another sample."""
        assert lot.sample is not None
        self._tried.add(lot.sample)
        self.held += lot.results
