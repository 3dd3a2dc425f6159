"""`piecework serve`."""

import logging
import sys
from pathlib import Path

from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.protocol.home import private_folder
from piecework.protocol.http import DEFAULT_HOST, DEFAULT_PORT
from piecework.server import serving


def serve(
    *,
    db: str | None = None,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_PORT,
    advertise: str | None = None,
    public: bool = False,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    behind_proxy: bool = False,
) -> None:
    """Serve a market."""
    logging.basicConfig(level=logging.INFO)
    listener = serving.listen(host, port, tls_cert=tls_cert, tls_key=tls_key, behind_proxy=behind_proxy)
    node = Node(db or str(private_folder() / "market.db"), Settings(url=advertise or listener.url, public=public))
    serving.serve(node, listener, lambda: print(f"Serving at {listener.url}", file=sys.stderr, flush=True))
