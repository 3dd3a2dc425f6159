"""The options that most commands have: the market to connect to, durations and --json."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Final

from cyclopts import Group, Parameter, Token

from piecework.protocol.units import DURATION_UNITS, show_duration, to_ms

if TYPE_CHECKING:
    from piecework.client.blocking import Market
    from piecework.client.market import AsyncMarket

_DURATION_PART: Final = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)(ms|[dhms]) ?")


def parse_duration(text: str) -> timedelta:
    """`90s`, `5m`, `1.5h` or `1h30m`. A bare number is refused, since its unit would be a guess."""
    if text != "0" and (not text or _DURATION_PART.sub("", text)):
        raise ValueError("A duration needs a unit: write it like 500ms, 90s, 5m, 2h or 7d.")
    ms = sum(Decimal(count) * DURATION_UNITS[unit] for count, unit in _DURATION_PART.findall(text))
    if ms != int(ms) or ms > 36_500 * DURATION_UNITS["d"]:
        raise ValueError("A duration is a whole number of milliseconds, up to 100 years.")
    return timedelta(milliseconds=int(ms))


def _to_duration(_: object, tokens: Sequence[Token]) -> timedelta:
    return parse_duration(tokens[0].value)


Duration = Annotated[
    timedelta,
    Parameter(
        converter=_to_duration,
        metavar="DURATION",
        show_default=lambda default: None if default is None else show_duration(to_ms(default)),
    ),
]
Url = Annotated[
    str | None,
    Parameter(
        metavar="URL",
        help="The market, or several of its nodes with commas between. Default: PIECEWORK_URL, then this machine.",
    ),
]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON, with amounts as decimal strings of tokens.")]


@Parameter(name="*", group=Group("Connection", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Client:
    url: Url = None
    key: Annotated[
        str | None,
        Parameter(metavar="KEY", help="A key's name or file. Default: PIECEWORK_KEY, then the key named `default`."),
    ] = None

    # The client is imported only when it is used, so that help and usage errors come quickly.

    def connect(self) -> "Market":
        from piecework.client.blocking import connect

        return connect(self.url, self.key)

    def connect_async(self) -> "AsyncMarket":
        from piecework.client.market import connect_async

        return connect_async(self.url, self.key)


DEFAULT_CLIENT: Final = Client()
