"""`piecework metrics-token`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import Url
from piecework.cli.output import say
from piecework.client.blocking import connect
from piecework.engine.node_key import local_node_key
from piecework.local.home import load_key
from piecework.protocol.errors import Unavailable
from piecework.protocol.keys import Key
from piecework.protocol.queries import GetMarket
from piecework.server.metrics import TOKEN_PURPOSE


def metrics_token(*, node_key: Annotated[str | None, Parameter(metavar="KEY")] = None, url: Url = None) -> None:
    """Print the bearer token that Prometheus needs for /metrics. It is the same on every node of a market.

    Args:
        node_key: The name or file of the node's key, from which the token is derived. Default: the key named `node`,
            or the one that has replaced it.
    """
    key = load_key(node_key) if node_key else _present_node_key(url)
    print(key.derive(TOKEN_PURPOSE).hex())


def _present_node_key(url: str | None) -> Key:
    try:
        # Any key may ask this, and a server's home need have no member's.
        with connect(url, Key.generate()) as market:
            info = market.read(GetMarket())
    except Unavailable:
        say("The market is not answering. If its node's key was ever replaced, name the new one with --node-key.")
    else:
        if info.node not in (None, info.genesis.node):
            return local_node_key(info.node, info.genesis, "node")
    return load_key("node")
