"""The table of commands, each imported only when it is run, and how every command ends."""

import os
import sys
from typing import Final

from cyclopts import App, CycloptsError, Parameter

from piecework.cli.output import UsageError, complain
from piecework.protocol.errors import PieceworkError

DONE: Final = 0
FAILED: Final = 1
USAGE: Final = 2
# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED: Final = 130
PIPE_CLOSED: Final = 141

# Name, "module:function or App" within piecework.cli, and the line in `piecework --help`.
COMMANDS = [
    ("serve", "serve:serve", "Serve a market."),
    ("audit", "audit:audit", "Check a market's whole history, trusting nothing."),
    ("backup", "backup:backup", "Copy a market to a file, while it serves."),
    ("restore", "backup:restore", "Load a backup into a new database."),
]


def build_app() -> App:
    app = App(
        name="piecework",
        help="A job queue in which work is paid for.",
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for name, target, summary in COMMANDS:
        app.command(f"piecework.cli.{target}", name=name, help=summary)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        code = int(build_app()(arguments) or DONE)
        sys.stdout.flush()
    except CycloptsError as error:
        complain(f"{error}\nSee: {' '.join(['piecework', *(error.command_chain or ())])} --help")
        return USAGE
    except PieceworkError as error:
        complain(error)
        return USAGE if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else error)
        return FAILED
    return code
