"""`piecework witness`."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import Annotated, Final

from cyclopts import Parameter, validators

from piecework.cli.chain import DEFAULT_CLUSTER, Cluster, server_urls
from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.options import BehindProxy, Host, Port, TlsCert, TlsKey
from piecework.cli.output import say
from piecework.local.home import load_key
from piecework.protocol.http import DEFAULT_HOST
from piecework.protocol.limits import MIB
from piecework.server import serving

DEFAULT_WITNESS_PORT: Final = 7421


def witness(
    vault: Annotated[str, Parameter(metavar="VAULT")],
    /,
    *,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_WITNESS_PORT,
    tls_cert: TlsCert | None = None,
    tls_key: TlsKey | None = None,
    behind_proxy: BehindProxy = False,
    memory_mib: Annotated[int | None, Parameter(validator=validators.Number(gte=128))] = None,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Audit a market as it runs, sign its true roots, veto all others, and serve the leaves.

    The key must be one of the vault's witnesses, and needs a little SOL for vetoes.

    Args:
        vault: The vault's address.
        memory_mib: Past this much memory, it stops following the log and only vetoes. Default: half the machine's.
    """
    chain, key, urls = cluster.connect(), load_key(client.key), server_urls(client)
    from piecework.solana.witness import witnessing

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    listener = serving.listen(host, port, tls_cert=tls_cert, tls_key=tls_key, behind_proxy=behind_proxy)

    most_bytes = memory_mib and memory_mib * MIB

    async def serve() -> None:
        async with chain, witnessing(chain, vault, key, ",".join(urls), cluster.poll_s, most_bytes) as witness:
            ready = partial(say, f"Witnessing {vault} as {key.address}, at {listener.url}")
            await serving.serve(serving.application(witness.routes()), listener, ready)

    with listener.socket, suppress(KeyboardInterrupt):
        asyncio.run(serve())
