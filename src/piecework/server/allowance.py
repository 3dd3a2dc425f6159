"""Bounds on what one key, and all keys together, can make the server hold."""

from msgspec import Struct

from piecework.protocol.errors import Refused
from piecework.protocol.limits import MIB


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


class Allowances:
    """The API's allowances, which HTTP and the channels share."""

    def __init__(self) -> None:
        self.requests = Allowance(4096, 65_536, "too many requests are under way")
        # A body counts from its first byte to its answer. Small ones count apart, so that uploads never block them.
        self.small_bodies = Allowance(32 * MIB, 128 * MIB, "too many transactions are under way")
        self.large_bodies = Allowance(96 * MIB, 384 * MIB, "too many large requests are under way")
        # Heartbeats count apart, or a worker that is busy sending results could be slashed for silence.
        self.queries = Allowance(32 * MIB, 128 * MIB, "too many heartbeats and reports are under way")
        self.large_replies = Allowance(64 * MIB, 256 * MIB, "too many large replies are still being read")
