"""The web application of one node."""

import logging
from collections.abc import Sequence
from typing import Any

from litestar import Litestar, Response, get
from litestar.exceptions import HTTPException
from litestar.types import ASGIApp, Receive, Scope, Send

from piecework.engine.node import Node
from piecework.protocol.errors import PieceworkError
from piecework.server.api import api_routes
from piecework.server.logs import warn_if_slow
from piecework.server.metrics import metrics_route
from piecework.server.openapi import document

log = logging.getLogger("piecework.server")


def create_app(node: Node, more_routes: Sequence[Any] = ()) -> ASGIApp:
    @get("/healthz")
    async def liveness() -> dict[str, str]:
        return {"role": "writer" if node.is_writer else "standby"}

    @get("/readyz")
    async def readiness() -> Response[dict[str, bool]]:
        return Response({"ready": node.is_writer}, status_code=200 if node.is_writer else 503)

    @get("/openapi.json", sync_to_thread=False)
    def openapi() -> dict[str, Any]:
        return document()

    node.observers.append(warn_if_slow)
    routes: list[Any] = [liveness, readiness, openapi, metrics_route(node), *more_routes]
    site = Litestar(routes, after_exception=[_log_failure], openapi_config=None, logging_config=None)
    api = api_routes(node)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # The API's paths are fixed and it needs no middleware, so it is spared the framework's cost per request.
        route = api.get(scope["path"])
        if route is None:
            await site(scope, receive, send)
            return
        try:
            await route(scope, receive, send)
        except Exception as error:
            scope["path_template"] = scope["path"]
            await _log_failure(error, scope)
            raise

    return app


async def _log_failure(error: Exception, scope: Scope) -> None:
    if not isinstance(error, HTTPException | PieceworkError):
        # The route, since a URL can hold what a user searched for.
        route = scope.get("path_template")
        log.error("a request for %s failed", route, exc_info=error, extra={"event": "request_failed", "route": route})
