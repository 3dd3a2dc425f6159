"""Which database a command works on."""

import os

from piecework.local.home import private_folder


def database_location(given: str | None) -> str:
    return given or os.environ.get("PIECEWORK_DB") or str(private_folder() / "market.db")
