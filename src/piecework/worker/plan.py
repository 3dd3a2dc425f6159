"""What the user asked of a worker."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import msgspec

from piecework.protocol.attachments import PARTS_NEED
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.fields import Offers
from piecework.protocol.limits import MAX_AVOIDED, SECOND
from piecework.protocol.units import DURATION_UNITS, Tokens
from piecework.worker.calls import Callee

if TYPE_CHECKING:
    from piecework.client.connection import Location
    from piecework.local.home import KeySource

DEFAULT_CACHE_GB: Final = 10.0
DEFAULT_GRACE_S: Final = 8
_RATE: Final = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)/([smhd])")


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


def _on_a_thread(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(function, updated=())
    async def call(payload: Any) -> Any:
        # It loads asyncio, which handlers' processes can do without.
        from piecework.local.threads import in_thread

        result = await in_thread(partial(function, payload))
        return await result if inspect.isawaitable(result) else result

    return call


def jobs_a_second(rate: str | float) -> float:
    found = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    jobs = float(found[1]) * SECOND / DURATION_UNITS[found[2]] if found else rate
    if isinstance(jobs, str | bool) or not 0 < jobs < float("inf"):
        raise Refused("invalid", f'{rate!r} is not a rate. Write it like "10/s", "100/m" or "1000/h".')
    return jobs


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    min_reward: Tokens
    bid: Tokens | Pricer | None
    # The most payloads in one call, for a function that takes a list of them.
    batch: int | None = None
    # The most jobs that start in a second.
    rate: float | None = None


class Code(NamedTuple):
    """What a handler's process runs, and the names of the modules that it comes from."""

    functions: dict[str, Callable[[Any], Any]]
    setups: list[Callable[[], Any]]
    modules: set[str]
    batched_kinds: set[str]

    def callees(self) -> dict[str, Callee]:
        return {kind: Callee(each, takes_batch=kind in self.batched_kinds) for kind, each in self.functions.items()}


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
    # The creators that the user does not want to serve, as addresses or as names that the market has to look up.
    avoid: tuple[str, ...] = ()
    # What this machine has, for jobs with needs.
    offers: dict[str, str | int | float] = field(default_factory=lambda: dict(PARTS_NEED))
    cache_gb: float = DEFAULT_CACHE_GB
    # Whether async handlers run in handlers' processes too, as they do for an arbiter.
    is_all_in_processes: bool = False
    # Whether plain handlers run on threads of the worker's own process, as they do in a test's sandbox.
    is_inline: bool = False

    def functions(self, *, asynchronous: bool) -> dict[str, Callable[[Any], Any]]:
        """Those that run on the worker's own event loop, or those that run in handlers' processes."""
        return {
            kind: _on_a_thread(each.function) if self.is_inline and not is_async(each.function) else each.function
            for kind, each in self.handlers.items()
            if (self.is_inline or (is_async(each.function) and not self.is_all_in_processes)) == asynchronous
        }

    def require_handlers(self) -> None:
        if not self.handlers:
            raise PieceworkError('this worker has no handler. Add one with @worker.handler("KIND").')

    def code(self, *, asynchronous: bool = False) -> Code:
        functions = self.functions(asynchronous=asynchronous)
        batched_kinds = {kind for kind, each in self.handlers.items() if each.batch}
        modules = {self.module, *(getattr(each, "__module__", None) or self.module for each in functions.values())}
        # `multiprocessing` imports the script under another name.
        return Code(functions, self.setups, modules - {"__main__"} | {"__mp_main__"}, batched_kinds)

    def add_avoided(self, creators: Iterable[str]) -> None:
        if isinstance(creators, str):
            raise TypeError(f"avoid takes a list. Write: avoid=[{creators!r}]")
        self.avoid = tuple(dict.fromkeys((*self.avoid, *creators)))
        if len(self.avoid) > MAX_AVOIDED:
            raise Refused("invalid", f"a worker can avoid {MAX_AVOIDED} creators at most, not {len(self.avoid)}.")

    def add_offers(self, offers: Mapping[str, str | float]) -> None:
        try:
            self.offers = msgspec.convert({**self.offers, **offers, **PARTS_NEED}, Offers)
        except msgspec.ValidationError as error:
            raise Refused("invalid", f"an offer is a name with a short text or a number: {error}.") from None

    def override(self, min_reward: Tokens | None, bid: Tokens | None, rate: str | None, **settings: Any) -> None:
        """Replace the settings that are not None. `min_reward`, `bid` and `rate` apply to every handler."""
        vars(self).update({name: value for name, value in settings.items() if value is not None})
        for kind, each in self.handlers.items():
            self.handlers[kind] = each._replace(
                min_reward=min_reward or each.min_reward,
                bid=bid or each.bid,
                rate=jobs_a_second(rate) if rate else each.rate,
            )
