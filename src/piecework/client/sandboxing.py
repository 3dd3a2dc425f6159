"""How a test's funded sandbox takes the place of every market. `piecework.testing` has the sandbox itself."""

import os
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from typing import Any, ClassVar, Final, NamedTuple, Protocol, TypeVar

from piecework.client.transport import Transport
from piecework.local.home import KeySource
from piecework.protocol.errors import PieceworkError
from piecework.protocol.keys import Key

T = TypeVar("T")

SCHEME: Final = "sandbox://"
# Set while a sandbox is active, for the processes that the test starts.
VARIABLE: Final = "PIECEWORK_SANDBOX"


class Awaited(NamedTuple):
    """The ids of what a caller is waiting for."""

    jobs: Collection[int] = ()
    tasks: Collection[int] = ()


class Host(Protocol):
    """Nothing happens in a sandbox by itself, so a client that waits lets it run handlers and move its clock."""

    url: str

    @property
    def now(self) -> int: ...

    async def enter(self, key: KeySource | None) -> tuple[Transport, Key]:
        """What a new connection uses in place of its URL and its key."""

    def work_until(self, future: Future[Any], awaited: Callable[[], Awaited]) -> None: ...

    async def work_during(self, wait: Coroutine[Any, Any, T], awaited: Callable[[], Awaited]) -> T: ...


class Active:
    sandbox: ClassVar[Host | None] = None


def host_for(location: str) -> Host | None:
    """The sandbox that a new connection goes to. Only the URL of a plain `Sandbox` is left as it is."""
    host = Active.sandbox
    if host is None and os.environ.get(VARIABLE):
        raise PieceworkError(
            f"a test's sandbox is active in the process that started this one, so no market can be reached from here. "
            f"To reach one on purpose, unset {VARIABLE}."
        )
    return None if host is None or (location.startswith(SCHEME) and location != host.url) else host


def require_inside(location: str) -> None:
    """For a connection that is about to send while a sandbox is active."""
    if not location.startswith(SCHEME):
        raise PieceworkError(
            "this client was opened before the test's sandbox, and would reach a real market. "
            "Connect inside the sandbox, and clear any cache that holds the client."
        )
