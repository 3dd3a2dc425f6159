"""What a server says once it is ready."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from piecework.engine.node import Node
from piecework.local.home import home, key_path
from piecework.protocol.http import DEFAULT_URL


def own_command() -> str:
    """What to type to run this very program, which after `make run` is not on the PATH."""
    program = Path(sys.argv[0])
    if program.name != "piecework":
        return shlex.join([sys.executable, "-m", "piecework"])
    on_path = shutil.which("piecework")
    return "piecework" if on_path and program.samefile(on_path) else shlex.quote(str(program.absolute()))


def welcome(node: Node, url: str) -> str:
    lines = [f"Serving at {url}"]
    if node.founded:
        lines.append(f"This is a new market. Its keys are in {home() / 'keys'}: back them up.")
    # The example spends the credit that a market without a chain gives to `default`.
    if not node.is_writer or node.service().engine.market.genesis.vault or not key_path("default").exists():
        return "\n".join(lines)
    settings = {"PIECEWORK_HOME": str(home().absolute())} if os.environ.get("PIECEWORK_HOME") else {}
    if node.settings.url != DEFAULT_URL:
        settings["PIECEWORK_URL"] = node.settings.url
    piecework = own_command()
    commands = [
        *(f"export {name}={shlex.quote(value)}" for name, value in settings.items()),
        f"{piecework} worker --kind wc -- wc -w &",
        f"{piecework} post wc 'to be or not to be' --reward 0.25 --wait",
        f"{piecework} balance",
        f"{piecework} dashboard",
    ]
    return "\n".join([*lines, "", "Try it in another terminal:", *(f"  {command}" for command in commands), ""])
