"""Bounds on what one key, and all keys together, can make the server hold."""

from msgspec import Struct

from piecework.protocol.errors import Refused


class Allowance:
    """Counts what each party has under way, in requests or bytes, and refuses it with `busy` past a limit.

    A party that holds nothing is always let in. Otherwise a few floods could use up the total and shut everyone out.
    """

    def __init__(self, per_party: int, in_all: int, complaint: str) -> None:
        self._per_party = per_party
        self._in_all = in_all
        self._complaint = complaint
        self._held: dict[str, int] = {}
        self._total = 0

    def holding(self, party: str, amount: int) -> "_Hold":
        """For a `with` block, at whose end the amount is released."""
        held = self._held.get(party, 0)
        if held and (held + amount > self._per_party or self._total + amount > self._in_all):
            raise Refused("busy", f"{self._complaint}. Send it again in a moment.")
        self._held[party] = held + amount
        self._total += amount
        return _Hold(self, party, amount)

    def release(self, party: str, amount: int) -> None:
        self._total -= amount
        if held := self._held.pop(party) - amount:
            self._held[party] = held


class _Hold(Struct):
    """Every request has one or two, and `contextmanager` would take several times as long."""

    allowance: Allowance
    party: str
    amount: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.allowance.release(self.party, self.amount)
