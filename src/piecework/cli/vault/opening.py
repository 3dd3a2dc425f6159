"""From a command line to a verified vault, with or without the market's server."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Final

from cyclopts import Parameter
from msgspec import Struct

from piecework.cli.chain import Cluster, require_urls
from piecework.cli.common import Client
from piecework.cli.output import say
from piecework.client.connection import Connection
from piecework.local.home import home, load_key
from piecework.protocol.errors import PieceworkError
from piecework.protocol.http import DEFAULT_URL
from piecework.protocol.keys import Key
from piecework.protocol.units import Token

if TYPE_CHECKING:
    from piecework.solana.holder import Holder
    from piecework.solana.peers import Peers
    from piecework.solana.proofs import Proofs
    from piecework.solana.vault import Vault

_PATIENCE_S: Final = 10

VaultAddress = Annotated[
    str | None,
    Parameter(
        name="--vault",
        metavar="ADDRESS",
        env_var="PIECEWORK_VAULT",
        help="The vault. Default: the one that the server names, or named when it last answered.",
    ),
]
Leaves = Annotated[
    tuple[str, ...],
    Parameter(
        metavar="URL|FILE|FOLDER",
        show_default=False,
        help="Another place to look for the leaves or your proof. May be given many times.",
    ),
]


class _Remembered(Struct):
    """What a holder needs once the server is gone."""

    servers: list[str]
    witnesses: list[str]
    symbol: str


@dataclass(frozen=True)
class Opened:
    vault: "Vault"
    key: Key
    token: Token
    connection: Connection | None
    peers: "Peers"
    witness_urls: list[str]
    proofs: "Proofs"
    holder: "Holder"

    async def keep_proofs(self) -> None:
        try:
            await self.proofs.refresh()
        except PieceworkError as error:
            say(f"warning: could not keep your latest proof: {error}")


def server_urls(client: Client) -> list[str]:
    urls = client.url or os.environ.get("PIECEWORK_URL") or DEFAULT_URL
    return [url.strip().rstrip("/") for url in urls.split(",")]


@asynccontextmanager
async def opened(
    client: Client, cluster: Cluster, address: str | None, leaves: Sequence[str] = (), *, needs_server: bool = False
) -> AsyncIterator[Opened]:
    async with AsyncExitStack() as stack:
        chain = await stack.enter_async_context(cluster.connect())
        from piecework.solana.backing import require_backs
        from piecework.solana.files import read_record, vault_folder, write_record
        from piecework.solana.holder import Holder
        from piecework.solana.peers import PeerError, Peers
        from piecework.solana.proofs import Proofs
        from piecework.solana.vault import Vault

        key, servers = load_key(client.key), server_urls(client)
        require_urls("--url", *servers)
        peers = await stack.enter_async_context(Peers())
        connection: Connection | None = None
        try:
            reached = await Connection.open(",".join(servers), key, patience_s=_PATIENCE_S)
            stack.push_async_callback(reached.close)
            if not (named := address or reached.genesis.vault):
                raise PieceworkError("this market runs on the operator's credit, and has no vault.")
            vault = await Vault.open(chain, named)
            await require_backs(vault, reached.genesis)
            connection = reached
        except PieceworkError as error:
            if needs_server:
                raise
            vault = await Vault.open(chain, address or _remembered_vault(servers, error))
            say(f"Going on without the server: {error}")

        path = vault_folder(vault.address) / "market.json"
        known = read_record(path, _Remembered) or _Remembered([], [], "TOKEN")
        if connection is not None:
            known.servers, known.symbol = servers, connection.genesis.token.symbol
            for server in servers:
                with suppress(PeerError):
                    # A server that turns hostile must not be able to make a holder forget the witnesses.
                    known.witnesses = list(dict.fromkeys(await peers.witnesses(server) + known.witnesses))[:64]
                    break
            write_record(path, known)
        token = Token(known.symbol, await chain.decimals(vault.terms.mint))
        proofs = Proofs(vault, key.address, peers, [*leaves, *known.witnesses, *servers])
        holder = Holder(vault, key, token, connection, proofs, cluster.poll_s, say)
        yield Opened(vault, key, token, connection, peers, known.witnesses, proofs, holder)


def _remembered_vault(servers: list[str], failure: PieceworkError) -> str:
    from piecework.solana.files import read_record

    found = ((path.parent.name, read_record(path, _Remembered)) for path in home().glob("vaults/*/market.json"))
    vaults = [address for address, known in found if known and set(known.servers) & set(servers)]
    if len(vaults) != 1:
        used = f" You have used: {', '.join(vaults)}" if vaults else ""
        raise PieceworkError(f"{failure}\nTo go on without the server, name the vault with --vault.{used}")
    return vaults[0]
