"""One request for a page."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import msgspec

from piecework.engine.node import Node
from piecework.engine.service import Service
from piecework.protocol.errors import Refused
from piecework.protocol.queries import Query
from piecework.protocol.replies import Reply

R = TypeVar("R", bound=Reply)
T = TypeVar("T")
# What a page gives its template.
Context = dict[str, Any]

ROOT: Final = "/dashboard"


@dataclass(frozen=True)
class PageRequest:
    """What a view needs to make its page: who asks, for what, and a way to read the market as them.

    `me` is None for a guest in a public market. `params` are those of the path and the query string that are not empty.
    """

    node: Node
    service: Service
    me: str | None
    params: Mapping[str, str]

    async def read(self, query: Query[R]) -> R:
        """Pages read through the service as their visitor, so they cannot show more than the API would."""
        return await self.service.read(query, self.me)

    def given(self, *names: str) -> dict[str, str]:
        return {name: self.params[name] for name in names if name in self.params}


def checked(declared: type[T], fields: object) -> T:
    """Convert text from a URL to the type `declared`, or refuse it."""
    try:
        return msgspec.convert(fields, declared, strict=False)
    except msgspec.ValidationError as error:
        raise Refused("invalid", f"that is not something to look for: {error}") from None
