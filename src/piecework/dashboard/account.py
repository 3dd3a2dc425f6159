"""One account in full."""

from typing import Final, Literal

from piecework.dashboard.charts import earnings_chart
from piecework.dashboard.members import creator_rows, worker_rows
from piecework.dashboard.names import address_of
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.errors import Refused
from piecework.protocol.limits import DAY, MAX_PAGE
from piecework.protocol.queries import (
    GetBalance,
    GetReport,
    ListEvents,
    ListGrants,
    ListJobs,
    ListPresence,
    ListRuns,
    ListSchedules,
)
from piecework.protocol.tally import Tally

_LATEST: Final = 10
_PERIODS: Final = {"Today": 1, "Last 7 days": 7, "Last 30 days": 30}


async def _earnings(request: PageRequest, address: str, now_ms: int, *, is_worker: bool) -> Context:
    """By days of UTC, the last of which is today."""
    if not is_worker:
        return {"periods": {}}
    starts = [(now_ms // DAY - back) * DAY for back in reversed(range(max(_PERIODS.values())))]
    report = await request.read(GetReport(since_ms=starts[0], step_ms=DAY, worker=address))
    found = {row.start_ms: row.tally for row in report.rows}
    days = {start: found.get(start, Tally()) for start in starts}
    return {
        "periods": {name: list(days.values())[-length:] for name, length in _PERIODS.items()},
        "chart": earnings_chart(days, request.service.engine.market.genesis.token),
        "day_ms": DAY,
    }


async def _events(request: PageRequest, address: str, about: Literal["losses", "rulings"]) -> Context:
    """A page of them, each with its job as it is now. The parameter of the same name says where the page starts."""
    fields = {"address": address, "about": about, "before": request.params.get(about), "limit": _LATEST}
    history = await request.read(checked(ListEvents, fields))
    events = [(moment.time_ms, event) for moment in history.moments for event in moment.events]
    ids = tuple({event.job for _, event in events})[:MAX_PAGE]
    jobs = {job.id: job for job in (await request.read(ListJobs(ids=ids, closed=True))).jobs} if ids else {}
    return {"rows": [(time_ms, event, jobs.get(event.job)) for time_ms, event in events], "next": history.next}


async def key(request: PageRequest) -> Context:
    if (address := await address_of(request, request.params["address"])) is None:
        raise Refused("not_found", f"no member is called {request.params['address'][:80]!r}.")
    balance = await request.read(GetBalance(address))
    processes = (await request.read(ListPresence(address=address))).workers
    rows = worker_rows(balance.workers, processes)
    grants = await request.read(ListGrants(address))
    live = [grant for grant in grants.grants if grant.is_live(grants.now_ms)]
    return {
        "address": address,
        "balance": balance,
        "worker_rows": rows,
        **await _earnings(request, address, grants.now_ms, is_worker=bool(rows)),
        "losses": await _events(request, address, "losses"),
        "rulings": await _events(request, address, "rulings"),
        "as_creator": (await creator_rows(request, [balance.account], address))[0],
        "processes": sorted(processes, key=lambda process: -process.last_seen_ms),
        "grants": live,
        "ended_grants": len(grants.grants) - len(live),
        "schedules": (await request.read(ListSchedules(address))).schedules,
        "runs": (await request.read(ListRuns(address, limit=3))).runs,
        "posted": (await request.read(ListJobs(creator=address, limit=_LATEST, closed=True))).jobs,
        "worked": (await request.read(ListJobs(worker=address, limit=_LATEST, closed=True))).jobs,
        "changes_unlogged": True,
    }
