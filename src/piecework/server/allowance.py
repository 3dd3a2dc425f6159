"""Bounds on what one key, and all keys together, can make the server hold."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from piecework.protocol.errors import Refused


class Allowance:
    """Counts what each party has under way, in requests or bytes, and refuses it with `busy` past a limit.

    A party that holds nothing is always let in. Otherwise a few floods could use up the total and shut everyone out.
    """

    def __init__(self, per_party: int, in_all: int, complaint: str) -> None:
        self._per_party = per_party
        self._in_all = in_all
        self._complaint = complaint
        self._held: Counter[str] = Counter()
        self._total = 0

    @contextmanager
    def holding(self, party: str, amount: int) -> Iterator[None]:
        held = self._held[party]
        if held and (held + amount > self._per_party or self._total + amount > self._in_all):
            raise Refused("busy", f"{self._complaint}. Send it again in a moment.")
        self._held[party] += amount
        self._total += amount
        try:
            yield
        finally:
            self._total -= amount
            self._held[party] -= amount
            if not self._held[party]:
                del self._held[party]
