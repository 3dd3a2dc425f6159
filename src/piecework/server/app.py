"""The web application of one node, and running it."""

import gc
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress

import uvloop
from aiohttp import web

from piecework.engine.node import Node
from piecework.server import serving
from piecework.server.allowance import Allowances
from piecework.server.api import Api
from piecework.server.channels import Channels
from piecework.server.dispute_alarm import DisputeAlarm
from piecework.server.file_routes import FileRoutes
from piecework.server.logs import warn_if_slow
from piecework.server.metrics import metrics_route
from piecework.server.openapi import document
from piecework.server.wire import json_response


def create_app(node: Node, more_routes: Sequence[web.RouteDef] = ()) -> web.Application:
    async def liveness(_: web.Request) -> web.Response:
        return json_response({"role": "writer" if node.is_writer else "standby"})

    async def readiness(_: web.Request) -> web.Response:
        return json_response({"ready": node.is_writer}, 200 if node.is_writer else 503)

    async def openapi(_: web.Request) -> web.Response:
        return json_response(document())

    about = [web.get("/healthz", liveness), web.get("/readyz", readiness), web.get("/openapi.json", openapi)]
    allowances = Allowances()
    api, channels = Api(node, allowances), Channels(node, allowances)
    app = serving.application(
        [*api.routes(), channels.route(), *FileRoutes(node).routes(), *about, metrics_route(node), *more_routes]
    )
    app.on_shutdown.append(channels.close)
    return app


def run_node(
    node: Node, listener: serving.Listener, more_routes: Sequence[web.RouteDef], on_ready: Callable[[], None]
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` runs on the event loop, once requests are being answered."""
    # Every waiting worker holds a connection, and the usual soft limit is 1,024 open files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    alarm = DisputeAlarm(node)
    node.observers += [alarm.observe, warn_if_slow]
    app = create_app(node, more_routes)
    app.on_startup.append(lambda _: node.start())
    # Closing the node answers the requests that are waiting, so that the shutdown need not wait for them.
    app.on_shutdown.append(lambda _: node.close())

    def ready() -> None:
        # A commit makes thousands of short-lived containers, and each collection would walk the libraries' objects.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        on_ready()
        alarm.check()

    with listener.socket:
        uvloop.run(serving.serve(app, listener, ready))
