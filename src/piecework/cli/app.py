"""The table of commands, each imported only when it is run, and how every command ends."""

import sys
from typing import Final

from cyclopts import App, CycloptsError, Group, Parameter

from piecework.cli.output import complain
from piecework.cli.streams import explain
from piecework.protocol.errors import PieceworkError, UsageError

DONE: Final = 0
FAILED: Final = 1
USAGE: Final = 2
# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED: Final = 130
PIPE_CLOSED: Final = 141

# Under each heading of `piecework --help`: a name, "module:function or App" within piecework.cli, and one short line.
COMMANDS: Final = {
    "Getting started": [
        ("serve", "serve:serve", "Serve a market."),
        ("demo", "demo:demo", "Watch a temporary market, with a crash and a liar."),
        ("dashboard", "dashboard:dashboard", "Open the dashboard, logged in as your key."),
    ],
    "Paying for work": [
        ("post", "post:post", "Post one job, and wait for its result if asked."),
        ("map", "map:map_rows", "Pay for each row of a file, or each file of a folder."),
        ("auction", "auction:auction", "Auction one task to up to three workers."),
        ("job", "job:app", "List, show, review and settle jobs."),
        ("task", "task:app", "List, show and steer bidding tasks."),
        ("schedule", "schedule:app", "Post a job at set times, within a budget."),
        ("mcp", "mcp:mcp", "Let an AI agent hire and work, under a granted key."),
        ("block", "block:block", "Keep a worker from your jobs, or list those you block."),
        ("unblock", "block:unblock", "Let a worker back."),
    ],
    "Doing work": [
        ("worker", "worker:worker", "Do jobs, with Python handlers or any program."),
        ("kinds", "kind:kinds", "List the work that is wanted and offered."),
        ("kind", "kind:app", "Show or publish the description of a kind of work."),
        ("online", "online:online", "List the connected workers, and what they take."),
        ("stake", "stake:app", "List workers, and manage your stake."),
        ("arbiter", "arbiter:arbiter", "Rule on disputes, by redoing each job."),
    ],
    "Money": [
        ("balance", "money:balance", "Show an account's money, and what waits for it."),
        ("statement", "statement:statement", "List every movement of an account's money."),
        ("report", "report:report", "Total spending, earnings, slashes and jobs."),
        ("transfer", "money:transfer", "Pay another member."),
        ("burn", "money:burn", "Destroy your own credit, to cash out."),
        ("vault", "vault:app", "Move real tokens in and out of a market on Solana."),
    ],
    "Keys": [
        ("keygen", "keys:keygen", "Make a key."),
        ("keys", "keys:keys", "List the keys on this machine."),
        ("grant", "grants:grant", "Let a key act for your account, within limits."),
        ("revoke", "grants:revoke", "End a key's grant at once."),
        ("grants", "grants:grants", "List the keys that you have granted."),
    ],
    "Running a market": [
        ("invite", "member:invite", "Make a key a member."),
        ("member", "member:app", "List, rename and remove members."),
        ("mint", "money:mint", "Make new credit."),
        ("queue", "queue:app", "List, show, create and pause queues."),
        ("backup", "backup:backup", "Copy a market to a file, while it serves."),
        ("restore", "backup:restore", "Load a backup into a new database."),
        ("compact", "backup:compact", "Give back the disk space of closed jobs."),
        ("rotate", "rotate:rotate", "Replace the node's or the operator's key."),
        ("metrics-token", "metrics_token:metrics_token", "Print the token that Prometheus needs for /metrics."),
    ],
    "Checking a market": [
        ("audit", "audit:audit", "Check a market's whole history, trusting nothing."),
        ("simulate", "simulate:simulate", "Show what each cheat gains under a queue's terms."),
        ("transaction", "transaction:transaction", "Find out what became of a transaction."),
        ("crank", "crank:crank", "Send whatever has fallen due."),
        ("witness", "witness:witness", "Guard the vault of a market on Solana."),
    ],
}
NAMES: Final = [name for commands in COMMANDS.values() for name, _, _ in commands]


def _shown_default(default: object) -> str | None:
    return None if default is None or default is False or default == () else str(default)


def build_app(chosen: str | None = None) -> App:
    """The `chosen` command's help is its docstring, as Markdown. The front page needs neither, and is quicker so."""
    app = App(
        name="piecework",
        help="A job queue in which work is paid for. Each command has its own --help.",
        help_format="markdown" if chosen in NAMES else "plaintext",
        default_parameter=Parameter(negative=(), show_default=_shown_default),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for place, (heading, commands) in enumerate(COMMANDS.items()):
        group = Group(heading, sort_key=place)
        for name, target, summary in commands:
            line = None if name == chosen else summary
            app.command(f"piecework.cli.{target}", name=name, help=line, group=group, sort_key=NAMES.index(name))
    app["--help"].group = app["--version"].group = Group("Options", sort_key=len(COMMANDS))
    return app


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit code."""
    try:
        code = int(build_app(next(iter(arguments), None))(arguments) or DONE)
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
        return PIPE_CLOSED
    except SystemExit as exit:
        # rich, which prints the help, exits with 1 on a closed pipe.
        if isinstance(exit.__context__, BrokenPipeError):
            return PIPE_CLOSED
        raise
    except UnicodeEncodeError as error:
        complain(f"{error.object[:80]!r} cannot be written as {error.encoding}. Check the text, and the locale.")
        return FAILED
    except OSError as error:
        complain(explain(error))
        return FAILED
    return code
