"""The HTTP routes that the server and witnesses have in common."""

import re
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

import msgspec
from aiohttp import web

from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.http import JSON
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED
from piecework.solana.files import RootFiles
from piecework.solana.peers import LEAVES_PATH

T = TypeVar("T")

MAX_BODY_BYTES: Final = 256 * 1024


def leaves_route(files: RootFiles) -> web.RouteDef:
    """Open to all, because a depositor that never became a member needs the leaves to prove that it has none."""

    async def leaves(request: web.Request) -> web.Response:
        digest = request.match_info["digest"]
        if re.fullmatch("[0-9a-f]{64}", digest) and (path := files.path(bytes.fromhex(digest))).exists():
            # Not a FileResponse, whose sendfile would bypass the limit on a reader that stalls.
            return web.Response(body=path.open("rb"), content_type=JSON)
        return _json(Problem("not_found", "there are no leaves with that digest here."), 404)

    return web.get(LEAVES_PATH + "/{digest}", leaves)


def get_route(path: str, state: Callable[[], object]) -> web.RouteDef:
    async def handle(_: web.Request) -> web.Response:
        return _json(state())

    return web.get(path, handle)


def post_route(path: str, form: type[T], answer: Callable[[T], Awaitable[object]]) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
            return _json(await answer(msgspec.json.decode(body, type=form)))
        except web.HTTPRequestEntityTooLarge:
            return _json(Problem("too_large", f"a witness takes at most {MAX_BODY_BYTES:,} bytes."), 413)
        except MALFORMED as error:
            return _json(Problem("invalid", f"the request is malformed: {str(error)[:300]}"), 400)
        except PieceworkError as error:
            return _json(Problem(error.code if isinstance(error, Refused) else "not_allowed", str(error)), 400)

    return web.post(path, handle)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type=JSON)
