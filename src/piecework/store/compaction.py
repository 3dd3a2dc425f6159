"""Returning to the system the space that closed jobs took in the database."""

from contextlib import closing
from typing import NamedTuple

from piecework.protocol.errors import PieceworkError
from piecework.store.store import Store


class Compacted(NamedTuple):
    """The bytes that the database took on its disk."""

    before: int
    after: int


def compact(location: str) -> Compacted:
    """Write the tables afresh. It holds the lease meanwhile, and an interruption loses nothing."""
    with closing(Store.open(location)) as store:
        database = store.database
        if not database.try_lease():
            raise PieceworkError(
                f"a server is running on {database.name}, and compacting would hold up all its commits. Stop it and "
                "any standby first. While it runs, it uses the space of closed jobs again for new ones."
            )
        before = database.size()
        database.compact()
        return Compacted(before, database.size())
