"""What is to be bought for each row, and what that can cost."""

from dataclasses import dataclass
from typing import Any, Self

from piecework.cli.map.lines import fingerprint
from piecework.client.market import AsyncMarket
from piecework.client.options import job_order, task_order
from piecework.client.task import require_rounds
from piecework.protocol.errors import Refused
from piecework.protocol.units import show_duration


@dataclass(frozen=True)
class Order:
    kind: str
    queue: str
    is_auction: bool
    # For the SDK's `map`.
    options: dict[str, Any]
    # The most that a row can cost, and the most rent that it holds until it is closed.
    most: int
    rent: int
    # Results are used again only where this is the same.
    origin: str

    @classmethod
    async def checked(cls, market: AsyncMarket, kind: str, queue: str, options: dict[str, Any]) -> Self:
        """Refuses what the market would, so that a dry run does too."""
        session, terms = market.session, await market.session.terms(queue)
        options = {"queue": queue} | {name: value for name, value in options.items() if value is not None}
        rest: Any = dict(options)
        if "reward" in rest:
            job = job_order(session, kind, rest.pop("reward"), rest)
            timeout_ms, most, rent, checking = job.timeout_ms, job.reward, terms.job_rent, "job"
        else:
            require_rounds(rounds := rest.pop("rounds", 1))
            task = task_order(session, kind, rest.pop("price"), rest)
            bonds = (task.seats - 1) * (task.price * terms.dispute_bond_bps // 10_000)
            timeout_ms, most = task.timeout_ms, task.seats * task.price + bonds
            rent = (1 + task.seats * rounds) * terms.job_rent
            checking = "agreement" if task.min_results > 1 else "auction"
        if timeout_ms < terms.min_timeout_ms:
            shortest = show_duration(terms.min_timeout_ms)
            raise Refused("invalid", f"the shortest --timeout in queue {queue} is {shortest}.")
        origin = fingerprint(f"{market.genesis.id} {kind} {checking}".encode())[:8]
        return cls(kind, queue, checking != "job", options, most, rent, origin)
