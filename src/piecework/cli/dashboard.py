"""`piecework dashboard` and `piecework metrics-token`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.output import say
from piecework.dashboard.links import market_link, open_browser
from piecework.dashboard.signer import run_signer
from piecework.local.home import load_key
from piecework.protocol.errors import UsageError
from piecework.server.metrics import TOKEN_PURPOSE


async def dashboard(
    *, no_open: bool = False, read_only: bool = False, signer_port: int = 0, client: Client = DEFAULT_CLIENT
) -> None:
    """Open the dashboard, logged in as your key.

    It prints a link that works once, within 5 minutes, and keeps running to sign what you confirm in the browser.
    Your key stays in this process.

    Parameters
    ----------
    no_open
        Only print the link.
    read_only
        Print a link for any device, such as a phone, and exit. That session cannot sign.
    signer_port
        The loopback port of the signer, for forwarding it over SSH. 0 takes a free one.
    """
    async with client.connect_async() as market:
        connection = market.session.connection
        if connection.url is None:
            raise UsageError("the dashboard needs a server. Run `piecework serve`, and give its http:// URL.")
        if read_only:
            print(await market_link(connection, None))
            return

        def on_ready(link: str) -> None:
            print(link, flush=True)
            say(f"This link logs a browser in as {market.address}, once. Open it if it does not open by itself.")
            say("Leave this running to sign what you confirm there. Ctrl-C stops it.")
            if not no_open:
                open_browser(link)

        await run_signer(market, signer_port, on_ready, say)


def metrics_token(*, node_key: Annotated[str, Parameter(metavar="KEY")] = "node") -> None:
    """Print the bearer token that Prometheus needs for /metrics. It is the same on every node of a market.

    Parameters
    ----------
    node_key
        The name or file of the market's node key, from which the token is derived.
    """
    print(load_key(node_key).derive(TOKEN_PURPOSE).hex())
