"""Which view makes each page, and what every page's template is given."""

from collections.abc import Awaitable, Callable
from typing import Final

from aiohttp import web

from piecework.dashboard import members, overview, review, search, work
from piecework.dashboard.page_request import Context, PageRequest
from piecework.protocol.replies import MarketInfo

View = Callable[[PageRequest], Awaitable[Context | web.StreamResponse]]

# A page's template has its view's name.
PAGES: Final[dict[str, View]] = {
    "": overview.overview,
    "/jobs": work.jobs,
    "/jobs/{id}": work.job,
    "/tasks": work.tasks,
    "/tasks/{id}": work.task,
    "/files/{noun}/{id}/{role}": work.download,
    "/workers": members.workers,
    "/creators": members.creators,
    "/keys/{address}": members.key,
    "/review": review.review,
    "/search": search.search,
}


async def common_context(request: PageRequest, market: MarketInfo) -> Context:
    return {
        "genesis": market.genesis,
        "position": market.position,
        "now_ms": request.node.clock.now_ms(),
        "outage_ms": market.outage_ms,
        "me": request.me,
        "session_key": request.key,
        "grant": request.grant,
        "waiting": await review.waiting_for(request, request.me) if request.me else None,
        "most_counted": review.MOST_COUNTED,
        "params": request.params,
    }
