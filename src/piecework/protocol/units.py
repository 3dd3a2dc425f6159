"""Amounts and durations, between what people write and the integers that the market counts in."""

import math
from datetime import timedelta
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation, Overflow
from typing import Annotated

from msgspec import Meta, Struct

from piecework.protocol.errors import Refused
from piecework.protocol.limits import DAY, HOUR, MAX_INTEGER, MINUTE, SECOND

Tokens = Decimal | str | int
Seconds = float | timedelta

DURATION_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}

# The caller's own decimal context may round, and money must not.
_EXACT = Context(prec=60, traps=[Inexact, InvalidOperation, Overflow])


class Token(Struct, frozen=True):
    """What a market's amounts are counted in."""

    symbol: Annotated[str, Meta(pattern=r"^\w{1,12}$(?!\n)")] = "CR"
    decimals: Annotated[int, Meta(ge=0, le=18)] = 6

    def to_units(self, tokens: Tokens) -> int:
        """The base units in `tokens`. Never rounds."""
        if isinstance(tokens, bool) or not isinstance(tokens, Decimal | str | int):
            raise Refused("invalid", f'{tokens!r} is not an exact amount. Give a string or a Decimal, such as "0.25".')
        try:
            units = Decimal(tokens, _EXACT).scaleb(self.decimals, _EXACT)
            in_range = 0 <= units <= MAX_INTEGER
        except DecimalException:
            raise Refused("invalid", f"{tokens!r} is not an amount. Write it like 0.25.") from None
        if not in_range:
            raise Refused("invalid", f"{tokens} is out of range: an amount is 0 to {self.show(MAX_INTEGER)}.")
        if units != int(units):
            raise Refused("invalid", f"{tokens} has too many decimals: {self.symbol} has {self.decimals}.")
        return int(units)

    def to_text(self, units: int) -> str:
        """`units` as a plain decimal number of tokens, such as `0.25`."""
        return f"{Decimal(units).scaleb(-self.decimals, _EXACT).normalize(_EXACT):f}"

    def to_decimal(self, units: int) -> Decimal:
        return Decimal(self.to_text(units))

    def show(self, units: int) -> str:
        return f"{self.to_text(units)} {self.symbol}"


def to_ms(duration: Seconds) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not math.isfinite(seconds):
        raise Refused("invalid", f"{duration!r} is not a duration. Give seconds or a timedelta.")
    return round(seconds * SECOND)


def show_duration(ms: int) -> str:
    """`ms` in its two largest units, such as `1m 30s`."""
    parts = []
    for unit, size in DURATION_UNITS.items():
        count, ms = divmod(ms, size)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts[:2]) or "0s"
