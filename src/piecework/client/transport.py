"""How a request reaches the market."""

from typing import Any, Protocol

from piecework.protocol.errors import Unavailable
from piecework.protocol.file_requests import FileRequest
from piecework.protocol.queries import Query
from piecework.protocol.transactions import Envelope

Request = Envelope | Query[Any] | FileRequest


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

    def reconnect(self, silent_s: float) -> None:
        """Use new connections. Small requests that have heard nothing for `silent_s` raise `Unavailable`."""

    async def close(self) -> None: ...
