"""Making a report from the stored tallies. It runs on the reading thread."""

from heapq import nsmallest
from typing import Final

from piecework.protocol.errors import Refused
from piecework.protocol.queries import GetReport
from piecework.protocol.replies import Report, ReportRow
from piecework.protocol.tally import Group, Sums, Tally
from piecework.store.store import Store

_FIELDS: Final = ("queue", "kind", "creator", "worker")
_MOST_GROUPS: Final = 250_000
_SPENT: Final = Tally.__struct_fields__.index("spent")

# The start of a row's period, and its group, with the fields that the report is not divided by left empty.
_Key = tuple[int, tuple[str, ...]]


def make_report(store: Store, query: GetReport) -> Report:
    since_ms, step_ms = query.since_ms, query.step_ms
    until_ms = 2**63 - 1 if query.until_ms is None else query.until_ms

    def period_of(time_ms: int) -> int:
        return time_ms - (time_ms - since_ms) % step_ms if step_ms else 0

    sums, total = Sums[_Key](), Sums[None]()
    shown: dict[Group, tuple[str, ...] | None] = {}
    with store.database.read_transaction():
        for time_ms, tallies in store.tallies.between(since_ms, until_ms, period_of):
            start_ms = period_of(time_ms)
            for group, tally in tallies.items():
                if group not in shown:
                    shown[group] = _as_shown(group, query)
                if (fields := shown[group]) is not None:
                    sums.add((start_ms, fields), tally)
            if len(sums) > _MOST_GROUPS:
                raise Refused(
                    "too_large",
                    f"this report has over {_MOST_GROUPS:,} rows. Ask for a shorter period, or divide it by less.",
                )
            if len(shown) > _MOST_GROUPS:
                shown.clear()
    for key in sums:
        total.add(None, sums.tally(key))
    keys = nsmallest(query.limit, sums, lambda key: (key[0], -sums[key][_SPENT], key[1]))
    rows = [_row(key, sums.tally(key), has_periods=bool(step_ms)) for key in keys]
    return Report(rows=rows, total=total.tally(None), more=len(sums) - len(rows))


def _as_shown(group: Group, query: GetReport) -> tuple[str, ...] | None:
    """None if the report leaves the group out."""
    fields = dict(zip(_FIELDS, group, strict=True))
    if query.party not in (None, fields["creator"], fields["worker"]):
        return None
    if any(getattr(query, name) not in (None, value) for name, value in fields.items()):
        return None
    return tuple(value if name in query.by else "" for name, value in fields.items())


def _row(key: _Key, tally: Tally, *, has_periods: bool) -> ReportRow:
    queue, kind, creator, worker = (value or None for value in key[1])
    start_ms = key[0] if has_periods else None
    return ReportRow(start_ms=start_ms, queue=queue, kind=kind, creator=creator, worker=worker, tally=tally)
