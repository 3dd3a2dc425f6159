"""Which view makes each page, and what every page's template is given."""

from collections.abc import Awaitable, Callable
from typing import Final

from aiohttp import web

from piecework.dashboard import account, kinds, lists, members, overview, review, runs, search, work
from piecework.dashboard.evidence import views as evidence
from piecework.dashboard.names import names_for
from piecework.dashboard.page_request import Context, PageRequest
from piecework.protocol.errors import Refused
from piecework.protocol.queries import ListQueues
from piecework.protocol.replies import MarketInfo

View = Callable[[PageRequest], Awaitable[Context | web.StreamResponse]]


async def _no_page(_: PageRequest) -> Context:
    raise Refused("not_found", "there is no page at this address.")


# A page's template has its view's name. A view gives `changes_unlogged` if its page can change while the log does not.
PAGES: Final[dict[str, View]] = {
    "": overview.overview,
    "/runs": runs.runs,
    "/run": runs.run,
    "/jobs": lists.jobs,
    "/jobs/{id}": work.job,
    "/tasks": lists.tasks,
    "/tasks/{id}": work.task,
    "/schedules": lists.schedules,
    "/read/{noun}/{id}/{role}": evidence.attachment,
    "/files/{noun}/{id}/{role}": evidence.download,
    "/kinds": kinds.kinds,
    "/kinds/{kind}": kinds.kind,
    "/workers": members.workers,
    "/creators": members.creators,
    "/members": members.members,
    "/keys/{address}": account.key,
    "/review": review.review,
    "/search": search.search,
    "/{rest:.*}": _no_page,
}


async def common_context(request: PageRequest, market: MarketInfo) -> Context:
    return {
        "genesis": market.genesis,
        "position": market.position,
        "now_ms": request.node.clock.now_ms(),
        "outage_ms": market.outage_ms,
        "me": request.me,
        "name_of": names_for(request),
        "queues": {queue.name: queue for queue in (await request.read(ListQueues())).queues},
        "session_key": request.key,
        "grant": request.grant,
        "waiting": await review.waiting_for(request, request.me) if request.me else None,
        "most_counted": review.MOST_COUNTED,
        "params": request.params,
    }
