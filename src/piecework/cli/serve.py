"""`piecework serve`."""

from functools import partial
from typing import Annotated

from cyclopts import Parameter

from piecework.cli.chain import NO_BACKING, Backing
from piecework.cli.database import database_location
from piecework.cli.options import BehindProxy, Host, Port, TlsCert, TlsKey
from piecework.cli.output import say
from piecework.cli.welcome import welcome
from piecework.dashboard.routes import Dashboard
from piecework.engine.engine import Settings
from piecework.engine.founding import default_founding
from piecework.engine.node import Node
from piecework.protocol.errors import UsageError
from piecework.protocol.file_requests import DEFAULT_FILE_QUOTA
from piecework.protocol.http import DEFAULT_HOST, DEFAULT_PORT
from piecework.server import logs, serving
from piecework.server.app import run_node


def serve(
    *,
    db: Annotated[str | None, Parameter(metavar="PATH|URL")] = None,
    files: Annotated[str | None, Parameter(metavar="PATH|URL")] = None,
    file_quota: Annotated[float, Parameter(metavar="GB")] = DEFAULT_FILE_QUOTA // 10**9,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    advertise: Annotated[str | None, Parameter(metavar="URL")] = None,
    node_key: Annotated[str | None, Parameter(metavar="KEY")] = None,
    public: bool = False,
    tls_cert: TlsCert | None = None,
    tls_key: TlsKey | None = None,
    behind_proxy: BehindProxy = False,
    log_format: logs.LogFormat = "text",
    backing: Backing = NO_BACKING,
) -> None:
    """Serve a market.

    The first start makes the market, the keys `operator`, `node` and `default`, the queue `default` with the operator
    as its arbiter, and 1,000 credits for `default`.

    Parameters
    ----------
    db
        A SQLite file or a postgresql:// URL. Default: PIECEWORK_DB, which keeps a password off the command line, then
        market.db in PIECEWORK_HOME.
    files
        A folder, or a bucket such as s3://BUCKET/PREFIX, for stored files. The market remembers it. Default: a folder
        beside a SQLite file, or PostgreSQL itself.
    file_quota
        How many gigabytes of stored files each member may have.
    advertise
        The URL at which clients reach this node, which standbys send them to. Default: where it listens.
    node_key
        The name or file of the key that signs the log's heads and the crank. Default: the key named `node`.
    public
        Let anyone read the records and the log. Payloads and results stay private.
    log_format
        How to write the log to stderr: for people, or as one JSON object a line.
    """
    if advertise is not None and not advertise.startswith(("http://", "https://")):
        raise UsageError(f"--advertise takes a URL such as https://market.example.com, not {advertise!r}.")
    if tls_key and not tls_cert:
        raise UsageError("--tls-key needs --tls-cert.")
    if not 0 <= file_quota <= 10**6:
        raise UsageError("--file-quota takes a number of gigabytes, up to a million.")
    logs.configure(log_format)
    location = database_location(db)
    listener = serving.listen(host, port, tls_cert=tls_cert, tls_key=tls_key, behind_proxy=behind_proxy)
    settings = Settings(url=(advertise or listener.url).rstrip("/"), public=public)
    found = partial(backing.found if backing.vault else default_founding, node_key)
    node = Node(
        location, settings, node_key=node_key or "node", found=found, files=files, file_quota=int(file_quota * 10**9)
    )
    vault_routes, start_bridge = backing.attach(node, node_key)

    def on_ready() -> None:
        if log_format == "json":
            logs.log.info("Serving at %s", listener.url, extra={"event": "serving", "url": listener.url})
        else:
            say(welcome(node, listener.url))
        start_bridge()

    run_node(node, listener, [*Dashboard(node).routes(), *vault_routes], on_ready)
