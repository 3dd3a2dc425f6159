"""One account in full."""

from typing import Final

from piecework.dashboard.members import worker_rows
from piecework.dashboard.names import address_of
from piecework.dashboard.page_request import Context, PageRequest
from piecework.protocol.errors import Refused
from piecework.protocol.queries import GetBalance, ListGrants, ListJobs, ListPresence, ListRuns, ListSchedules

_LATEST: Final = 10


async def key(request: PageRequest) -> Context:
    if (address := await address_of(request, request.params["address"])) is None:
        raise Refused("not_found", f"no member is called {request.params['address'][:80]!r}.")
    balance = await request.read(GetBalance(address))
    processes = (await request.read(ListPresence(address=address))).workers
    grants = await request.read(ListGrants(address))
    live = [grant for grant in grants.grants if grant.is_live(grants.now_ms)]
    return {
        "address": address,
        "balance": balance,
        "worker_rows": worker_rows(balance.workers, processes),
        "processes": sorted(processes, key=lambda process: -process.last_seen_ms),
        "grants": live,
        "ended_grants": len(grants.grants) - len(live),
        "schedules": (await request.read(ListSchedules(address))).schedules,
        "runs": (await request.read(ListRuns(address, limit=3))).runs,
        "posted": (await request.read(ListJobs(creator=address, limit=_LATEST))).jobs,
        "worked": (await request.read(ListJobs(worker=address, limit=_LATEST))).jobs,
        "changes_unlogged": True,
    }
