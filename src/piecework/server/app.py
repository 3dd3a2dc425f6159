"""The web application of one node."""

from typing import Any

from litestar import Litestar, Response, get

from piecework.engine.node import Node
from piecework.server.api import api_routes
from piecework.server.openapi import document


def create_app(node: Node) -> Litestar:
    @get("/healthz")
    async def liveness() -> dict[str, str]:
        return {"role": "writer" if node.is_writer else "standby"}

    @get("/readyz")
    async def readiness() -> Response[dict[str, bool]]:
        return Response({"ready": node.is_writer}, status_code=200 if node.is_writer else 503)

    @get("/openapi.json", sync_to_thread=False)
    def openapi() -> dict[str, Any]:
        return document()

    return Litestar([liveness, readiness, openapi, *api_routes(node)], openapi_config=None, logging_config=None)
