"""What the commands of a market on a chain share. Nothing here loads the optional extra until it is needed."""

import asyncio
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import Group, Parameter

from piecework.cli.common import Client, Duration
from piecework.protocol.errors import PieceworkError, UsageError
from piecework.protocol.http import DEFAULT_URL
from piecework.protocol.keys import public_key
from piecework.protocol.records import Genesis

if TYPE_CHECKING:
    from piecework.engine.founding import Founding
    from piecework.engine.node import Node
    from piecework.engine.reserves import Reserves
    from piecework.rules.market import Market
    from piecework.solana.chain import Chain

_GROUP: Final = Group("Solana", sort_key=2)
_POLL_S: Final = (0.01, 30)


def require_extra() -> None:
    if not (find_spec("solana") and find_spec("solders")):
        raise PieceworkError("markets on Solana need an extra. In a checkout, run: pip install '.[solana]'")


def require_urls(option: str, *urls: str) -> None:
    for url in urls:
        if not re.fullmatch(r"https?://[!-~]{1,200}", url):
            raise UsageError(f"{option} takes a URL such as https://witness.example.com, not {url!r}.")


def server_urls(client: Client) -> list[str]:
    urls = [
        url.strip().rstrip("/") for url in (client.url or os.environ.get("PIECEWORK_URL") or DEFAULT_URL).split(",")
    ]
    require_urls("--url", *urls)
    return urls


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True, kw_only=True)
class Cluster:
    rpc: Annotated[
        str | None,
        Parameter(
            metavar="URL", env_var="PIECEWORK_RPC", help="A Solana RPC node that you trust, or several with commas."
        ),
    ] = None
    rpc_poll: Annotated[
        Duration, Parameter(env_var="PIECEWORK_RPC_POLL", help="How often to look at the chain while waiting.")
    ] = timedelta(seconds=2)

    @property
    def poll_s(self) -> float:
        return self.rpc_poll.total_seconds()

    def connect(self) -> "Chain":
        require_extra()
        if self.rpc is None:
            raise UsageError("name a Solana RPC node that you trust, with --rpc or PIECEWORK_RPC.")
        if not _POLL_S[0] <= self.poll_s <= _POLL_S[1]:
            raise UsageError("--rpc-poll is from 10ms to 30s.")
        from piecework.solana.chain import Chain

        return Chain(self.rpc, poll_s=min(self.poll_s, 0.4))

    def reserves(self, market: "Market") -> "Reserves":
        """What the market's vault holds now, against `market`."""
        chain = self.connect()
        from piecework.solana.backing import read_reserves

        return asyncio.run(read_reserves(chain, market))


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True, kw_only=True)
class Backing(Cluster):
    """The options of `piecework serve`."""

    vault: Annotated[
        str | None, Parameter(metavar="ADDRESS", help="The vault that backs the market, from `piecework vault deploy`.")
    ] = None
    witness: Annotated[
        tuple[str, ...], Parameter(metavar="URL", show_default=False, help="Where a witness listens. Once for each.")
    ] = ()
    symbol: Annotated[str, Parameter(metavar="NAME", help="What a new market calls the vault's token.")] = "TOKEN"

    def require_serves(self, genesis: Genesis) -> None:
        if genesis.vault is None and self.vault is not None:
            raise UsageError("this market runs on the operator's credit, and cannot take a vault. Give another --db.")
        if genesis.vault != self.vault:
            raise UsageError(
                f"this market's vault freezes unless roots are posted. Serve it with --vault {genesis.vault}, --rpc "
                "and a --witness for each witness."
            )

    def found(self, node_key: str | None) -> "Founding":
        """Blocks, and so runs on a thread."""
        chain = self.connect()
        from piecework.solana.backing import read_founding

        return asyncio.run(read_founding(chain, str(self.vault), node_key, self.symbol))

    def attach(self, node: "Node", node_key: str | None = None) -> tuple[list[Any], Callable[[], object]]:
        """The routes that the server gains, and what to call on its loop once it is ready."""
        node.requirements.append(self.require_serves)
        if self.vault is None:
            if self.witness:
                raise UsageError("--witness needs --vault.")
            return [], lambda: None
        chain = self.connect()
        public_key(self.vault)
        require_urls("--witness", *self.witness)
        if not self.witness:
            raise UsageError("--vault needs a --witness URL for each witness, or no root can be signed.")
        if not re.fullmatch(r"\w{1,12}", self.symbol):
            raise UsageError(f"--symbol is 1 to 12 letters or digits, not {self.symbol!r}.")
        from piecework.solana.bridge import Bridge

        bridge = Bridge(node, self.vault, self.witness)
        return bridge.routes(), lambda: bridge.start(chain, self.poll_s)


DEFAULT_CLUSTER: Final = Cluster()
NO_BACKING: Final = Backing()
