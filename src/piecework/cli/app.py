"""The table of commands. Each is imported only when it is run."""

import sys

from cyclopts import App

from piecework.protocol.errors import PieceworkError

# Name, "module:function or App" within piecework.cli, and the line in `piecework --help`.
COMMANDS = [
    ("serve", "serve:serve", "Serve a market."),
]


def run(arguments: list[str]) -> int:
    app = App(name="piecework", help="A job queue in which work is paid for.", result_action="return_value")
    for name, target, summary in COMMANDS:
        app.command(f"piecework.cli.{target}", name=name, help=summary)
    try:
        return int(app(arguments) or 0)
    except PieceworkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
