"""Every movement of one key's money in a period."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from typing import TYPE_CHECKING, Final, NamedTuple

from piecework.client.inspection import moments
from piecework.protocol.events import Event
from piecework.protocol.queries import GetBalance, GetHistory
from piecework.protocol.units import to_ms

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_STAKE_SIGNS: Final = {"staked": 1, "unstaked": -1, "slashed": -1}


class Movement(NamedTuple):
    """`amount` is the change of the wallet and `stake` that of the stakes, so a slash shows in `stake` alone."""

    time: str
    reason: str
    job: int | None
    task: int | None
    amount: str
    stake: str | None
    balance: str
    detail: str | None


def period_ms(since: datetime | None, until: datetime | None) -> tuple[int, int | None]:
    since_ms, until_ms = (max(0, to_ms(time.timestamp())) if time else None for time in (since, until))
    return since_ms or 0, until_ms


class Statement:
    """The movements are read a page at a time. `closing` is the balance after those that have been read."""

    def __init__(self, market: "Market", address: str, since: datetime | None, until: datetime | None) -> None:
        since_ms, until_ms = period_ms(since, until)
        self._token = market.token
        # The wallet is read first: if nothing has moved since the period began, it is the balance back then.
        wallet = market.read(GetBalance(address)).account.wallet
        timeline = moments(market, GetHistory(address=address, since_ms=since_ms, until_ms=until_ms))
        first = list(islice(timeline, 1))
        self._moments = chain(first, timeline)
        if not first and until_ms is not None:
            first = list(islice(moments(market, GetHistory(address=address, since_ms=until_ms)), 1))
        self.opening = self.closing = _wallet_before(first[0].events[0]) if first else wallet

    def movements(self, *, exact_times: bool) -> Iterator[Movement]:
        text = self._token.to_text
        for moment in self._moments:
            at = datetime.fromtimestamp(moment.time_ms / 1000, UTC)
            time = at.isoformat(timespec="milliseconds") if exact_times else f"{at.astimezone():%Y-%m-%d %H:%M:%S}"
            for event in moment.events:
                sign = _STAKE_SIGNS.get(event.what)
                yield Movement(
                    time,
                    event.what,
                    event.job or None,
                    event.task or None,
                    text(event.wallet_change),
                    text(sign * event.amount) if sign else None,
                    text(event.wallet),
                    event.detail,
                )
            self.closing = moment.events[-1].wallet


def _wallet_before(event: Event) -> int:
    return event.wallet - event.wallet_change
