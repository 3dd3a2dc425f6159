"""One request for a page."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from piecework.dashboard.sessions import Login
from piecework.engine.node import Node
from piecework.engine.service import Service
from piecework.protocol.errors import Refused
from piecework.protocol.queries import Query
from piecework.protocol.records import KeyGrant
from piecework.protocol.replies import Reply
from piecework.server.bodies import read_body

R = TypeVar("R", bound=Reply)
T = TypeVar("T")
# What a page gives its template.
Context = dict[str, Any]

ROOT: Final = "/dashboard"


@dataclass(frozen=True)
class PageRequest:
    """What a view needs to make its page: who asks, for what, and a way to read the market as them.

    A guest in a public market has no `login`. `params` are those of the path and the query string that are not empty.
    """

    node: Node
    service: Service
    http: web.Request
    login: Login | None
    params: Mapping[str, str]

    @property
    def me(self) -> str | None:
        """The visitor's account."""
        return self.login.account if self.login else None

    @property
    def key(self) -> str | None:
        """The key that reads."""
        return self.login.key if self.login else None

    @property
    def grant(self) -> KeyGrant | None:
        """What the browser may sign, if it has a key."""
        return self.service.engine.market.grants.get(self.login.key) if self.login and self.login.signs else None

    async def read(self, query: Query[R]) -> R:
        """Pages read through the service as their visitor, so they cannot show more than the API would."""
        return await self.service.read(query, self.key)

    def given(self, *names: str) -> dict[str, str]:
        return {name: self.params[name] for name in names if name in self.params}


async def read_form(request: web.Request, declared: type[T], most_bytes: int) -> T:
    """The fields that one of the dashboard's own pages has posted."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise Refused("not_allowed", "another site sent this form.")
    return checked(declared, dict(parse_qsl((await read_body(request, most_bytes)).decode("latin-1"))))


def checked(declared: type[T], fields: object) -> T:
    """Convert text from a URL to the type `declared`, or refuse it."""
    try:
        return msgspec.convert(fields, declared, strict=False)
    except msgspec.ValidationError as error:
        # The library's message is about types and patterns, and only its name for the field helps a reader.
        field = re.search(r"`\$\.(\w+)", str(error))
        what = f"the “{field[1]}”" if field else "something"
        raise Refused("invalid", f"{what} in this request is missing or not valid. Check the link.") from None
