"""`piecework report`."""

import csv as csv_format
import sys
from collections.abc import Callable
from typing import Annotated, Any, Final, cast

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Member, Name, Past
from piecework.cli.output import print_json, print_table, say
from piecework.cli.statement import require_period
from piecework.client.names import Names
from piecework.client.statement import period_ms
from piecework.files.spreadsheet import as_cell
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_REPORT_ROWS
from piecework.protocol.queries import GetReport
from piecework.protocol.replies import ReportRow
from piecework.protocol.tally import Tally

_PARTIES: Final = ("creator", "worker")
_GROUPINGS: Final = (*_PARTIES, "kind", "queue")
_FIGURES: Final = Tally.__struct_fields__


def report(
    account: Member | None = None,
    /,
    *,
    since: Past | None = None,
    until: Past | None = None,
    by: Annotated[str, Parameter(metavar="FIELDS")] = "creator",
    queue: Name | None = None,
    kind: Name | None = None,
    csv: bool = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Total the market's jobs, spending, earnings and slashes for a period, closed jobs included.

    Each row is of a group of jobs, so by creator it shows what that creator's workers earned and lost.
    Creators `spent` what workers `earned` plus the operator's `fees`. Of what was `slashed`, creators got
    `compensation`, and whoever cranked or the operator the rest.
    `bonds` went from creators that lost a dispute to their workers. Rents come back, and are left out.

    Args:
        account: Only the jobs that this member created or worked on.
        since: From this date or time, such as 2030-01-01 or 2030-01-01T09:00, or from this long ago, such as 7d.
        until: Up to, and not including, this date or time.
        by: Any of creator, worker, kind and queue, with commas between.
        queue: Only in this queue.
        kind: Only this kind of work.
        csv: Print CSV that is safe to open in a spreadsheet, with no row for the total.
    """
    require_period(since, until, csv=csv, json=json)
    fields = tuple(dict.fromkeys(field.strip() for field in by.split(",")))
    if not set(fields) <= set(_GROUPINGS):
        raise UsageError(f"--by takes any of {','.join(_GROUPINGS)}, with commas between, not {by!r}.")
    with client.connect() as market:
        only = {"queue": queue, "kind": kind, "party": account and market.address_of(account)}
        query = GetReport(*period_ms(since, until), cast(Any, fields), limit=MAX_REPORT_ROWS, **cast(Any, only))
        made, names, token = market.read(query), market.names, market.token
    if made.more:
        raise Refused("too_large", f"this report has over {MAX_REPORT_ROWS:,} rows. Give fewer fields to --by.")
    rows, total = [_row(row, fields, names, token.to_text) for row in made.rows], to_json(made.total, token.to_text)
    if json:
        print_json({"token": token.symbol, "rows": rows, "total": total})
    elif csv:
        _print_csv(fields, rows)
    elif rows:
        lines = [
            [*(row.get(f"{field}_name") or row[field] or "-" for field in fields), *map(row.get, _FIGURES)]
            for row in rows
        ]
        lines.append(["(total)", *[None] * (len(fields) - 1), *map(total.get, _FIGURES)])
        print_table((*fields, *_FIGURES), lines, right=_FIGURES)
    else:
        say("No job was posted, paid for or ended in that period.")


def _row(row: ReportRow, fields: tuple[str, ...], names: Names, to_text: Callable[[int], str]) -> dict[str, Any]:
    group = {field: getattr(row, field) for field in fields}
    named = {f"{field}_name": names.name_of(group[field]) for field in fields if field in _PARTIES}
    return {**group, **named, **to_json(row.tally, to_text)}


def _print_csv(fields: tuple[str, ...], rows: list[dict[str, Any]]) -> None:
    texts = [*fields, *(f"{field}_name" for field in fields if field in _PARTIES)]
    writer = csv_format.writer(sys.stdout)
    writer.writerow([*texts, *_FIGURES])
    for row in rows:
        writer.writerow([*(as_cell(row[text] or "", may_be_number=False) for text in texts), *map(row.get, _FIGURES)])
