"""`piecework mcp`."""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.output import say
from piecework.client.market import connect_async
from piecework.mcp.call import UNLIMITED_KEY, has_no_cap
from piecework.mcp.folder import Folder
from piecework.protocol.errors import PieceworkError

# An agent should hear that the market is down before its client gives up on the call.
_PATIENCE_S: Final = 20


def mcp(*, folder: Path | None = None, unlimited: bool = False, client: Client = DEFAULT_CLIENT) -> None:
    """Let an AI agent hire and work, as an MCP server on stdin and stdout.

    Give it a key with a cap, made with `piecework grant`. The agent gets the tools that the key has the rights for.

    Args:
        folder: The agent may send the files in this folder to others, and save files there. Default: no files.
        unlimited: Let the agent spend and work with a key that has no cap.
    """
    if not find_spec("mcp"):
        raise PieceworkError("the MCP server needs an extra. In a checkout, run: pip install '.[mcp]'")
    from piecework.mcp.server import serve_stdio

    shared = None if folder is None else Folder(folder, client.key)

    async def serve() -> None:
        async with connect_async(client.url, client.key, patience=_PATIENCE_S) as market:
            if has_no_cap(market.session.connection.identity) and not unlimited:
                say(UNLIMITED_KEY)
            await serve_stdio(market, folder=shared, allows_unlimited=unlimited)

    asyncio.run(serve())
