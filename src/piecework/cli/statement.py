"""`piecework statement`."""

import csv as csv_format
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from typing import TYPE_CHECKING, Final, NamedTuple

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.names import address_of
from piecework.cli.options import Past, Who
from piecework.cli.output import Table, UsageError, json_text, print_json_array, safe
from piecework.cli.views import moments
from piecework.protocol.events import Event
from piecework.protocol.queries import GetBalance, GetHistory
from piecework.protocol.units import Token, to_ms

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_STAKE_SIGNS: Final = {"staked": 1, "unstaked": -1, "slashed": -1}
_TABLE_PAGE: Final = 5000
# Where a spreadsheet would see a formula begin. Many split cells at semicolons, whatever the file's commas say.
_FORMULA_START: Final = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")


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


def statement(
    address: Who | None = None,
    /,
    *,
    since: Past | None = None,
    until: Past | None = None,
    csv: bool = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List every movement of a key's money, with its reason and the running balance.

    Parameters
    ----------
    address
        Another member's address, or a local key's name.
    since
        From this date or time, such as 2030-01-01 or 2030-01-01T09:00, or from this long ago, such as 7d.
    until
        Up to, and not including, this date or time.
    csv
        Print CSV that is safe to open in a spreadsheet.
    """
    if csv and json:
        raise UsageError("give either --csv or --json, not both.")
    if since and until and since > until:
        raise UsageError("--since is later than --until.")
    with client.connect() as market:
        owner = address_of(address) if address else market.address
        since_ms, until_ms = (max(0, to_ms(time.timestamp())) if time else None for time in (since, until))
        period = _Period(market, GetHistory(address=owner, since_ms=since_ms or 0, until_ms=until_ms))
        if csv:
            _print_csv(period)
        elif json:
            _print_json(period, owner, market.token)
        else:
            _print_table(period, market.token)


class _Period:
    """The movements are read a page at a time. `closing` is the balance after those that have been read."""

    def __init__(self, market: "Market", query: GetHistory) -> None:
        assert query.address is not None
        self._token = market.token
        # The wallet is read first: if nothing has moved since the period began, it is the balance back then.
        wallet = market.read(GetBalance(query.address)).account.wallet
        timeline = moments(market, query)
        first = list(islice(timeline, 1))
        self._moments = chain(first, timeline)
        if not first and query.until_ms is not None:
            first = list(islice(moments(market, GetHistory(address=query.address, since_ms=query.until_ms)), 1))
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


def _print_table(period: _Period, token: Token) -> None:
    print(f"Opening balance: {token.show(period.opening)}")
    table = Table(Movement._fields, right=("job", "task", "amount", "stake", "balance"))
    movements = period.movements(exact_times=False)
    while page := list(islice(movements, _TABLE_PAGE)):
        table.print(page)
    print(f"Closing balance: {token.show(period.closing)}")


def _print_csv(period: _Period) -> None:
    writer = csv_format.writer(sys.stdout)
    writer.writerow(Movement._fields)
    # Only the detail is anyone's own text.
    writer.writerows(
        row._replace(detail=_FORMULA_START.sub(r"\1'", safe(row.detail))) if row.detail else row
        for row in period.movements(exact_times=True)
    )


def _print_json(period: _Period, owner: str, token: Token) -> None:
    head = {"address": owner, "token": token.symbol, "opening_balance": token.to_text(period.opening)}
    sys.stdout.write(f'{json_text(head).removesuffix("}")}, "movements": ')
    print_json_array(row._asdict() for row in period.movements(exact_times=True))
    print(f', "closing_balance": "{token.to_text(period.closing)}"}}')
