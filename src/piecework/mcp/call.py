"""What a tool works with, and what the key allows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from piecework.client.market import AsyncMarket
from piecework.mcp.folder import Folder
from piecework.mcp.held_jobs import HeldJobs
from piecework.mcp.tool import Answer, Declined, Tool
from piecework.mcp.untrusted import untrusted
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.queries import GetBalance
from piecework.protocol.replies import Identity

_SPENDING: Final = frozenset(("post", "review"))
UNLIMITED_KEY: Final = """\
This key has no cap, so an agent may not spend or work with it. Its owner can make a key that has one:
  piecework keygen agent
  piecework grant agent --can post --cap 10 --per 1d
and start this server as: piecework mcp --key agent
To let the agent take jobs too, grant --can post,work. To risk the whole wallet: piecework mcp --unlimited"""


def has_no_cap(identity: Identity) -> bool:
    """A key that can only work needs no cap, since it cannot reach the wallet."""
    grant = identity.grant
    return grant is None or (grant.cap is None and not _SPENDING.isdisjoint(grant.can))


async def read_identity(market: AsyncMarket) -> Identity:
    connection = market.session.connection
    return await connection.identity_of(connection.key)


@dataclass(frozen=True)
class Call:
    """One call of a tool. `identity` is read anew for each, because a grant can change at any time."""

    market: AsyncMarket
    held: HeldJobs
    folder: Folder | None
    allows_unlimited: bool
    identity: Identity
    # Takes how much is done, out of how much, and a message.
    report_progress: Callable[[float, float, str], Awaitable[None]]

    @property
    def is_only_reading(self) -> bool:
        return has_no_cap(self.identity) and not self.allows_unlimited

    def offers(self, tool: Tool) -> bool:
        grant = self.identity.grant
        has_right = grant is None or not tool.rights or not set(tool.rights).isdisjoint(grant.can)
        return has_right and (self.folder is not None or not tool.needs_folder)

    def require(self, tool: Tool) -> None:
        if self.identity.ended:
            raise Refused("not_allowed", self.identity.ended)
        if tool.needs_folder:
            self.require_folder()
        if not self.offers(tool):
            raise Declined(f"This key has no right to {' or '.join(tool.rights)}. Its owner can grant that.")
        if tool.rights and self.is_only_reading:
            raise Declined(UNLIMITED_KEY)

    def require_folder(self) -> Folder:
        if self.folder is None:
            raise Declined("No folder is shared with the agent. The user can name one: piecework mcp --folder PATH")
        return self.folder

    def to_send(self, value: Any, with_files: bool) -> Any:
        """Files take a flag, or an agent that passes on a stranger's value would send the files that it names."""
        return self.require_folder().with_files(value) if with_files else value

    async def read_spendable(self) -> int:
        """What is left of the cap now, or of the wallet if that is less."""
        identity, balance = await asyncio.gather(
            read_identity(self.market), self.market.read(GetBalance(self.identity.account))
        )
        grant, wallet = identity.grant, balance.account.wallet
        if self.is_only_reading or (grant and _SPENDING.isdisjoint(grant.can)):
            return 0
        left = grant.left_at(balance.now_ms) if grant else None
        return wallet if left is None else min(wallet, left)

    def show(self, units: int) -> str:
        return self.market.token.to_text(units)

    def seconds_until(self, due_ms: int) -> int:
        connection = self.market.session.connection
        return max(0, due_ms + connection.outage_ms - connection.now_ms()) // 1000


def failure(error: PieceworkError) -> Answer:
    """The market's and the SDK's messages can quote the names that other people chose."""
    if isinstance(error, Declined):
        return {"error": "declined", "message": str(error)}
    return {"error": error.code if isinstance(error, Refused) else "failed", "message": untrusted(str(error))}


def for_each_job(answers: Iterable[Answer]) -> Answer:
    """An answer about several jobs is an error only if none of them went well."""
    jobs = list(answers)
    return ({"error": jobs[0]["error"]} if all("error" in job for job in jobs) else {}) | {"jobs": jobs}
