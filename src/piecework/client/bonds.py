"""Telling a creator that its wallet could not pay the bond of a dispute, while there is time to fill it."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from piecework.protocol.costs import dispute_bond
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.paging import pages
from piecework.protocol.queries import GetBalance, ListJobs
from piecework.protocol.records import Account, Terms

if TYPE_CHECKING:
    from piecework.client.session import Session

_TRUSTED_S: Final = 60.0
_QUIET_S: Final = 600.0

log: Final = logging.getLogger("piecework")


class BondWatch:
    """Counts down from the wallet as it was last read, so that a post seldom has to ask for it.

    It reads again after a minute, and when the count says that the wallet is short, since money also comes back.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._wallet = 0
        self._terms: dict[str, Terms] = {}
        self._trusted_until = self._quiet_until = 0.0
        self._reading: asyncio.Task[None] | None = None

    def forget(self) -> None:
        """Money may have left the wallet in another way."""
        self._trusted_until = 0.0

    async def before_posting(self, queue: str, price: int, seats: int = 0) -> int:
        """The bond that the wallet will be short of after this job, or this task with its `seats`. Otherwise 0."""
        if (now := time.monotonic()) < self._quiet_until:
            return 0
        terms = self._terms.get(queue)
        if terms is None or now > self._trusted_until or sum(_needs(price, seats, terms)) > self._wallet:
            # Concurrent posts share one reading.
            self._reading = self._reading or asyncio.create_task(self._read(queue))
            await asyncio.shield(self._reading)
            if (terms := self._terms.get(queue)) is None:
                return 0
        cost, bond = _needs(price, seats, terms)
        self._wallet -= cost
        return bond if self._wallet < bond else 0

    async def _read(self, queue: str) -> None:
        session = self._session
        try:
            if time.monotonic() < self._trusted_until:
                # Posts that are on their way have been counted, and must not come back.
                await session.outbox.flush()
            # The post is refused too, and says why in its own words.
            with suppress(Refused):
                self._terms[queue] = await session.terms(queue)
                self._wallet = (await session.connection.read(GetBalance(session.account))).account.wallet
                self._trusted_until = time.monotonic() + _TRUSTED_S
        finally:
            self._reading = None

    def warn(self, bond: int, work: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until, show = time.monotonic() + _QUIET_S, self._session.token.show
            log.warning(
                "Your wallet is too low to dispute %s: that takes a bond of %s. Add to it before the review ends, "
                "or even a wrong result is paid. See: piecework balance",
                *(work, show(bond)),
            )


def _needs(price: int, seats: int, terms: Terms) -> tuple[int, int]:
    """What posting takes from the wallet, and the bond for disputing one result."""
    return max(seats, 1) * price + (1 + seats) * terms.job_rent, dispute_bond(price, terms)


async def bonds_to_review(session: "Session", account: Account) -> int:
    """What it would take to dispute every result that waits for this account's review."""
    rewards = Counter[tuple[str, int]]()
    listing = ListJobs(creator=account.address, states=("submitted",), limit=MAX_PAGE)
    if account.unreviewed:
        async for page in pages(session.connection.read, listing):
            rewards.update((job.queue, job.reward) for job in page.jobs)
    return sum([count * dispute_bond(reward, await session.terms(queue)) for (queue, reward), count in rewards.items()])
