"""Writes cli.md from the commands' own help. Run: python docs/cli_reference.py"""

import inspect
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from cyclopts import App, Argument, Parameter

from piecework.cli.app import COMMANDS, NAMES, build_app
from piecework.protocol.units import show_duration, to_ms

PAGE = Path(__file__).with_name("cli.md")
SHARED = ("--url", "--key")

INTRODUCTION = """\
# Command line

Every command of `piecework`. The [quickstart](quickstart.md) shows them at work, and `piecework COMMAND --help` has the
same text as this page, which `python docs/cli_reference.py` writes.

## Conventions

| Setting | Option | Variable | Default |
|---|---|---|---|
| The market | `--url` | `PIECEWORK_URL` | `http://127.0.0.1:7420` |
| The key, by name or file | `--key` | `PIECEWORK_KEY` | `default` |
| The folder of keys and the default database | | `PIECEWORK_HOME` | The user's data folder, such as `~/.local/share/piecework` |
| The server's database | `--db` | `PIECEWORK_DB` | `market.db` in `PIECEWORK_HOME` |

Every command that talks to a market takes `--url` and `--key`. When no key is named, what only the operator may do
(`invite`, `mint`, `rotate`, and changing members and queues) uses the key `operator`, if this home has it. So does
`arbiter`.

Every client, in the SDK, a worker, a command, a witness or a vault's server, uses the proxy in `https_proxy` or
`http_proxy`, and failing that `all_proxy`, in lower or upper case. It is an HTTP proxy, written
`http://user:password@host:port`. Loopback is always reached directly, and so is whatever `no_proxy` lists: hosts or
domains, with or without a port, networks such as `10.0.0.0/8`, or `*`. `~/.netrc` is never read.

| Value | Is written |
|---|---|
| Amount | In tokens: `0.25`. Too many decimals is an error, never a rounding. |
| Address | In base58, or as the name of a member or of one of your keys |
| Duration | With a unit: `500ms`, `90s`, `5m`, `1h30m`, `7d` |
| Time | `2030-01-31` or `2030-01-31T09:00` in your time zone, `2030-01-31T09:00Z`, or a duration from now |
| Text that begins with `-` | After `--`, at the end of the line |

| Exit code | Means |
|---|---|
| 0 | Done |
| 1 | Refused or failed. A command on many ids does all that it can, and exits 1 if any was refused. |
| 2 | The command line is wrong |
| 130, 141 | Ended by Ctrl-C, or by a closed pipe |

Data goes to stdout, and progress and errors to stderr. A payload or result of text or bytes is written exactly as it is,
except to a terminal, where control characters are spelled out. Data that cannot be written, because stdout is closed or
its disk is full, is an error with exit code 1, and what the command had done by then stays done. A message that cannot
be written to stderr is dropped.

With `--json`, amounts are decimal strings of tokens, and `due_ms` is the deadline in Unix milliseconds, or null. A
`payload` or `result` has its type beside it, as in `result_type`: `text`, `json`, or `bytes` in base64. In a `timeline`, what
the market did by itself in the creator's name has a `cause`.

`--all` on `job approve`, `dispute`, `cancel` and `close` passes over the jobs of tasks, which `task result` and
`task close` settle. `job close --all` also passes over the jobs that an unfinished job comes after.

In a statement, `amount` is the change of the wallet and `stake` that of the stake, so a slash shows in `stake` alone.
CSV and JSON give times in UTC. In CSV, a memo that a spreadsheet would run as a formula gets an apostrophe in front.
"""  # noqa: E501


def commands_under(name: str) -> Iterator[tuple[str, App]]:
    app = build_app(name)[name]
    if app.default_command is not None:
        yield name, app
    for sub in app:
        if not sub.startswith("-"):
            yield f"{name} {sub}", app[sub]


def arguments_of(command: App) -> list[Argument]:
    found = command.assemble_argument_collection(default_parameter=Parameter(negative=()), parse_docstring=True)
    return [argument for argument in found if argument.show and argument.name not in SHARED]


def _spelling(argument: Argument) -> str:
    word = argument.name.lstrip("-").upper().replace("-", "_")
    if not argument.name.startswith("-"):
        return f"{word}…" if argument.token_count()[1] or argument.is_var_positional() else word
    names = ", ".join(argument.names) if len(argument.names) > 1 else argument.name
    word = "N" if argument.hint is int else word
    return names if argument.is_flag() else f"{names} {argument.parameter.metavar or word.rpartition('_')[2]}"


def _synopsis(name: str, command: App) -> str:
    words = [
        _spelling(argument) if argument.required else f"[{_spelling(argument)}]" for argument in arguments_of(command)
    ]
    return " ".join(["piecework", name, *words])


def _meaning(argument: Argument) -> str:
    parts, default = [" ".join((argument.parameter.help or "").split())], argument.field_info.default
    if choices := argument.get_choices():
        parts.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if isinstance(default, timedelta):
        parts.append(f"Default: {show_duration(to_ms(default))}.")
    elif type(default) in (int, str) and "Default" not in parts[0]:
        parts.append(f"Default: `{default}`.")
    return " ".join(parts).strip()


def _description(command: App) -> str:
    return re.split(r"\n(?:Parameters|Args:)\n", inspect.cleandoc(command.help))[0].strip()


def _table(headers: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (headers, ("---", "---"), *rows)]
    return "\n".join(f"| {line} |" for line in lines) if rows else ""


def _section(name: str) -> str:
    commands = dict(commands_under(name))
    if name in commands:
        overview = f"`{_synopsis(name, commands[name])}`\n\n{_description(commands[name])}"
    else:
        rows = [(f"`{_synopsis(*pair)}`", " ".join(_description(pair[1]).split())) for pair in commands.items()]
        overview = _table(("Command", "Does"), rows)
    users: dict[tuple[str, str], list[str]] = {}
    for full_name, command in commands.items():
        for argument in arguments_of(command):
            if argument.name != "--json" and (name in commands or argument.name.startswith("-")):
                users.setdefault((_spelling(argument), _meaning(argument)), []).append(full_name.split()[-1])
    spellings = [spelling for spelling, _ in users]
    options = [
        (f"`{spelling}`" + f" ({', '.join(among)})" * (spellings.count(spelling) > 1), meaning)
        for (spelling, meaning), among in users.items()
        if meaning
    ]
    return f"## {name}\n\n{overview}\n\n{_table(('Argument', 'Meaning'), options)}".rstrip()


def page() -> str:
    rows = [(heading, ", ".join(f"[{name}](#{name})" for name, _, _ in some)) for heading, some in COMMANDS.items()]
    index = _table(("For", "Commands"), rows)
    sections = map(_section, NAMES)
    return "\n\n".join([INTRODUCTION.rstrip(), f"## Commands\n\n{index}", *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
