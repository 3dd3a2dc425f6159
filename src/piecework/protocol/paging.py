"""Reading a list that the market gives a page at a time."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from piecework.protocol.queries import Listing, Query
from piecework.protocol.replies import History, Members, Records, Schedules, Workers

Page = TypeVar("Page", Records, Workers, History, Members, Schedules)


async def pages(read: Callable[[Query[Page]], Awaitable[Page]], query: Query[Page]) -> AsyncGenerator[Page, None]:
    """Every page of `query`. The next is read only when it is asked for."""
    # Jobs and tasks are listed newest first, and everything else oldest first.
    cursor = "before" if isinstance(query, Listing) else "after"
    while True:
        page = await read(query)
        yield page
        if page.next is None:
            return
        query = replace(query, **{cursor: page.next})
