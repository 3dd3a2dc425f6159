"""What the user asked of a worker."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from piecework.protocol.units import Tokens

if TYPE_CHECKING:
    from piecework.client.connection import Location
    from piecework.local.home import KeySource


class OpenTask(NamedTuple):
    """A task that takes bids, as a `bid=` function sees it. `price` is the most that a bid may be."""

    id: int
    kind: str
    payload: Any
    price: Decimal
    seats: int
    timeout: float
    creator: str


# It may be async.
Pricer = Callable[[OpenTask], Any]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    min_reward: Tokens
    bid: Tokens | Pricer | None


@dataclass
class Plan:
    stake: Tokens | None
    concurrency: int
    queue: str
    url: "Location | None"
    key: "KeySource | None"
    max_active: int | None
    grace_s: float
    handlers: dict[str, Handler] = field(default_factory=dict)
    setups: list[Callable[[], Any]] = field(default_factory=list)

    def functions(self, *, asynchronous: bool) -> dict[str, Callable[[Any], Any]]:
        return {kind: each.function for kind, each in self.handlers.items() if is_async(each.function) == asynchronous}
