"""What a chain's vault holds, against what the market owes."""

from typing import Self

from msgspec import Struct

from piecework.protocol.fields import Amount
from piecework.rules.market import Market


class Reserves(Struct, frozen=True, kw_only=True):
    """Base units, with the `supply` as it was at `read_ms`. A sound vault's `tokens` cover the other three amounts."""

    tokens: Amount
    supply: Amount
    # Withdrawn in the market, and still in the vault.
    uncollected: Amount
    # Deposited on the chain, and in no wallet yet.
    uncredited: Amount
    frozen: bool
    read_ms: int

    @classmethod
    def of(cls, market: Market, *, tokens: int, deposited: int, paid: int, frozen: bool, read_ms: int) -> Self:
        """`deposited` and `paid` are the vault's totals, read no earlier than `market` was."""
        supply, credited = market.totals.supply, market.totals.credited
        return cls(
            tokens=tokens,
            supply=supply,
            uncollected=max(credited - supply - paid, 0),
            uncredited=max(deposited - credited, 0),
            frozen=frozen,
            read_ms=read_ms,
        )

    @property
    def shortfall(self) -> int:
        """What the vault lacks. A frozen one empties as holders escape, so it has none."""
        return 0 if self.frozen else max(self.supply + self.uncollected + self.uncredited - self.tokens, 0)
