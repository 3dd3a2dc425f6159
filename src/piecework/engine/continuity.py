"""Noticing that a market's database has gone, so that a new or different market never takes its place in silence."""

import logging
from hashlib import sha256

from piecework.local.atomic import write_file
from piecework.local.home import home, private_folder
from piecework.protocol.records import Genesis
from piecework.store.database import FormatError

log = logging.getLogger("piecework.node")


class Continuity:
    """What a node knows of its database from before. A file in the home tells a restart that it had a market."""

    def __init__(self, database: str, *, persistent: bool) -> None:
        self._database = database
        self._file = home() / "markets" / sha256(database.encode()).hexdigest()[:16] if persistent else None
        self._market: str | None = None
        # The last entry that this process committed, on a database that must not go back.
        self.position = 0

    @property
    def expects_market(self) -> bool:
        return self._market is not None or (self._file is not None and self._file.exists())

    def missing(self) -> FormatError:
        way_out = f"delete {self._file} and start again" if self._file else "start again"
        return FormatError(
            f"{self._database} held a market, which is gone. Put the database back, or run: piecework restore BACKUP\n"
            f"For a new market there, with none of the old balances or jobs, {way_out}."
        )

    def check(self, genesis: Genesis | None, position: int) -> None:
        """Raise unless a database with this first entry and last position carries on from what was known."""
        if genesis is None:
            if self.expects_market:
                raise self.missing()
        elif self._market not in (None, genesis.id) or position < self.position:
            found = "an older copy of the market" if genesis.id == self._market else "another market"
            raise FormatError(f"{self._database} now holds {found}. Put the right one back, or restart to serve it.")

    def note(self, genesis: Genesis) -> None:
        if self._market is None and self._file is not None and not self._file.exists():
            try:
                private_folder("markets")
                write_file(self._file, f"{self._database}\n".encode())
            except OSError as error:
                log.warning("a restart will not notice if the database goes missing: %s", error)
        self._market = genesis.id
