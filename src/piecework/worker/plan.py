"""What the user asked of a worker."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from piecework.local.home import addresses_of
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_AVOIDED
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


class Code(NamedTuple):
    """What a handler's process runs, and the names of the modules that it comes from."""

    functions: dict[str, Callable[[Any], Any]]
    setups: list[Callable[[], Any]]
    modules: set[str]


@dataclass
class Plan:
    stake: Tokens | None
    concurrency: int
    queue: str
    url: "Location | None"
    key: "KeySource | None"
    max_active: int | None
    grace_s: float
    # The module that made the worker, and whether the program's own script or `piecework worker` starts it.
    module: str
    is_in_script: bool
    # Tells a program's workers apart, in a process that runs it again.
    number: int = field(default_factory=itertools.count().__next__)
    handlers: dict[str, Handler] = field(default_factory=dict)
    setups: list[Callable[[], Any]] = field(default_factory=list)
    # The creators that the user does not want to serve.
    avoid: tuple[str, ...] = ()
    # What this machine has, for jobs with needs.
    offers: dict[str, str | int | float] = field(default_factory=lambda: {"piecework": 2})
    # Whether async handlers run in handlers' processes too, as they do for an arbiter.
    is_all_in_processes: bool = False

    def functions(self, *, asynchronous: bool) -> dict[str, Callable[[Any], Any]]:
        """Those that run on the worker's own event loop, or those that run in handlers' processes."""
        return {
            kind: each.function
            for kind, each in self.handlers.items()
            if (is_async(each.function) and not self.is_all_in_processes) == asynchronous
        }

    def require_handlers(self) -> None:
        if not self.handlers:
            raise PieceworkError('this worker has no handler. Add one with @worker.handler("KIND").')

    def code(self) -> Code:
        functions = self.functions(asynchronous=False)
        modules = {self.module, *(getattr(each, "__module__", None) or self.module for each in functions.values())}
        # `multiprocessing` imports the script under another name.
        return Code(functions, self.setups, modules - {"__main__"} | {"__mp_main__"})

    def add_avoided(self, creators: Iterable[str]) -> None:
        self.avoid = tuple(dict.fromkeys(self.avoid + addresses_of(creators, "avoid")))
        if len(self.avoid) > MAX_AVOIDED:
            raise Refused("invalid", f"a worker can avoid {MAX_AVOIDED} creators at most, not {len(self.avoid)}.")

    def override(self, min_reward: Tokens | None, bid: Tokens | None, **settings: Any) -> None:
        """Replace the settings that are not None. `min_reward` and `bid` apply to every handler."""
        vars(self).update({name: value for name, value in settings.items() if value is not None})
        for kind, each in self.handlers.items():
            self.handlers[kind] = Handler(each.function, min_reward or each.min_reward, bid or each.bid)
