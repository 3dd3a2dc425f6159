"""How a request reaches the market."""

from typing import Any, Final, Protocol

from piecework.protocol.errors import Unavailable
from piecework.protocol.queries import Query
from piecework.protocol.transactions import Envelope

Request = Envelope | Query[Any]

SLOWEST_BYTES_PER_S: Final = 100_000


class Unreachable(Unavailable):
    """Nothing is listening, so the request was not even sent."""


class Busy(Unavailable):
    """The market asks for the request again later."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Transport(Protocol):
    # How long a request may ask the market to wait.
    longest_wait_ms: int
    # Whether somebody else holds the database, so that the node's signed heads are worth keeping.
    is_remote: bool

    async def exchange(self, request: Request, token: str | None, seen: int) -> bytes:
        """The reply in MessagePack. Raises `Refused`, or `Unavailable` if trying again may help."""

    async def close(self) -> None: ...
