"""The HTTP routes that the server and witnesses have in common."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

import msgspec
from litestar import Request, Response, get, post
from litestar.exceptions import ClientException
from litestar.handlers import HTTPRouteHandler
from litestar.response import File

from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED
from piecework.solana.files import RootFiles
from piecework.solana.peers import LEAVES_PATH

T = TypeVar("T")

MAX_BODY_BYTES: Final = 256 * 1024


def leaves_route(files: RootFiles) -> HTTPRouteHandler:
    """Open to all, because a depositor that never became a member needs the leaves to prove that it has none."""

    @get(LEAVES_PATH + "/{digest:str}")
    async def leaves(request: Request[Any, Any, Any]) -> Response[Any]:
        digest = request.path_params["digest"]
        if re.fullmatch("[0-9a-f]{64}", digest) and (path := files.path(bytes.fromhex(digest))).exists():
            return File(path, filename=path.name, media_type="application/json")
        return Response(Problem("not_found", "there are no leaves with that digest here."), status_code=404)

    return leaves


def get_route(path: str, state: Callable[[], object]) -> HTTPRouteHandler:
    @get(path)
    async def handle() -> Response[Any]:
        return Response(state())

    return handle


def post_route(path: str, form: type[T], answer: Callable[[T], Awaitable[object]]) -> HTTPRouteHandler:
    @post(path, request_max_body_size=MAX_BODY_BYTES)
    async def handle(request: Request[Any, Any, Any]) -> Response[Any]:
        try:
            reply, status = await answer(msgspec.json.decode(await request.body(), type=form)), 200
        except ClientException:
            reply, status = Problem("too_large", f"a witness takes at most {MAX_BODY_BYTES:,} bytes."), 413
        except MALFORMED as error:
            reply, status = Problem("invalid", f"the request is malformed: {str(error)[:300]}"), 400
        except PieceworkError as error:
            reply, status = Problem(error.code if isinstance(error, Refused) else "not_allowed", str(error)), 400
        return Response(msgspec.json.encode(reply), status_code=status, media_type="application/json")

    return handle
