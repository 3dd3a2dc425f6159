"""Noticing that a run is failing."""

from collections import OrderedDict
from typing import Final

MOST_FAILURES_IN_A_ROW: Final = 20


class Streak:
    """Counts neighbours in the input. Failures take longest, so scattered ones would finish in a row, at the end."""

    def __init__(self, window: int) -> None:
        self._failed: OrderedDict[int, None] = OrderedDict()
        self._remembered = 2 * window + MOST_FAILURES_IN_A_ROW

    def is_too_long_with(self, number: int) -> bool:
        """Note that the item with this number has failed."""
        failed = self._failed
        failed[number] = None
        if len(failed) > self._remembered:
            failed.popitem(last=False)
        first = last = number
        while first - 1 in failed:
            first -= 1
        while last + 1 in failed:
            last += 1
        return last - first + 1 >= MOST_FAILURES_IN_A_ROW
