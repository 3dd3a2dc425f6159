"""The transport over HTTP, which follows the market's writer from node to node."""

import asyncio
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Final, NamedTuple
from urllib.parse import urlencode

import aiohttp
import msgspec
from yarl import URL

from piecework.client.proxies import Route, cause_of, route_to
from piecework.client.sockets import HIDDEN_BYTES, PIECE_BYTES, Exchange, Sockets
from piecework.client.transport import Busy, Request, Unreachable
from piecework.protocol.channel import MAX_BODY_BYTES, ChannelRequest
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.file_requests import OCTETS, GetFile, PutFile
from piecework.protocol.http import MSGPACK, SEEN_HEADER, TRANSACTIONS_PATH
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import Query
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import Envelope

# Less than the 10 s that the market allows its clients to come back in after an outage.
_SILENCE_S: Final = 5.0
_PROBE_S: Final = 1.5
# For the part of an upload whose progress cannot be seen. Each upload that times out doubles the time for it.
_HIDDEN_BYTES_PER_S: Final = 100_000
_MOST_STRETCH: Final = 64
_PROXY_ADVICE: Final = "Check that variable, or add the host to no_proxy."
# The requests that are one value, as against a part of a file.
_ENCODED: Final = (Envelope, Query)

_encode = msgspec.msgpack.Encoder().encode
_decode_problem = msgspec.msgpack.Decoder(Problem).decode


class _Call(NamedTuple):
    """A request as HTTP carries it. `receive` takes the pieces of a file that comes back."""

    method: str
    target: str
    body: bytes | AsyncIterable[bytes] = b""
    size: int = 0
    content_type: str = MSGPACK
    receive: Callable[[bytes], Awaitable[None]] | None = None

    @classmethod
    def of(cls, request: Request, body: bytes) -> "_Call":
        if isinstance(request, PutFile):
            # aiohttp logs a traceback if a connection is reset under a stream that has nothing in it.
            return cls(
                request.method, request.target, request.body() if request.length else b"", request.length, OCTETS
            )
        if isinstance(request, GetFile):
            return cls(request.method, request.target, receive=request.receive)
        if isinstance(request, Query) and request.method == "GET":
            return cls("GET", f"{request.path}?{urlencode(msgspec.to_builtins(request), doseq=True)}")
        return cls("POST", _path_of(request), body, len(body))


def _path_of(request: Envelope | Query[Any]) -> str:
    return TRANSACTIONS_PATH if isinstance(request, Envelope) else request.path


