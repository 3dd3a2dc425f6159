"""`piecework statement`."""

import csv as csv_format
import sys
from datetime import datetime
from itertools import islice
from typing import Final

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Member, Past
from piecework.cli.output import Table, json_text, print_json_array, safe
from piecework.client.names import Names
from piecework.client.statement import Movement, Statement
from piecework.files.spreadsheet import as_cell
from piecework.protocol.errors import UsageError
from piecework.protocol.units import Token

_TABLE_PAGE: Final = 5000


def statement(
    address: Member | None = None,
    /,
    *,
    since: Past | None = None,
    until: Past | None = None,
    csv: bool = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List every movement of an account's money, with its reason and the running balance.

    Args:
        since: From this date or time, such as 2030-01-01 or 2030-01-01T09:00, or from this long ago, such as 7d.
        until: Up to, and not including, this date or time.
        csv: Print CSV that is safe to open in a spreadsheet.
    """
    require_period(since, until, csv=csv, json=json)
    with client.connect() as market:
        owner = market.address_of(address) if address else market.account
        period = Statement(market, owner, since, until)
        if csv:
            _print_csv(period)
        elif json:
            _print_json(period, owner, market.token)
        else:
            _print_table(period, market.token, market.names)


def require_period(since: datetime | None, until: datetime | None, *, csv: bool, json: bool) -> None:
    if csv and json:
        raise UsageError("give either --csv or --json, not both.")
    if since and until and since > until:
        raise UsageError("--since is later than --until.")


def _print_table(period: Statement, token: Token, names: Names) -> None:
    print(f"Opening balance: {token.show(period.opening)}")
    table = Table(Movement._fields, right=("job", "task", "amount", "stake", "balance"))
    movements = (
        row._replace(detail=names.name_of(row.detail) or row.detail) if row.reason in ("sent", "received") else row
        for row in period.movements(exact_times=False)
    )
    while page := list(islice(movements, _TABLE_PAGE)):
        table.print(page)
    print(f"Closing balance: {token.show(period.closing)}")


def _print_csv(period: Statement) -> None:
    writer = csv_format.writer(sys.stdout)
    writer.writerow(Movement._fields)
    # Only the detail can hold a user's text.
    writer.writerows(
        row._replace(detail=as_cell(safe(row.detail), may_be_number=False)) if row.detail else row
        for row in period.movements(exact_times=True)
    )


def _print_json(period: Statement, owner: str, token: Token) -> None:
    head = {"address": owner, "token": token.symbol, "opening_balance": token.to_text(period.opening)}
    sys.stdout.write(f'{json_text(head).removesuffix("}")}, "movements": ')
    print_json_array(row._asdict() for row in period.movements(exact_times=True))
    print(f', "closing_balance": "{token.to_text(period.closing)}"}}')
