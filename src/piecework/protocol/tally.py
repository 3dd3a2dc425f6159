"""The figures of a report: what became of jobs, and of the money that they moved."""

from collections.abc import Iterable
from operator import add
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from piecework.protocol.fields import Amount
from piecework.protocol.limits import MAX_INTEGER

K = TypeVar("K")

# The queue, kind, creator and worker of the jobs that a tally is about. The worker is empty where there was none.
Group = tuple[str, str, str, str]


class Tally(Struct, array_like=True, gc=False):
    """Counts and sums, each at the time when it happened. An auction's jobs count from when its bidding closes.

    Creators `spent` what workers `earned` plus the operator's `fees`. Of what was `slashed` from stakes, in `slashes`
    times, creators got `compensation`, and the rest went to the crank or the operator. `bonds` went from creators
    that lost a dispute to their workers.
    """

    posted: int = 0
    completed: int = 0
    expired: int = 0
    cancelled: int = 0
    spent: Amount = 0
    earned: Amount = 0
    fees: Amount = 0
    slashes: int = 0
    slashed: Amount = 0
    compensation: Amount = 0
    bonds: Amount = 0


Tallies = dict[Group, Tally]


class Sums(dict[K, list[int]]):
    """Adds up tallies under any keys."""

    def add(self, key: K, tally: Tally) -> None:
        known = self.get(key)
        self[key] = list(astuple(tally) if known is None else map(add, known, astuple(tally)))

    def tally(self, key: K) -> Tally:
        """The same money can be earned over and over, so a sum stops at the largest integer."""
        return Tally(*(min(value, MAX_INTEGER) for value in self.get(key, ())))


def merged(parts: Iterable[Tallies]) -> Tallies:
    sums = Sums[Group]()
    for part in parts:
        for group, tally in part.items():
            sums.add(group, tally)
    return {group: sums.tally(group) for group in sums}