class HttpTransport:
    is_remote = True

    def __init__(self, urls: Sequence[str], most_reply_bytes: int | None = None) -> None:
        self._most_reply_bytes = most_reply_bytes
        self._urls = [url.rstrip("/") for url in urls]
        self._url = self._urls[0]
        self._rotation = itertools.cycle([*self._urls[1:], self._url])
        # A frozen node holds a waiting request for all of its wait, so where there is another node, waits are short.
        self.longest_wait_ms = 15 * SECOND if len(urls) == 1 else 3 * SECOND
        self._route_to = cache(route_to)
        self._sockets = Sockets()
        self._stretch = 1.0

    @property
    def url(self) -> str:
        """The node that answered last, or that is to be tried next."""
        return self._url

    async def exchange(self, request: Request, token: str | None, seen: int) -> bytes:
        base, body = self._url, _encode(request) if isinstance(request, _ENCODED) else b""
        size = request.length if isinstance(request, PutFile) else len(body)
        hidden_s = self._stretch * min(size, HIDDEN_BYTES) / _HIDDEN_BYTES_PER_S
        exchange = self._sockets.begin(_SILENCE_S + getattr(request, "wait_ms", 0) / SECOND + hidden_s)
        watcher = asyncio.create_task(self._end_if_replaced(base, exchange)) if len(self._urls) > 1 else None
        try:
            async with exchange.limit:
                reply = None
                if isinstance(request, _ENCODED) and size <= MAX_BODY_BYTES:
                    framed = ChannelRequest(_path_of(request), token, seen, msgspec.Raw(body))
                    reply = await self._send_on_channel(base, exchange, framed)
                if reply is None:
                    reply = await self._send(base, exchange, _Call.of(request, body), token, seen)
        except (aiohttp.ClientError, TimeoutError, Unavailable) as error:
            failure = error if isinstance(error, Unavailable) else _network_failure(base, self._route_to(base), error)
            if isinstance(failure, Unavailable) and not (isinstance(failure, Busy) or exchange.is_cut_off):
                if self._url == base:
                    self._url = self._next_url(base, failure.writer)
                if isinstance(error, TimeoutError):
                    self._went_silent(exchange, size)
            raise failure from None
        finally:
            self._sockets.end(exchange)
            if watcher is not None:
                watcher.cancel()
        if size > PIECE_BYTES:
            self._stretch = max(1.0, 0.95 * self._stretch)
        return reply

    async def _send_on_channel(self, base: str, exchange: Exchange, request: ChannelRequest) -> bytes | None:
        channels = exchange.pool.channels(base, self._route_to(base))
        if (answer := await channels.exchange(request, exchange.moved, self._most_reply_bytes)) is None:
            return None
        is_problem, body = answer
        if is_problem:
            raise _problem(base, body)
        return body

    async def _send(self, base: str, exchange: Exchange, call: _Call, token: str | None, seen: int) -> bytes:
        route, headers = self._route_to(base), {SEEN_HEADER: str(seen)}
        if token is not None:
            headers["authorization"] = f"Bearer {token}"
        if is_streamed := call.size > PIECE_BYTES or not isinstance(call.body, bytes):
            headers |= {"content-length": str(call.size), "content-type": call.content_type}
        async with exchange.pool.session.request(
            call.method,
            URL(base + call.target, encoded=True),
            data=exchange.sending(call.body) if is_streamed else call.body or None,
            headers=headers,
            allow_redirects=False,
            proxy=route.for_aiohttp,
        ) as response:
            if call.receive is not None and response.status == 200 and response.content_type == OCTETS:
                await exchange.receive(response, call.receive)
                return b""
            reply = await exchange.read(response, self._most_reply_bytes)
        if response.status == 200 and response.content_type == MSGPACK:
            return reply
        raise _failure(base, route.via, response, reply)

    def reconnect(self, silent_s: float) -> None:
        if not self._sockets.pool.session.closed:
            self._sockets.replace(silent_s)

    def _went_silent(self, exchange: Exchange, size: int) -> None:
        if size > PIECE_BYTES:
            self._stretch = min(2 * self._stretch, _MOST_STRETCH)
        if exchange.pool is self._sockets.pool:
            self.reconnect(_SILENCE_S)

    def _next_url(self, failed: str, writer: str | None) -> str:
        """The writer that a standby named, unless that would drop TLS; otherwise the next node in the list."""
        if writer and writer != failed and (writer.startswith("https://") or failed.startswith("http://")):
            return writer
        following = next(self._rotation)
        return next(self._rotation) if following == failed else following

    async def _end_if_replaced(self, base: str, exchange: Exchange) -> None:
        """A large upload may be silent for long, which must not be spent on a frozen node while another one serves."""
        await asyncio.sleep(_SILENCE_S)
        while True:
            here, *elsewhere = await asyncio.gather(*map(self._is_writer, (base, *self._urls)))
            if any(elsewhere) and not here:
                exchange.time_out()
                return
            await asyncio.sleep(_PROBE_S)

    async def _is_writer(self, url: str) -> bool:
        # The pool that a probe uses may be closed under it.
        with suppress(aiohttp.ClientError, TimeoutError, PieceworkError, RuntimeError):
            proxy = self._route_to(url).for_aiohttp
            probe = self._sockets.pool.session.get(f"{url}/readyz", allow_redirects=False, proxy=proxy)
            async with asyncio.timeout(_PROBE_S), probe as response:
                return response.status == 200
        return False

    async def close(self) -> None:
        await self._sockets.close()


def _is_temporary(status: int) -> bool:
    return status >= 500 or status == 429


def _network_failure(base: str, route: Route, error: Exception) -> PieceworkError:
    if isinstance(error, aiohttp.ClientSSLError):
        return PieceworkError(f"cannot trust {base}{route.via}: {error}. SSL_CERT_FILE names a private authority.")
    if isinstance(error, aiohttp.InvalidURL):
        return PieceworkError(f"{base!r} is not a URL. Write it like http://127.0.0.1:7420")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientHttpProxyError):
        advice = _PROXY_ADVICE if route.proxy else "Is `piecework serve` running?"
        is_final = isinstance(error, aiohttp.ClientHttpProxyError) and not _is_temporary(error.status)
        failure = PieceworkError if is_final else Unreachable
        return failure(f"cannot reach {base}{route.via}: {cause_of(error)}. {advice}")
    return Unavailable(f"{base} did not answer{route.via} ({cause_of(error)}).")


def _failure(base: str, via: str, response: aiohttp.ClientResponse, body: bytes) -> PieceworkError:
    if response.content_type != MSGPACK:
        said = f"{base} answered {response.status} {response.reason}{via}"
        if _is_temporary(response.status):
            return Unavailable(f"{said}.")
        advice = _PROXY_ADVICE if via else "Check the URL, and any proxy's limits."
        return PieceworkError(f"{said}, which is not how a market answers. {advice}")
    return _problem(base, body, float(response.headers.get("retry-after", 1)))


def _problem(base: str, body: bytes, retry_after_s: float = 1) -> PieceworkError:
    problem = _decode_problem(body)
    if problem.code == "busy":
        return Busy(problem.message, retry_after_s)
    if problem.code == "unavailable":
        return Unavailable(f"{base}: {problem.message}", problem.writer)
    return Refused(problem.code, problem.message)
