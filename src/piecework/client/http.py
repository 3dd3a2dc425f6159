"""The transport over HTTP, which follows the market's writer from node to node."""

import asyncio
import io
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, Final
from urllib.parse import urlencode

import aiohttp
import msgspec
from yarl import URL

from piecework.client.proxies import cause_of, route_to
from piecework.client.transport import SLOWEST_BYTES_PER_S, Busy, Request, Unreachable
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.http import MSGPACK, SEEN_HEADER, TRANSACTIONS_PATH
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import Query
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import Envelope

# Less than the 10 s that the market allows its clients to come back in after an outage.
_SILENCE_S: Final = 5.0
_PROBE_S: Final = 1.5
# aiohttp warns of bytes beyond this, and asks for a stream.
_LARGE_BODY_BYTES: Final = 1 << 20
_PROXY_ADVICE: Final = "Check that variable, or add the host to no_proxy."

_encode = msgspec.msgpack.Encoder().encode
_decode_problem = msgspec.msgpack.Decoder(Problem).decode


class HttpTransport:
    is_remote = True

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = [url.rstrip("/") for url in urls]
        self._url = self._urls[0]
        self._rotation = itertools.cycle([*self._urls[1:], self._url])
        # A frozen node holds a waiting request for all of its wait, so where there is another node, waits are short.
        self.longest_wait_ms = 15 * SECOND if len(urls) == 1 else 3 * SECOND
        self._route_to = cache(route_to)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
            headers={"accept": MSGPACK, "content-type": MSGPACK, "accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=1 << 20,
        )

    @property
    def url(self) -> str:
        """The node that answered last, or that is to be tried next."""
        return self._url

    async def exchange(self, request: Request, token: str | None, seen: int) -> bytes:
        base = self._url
        try:
            return await self._exchange(base, request, token, seen)
        except Busy:
            raise
        except Unavailable as error:
            if self._url == base:
                self._url = self._next_url(base, error.writer)
            raise

    def _next_url(self, failed: str, writer: str | None) -> str:
        """The writer that a standby named, unless that would drop TLS; otherwise the next node in the list."""
        if writer and writer != failed and (writer.startswith("https://") or failed.startswith("http://")):
            return writer
        following = next(self._rotation)
        return next(self._rotation) if following == failed else following

    async def _exchange(self, base: str, request: Request, token: str | None, seen: int) -> bytes:
        headers = {SEEN_HEADER: str(seen)}
        if token is not None:
            headers["authorization"] = f"Bearer {token}"
        if isinstance(request, Envelope):
            method, path, body = "POST", TRANSACTIONS_PATH, _encode(request)
        else:
            method, path, body = "GET", f"{request.path}?{_query_string(request)}", None
        allowed_s = _SILENCE_S + getattr(request, "wait_ms", 0) / SECOND + len(body or b"") / SLOWEST_BYTES_PER_S
        route = self._route_to(base)
        try:
            async with (
                self._time_limit(base, allowed_s) if len(self._urls) > 1 else asyncio.timeout(allowed_s) as limit,
                self._session.request(
                    method,
                    URL(base + path, encoded=True),
                    data=body if body is None or len(body) < _LARGE_BODY_BYTES else io.BytesIO(body),
                    headers=headers,
                    allow_redirects=False,
                    proxy=route.for_aiohttp,
                ) as response,
            ):
                if (size := response.content_length or 0) > SLOWEST_BYTES_PER_S:
                    limit.reschedule(asyncio.get_running_loop().time() + _SILENCE_S + size / SLOWEST_BYTES_PER_S)
                reply = await response.read()
        except aiohttp.ClientSSLError as error:
            raise PieceworkError(
                f"cannot trust {base}{route.via}: {error}. SSL_CERT_FILE names a private authority."
            ) from None
        except aiohttp.InvalidURL:
            raise PieceworkError(f"{base!r} is not a URL. Write it like http://127.0.0.1:7420") from None
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError) as error:
            advice = _PROXY_ADVICE if route.proxy else "Is `piecework serve` running?"
            is_final = isinstance(error, aiohttp.ClientHttpProxyError) and not _is_temporary(error.status)
            failure = PieceworkError if is_final else Unreachable
            raise failure(f"cannot reach {base}{route.via}: {cause_of(error)}. {advice}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"{base} did not answer{route.via} ({cause_of(error)}).") from None
        if response.status == 200 and response.content_type == MSGPACK:
            return reply
        raise _failure(base, route.via, response, reply)

    @asynccontextmanager
    async def _time_limit(self, base: str, allowed_s: float) -> AsyncIterator[asyncio.Timeout]:
        """A large transfer is allowed minutes, which must not be spent on a frozen node while another one serves."""
        watcher: asyncio.Task[None] | None = None

        def start_watching() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(self._end_if_replaced(base, limit))

        timer = asyncio.get_running_loop().call_later(_SILENCE_S, start_watching)
        try:
            async with asyncio.timeout(allowed_s) as limit:
                yield limit
        finally:
            for waiting in (timer, watcher):
                if waiting is not None:
                    waiting.cancel()

    async def _end_if_replaced(self, base: str, limit: asyncio.Timeout) -> None:
        while True:
            here, *elsewhere = await asyncio.gather(*map(self._is_writer, (base, *self._urls)))
            if any(elsewhere) and not here and not limit.expired():
                limit.reschedule(0)
                return
            await asyncio.sleep(_PROBE_S)

    async def _is_writer(self, url: str) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError, PieceworkError):
            probe = self._session.get(f"{url}/readyz", allow_redirects=False, proxy=self._route_to(url).for_aiohttp)
            async with asyncio.timeout(_PROBE_S), probe as response:
                return response.status == 200
        return False

    async def close(self) -> None:
        await self._session.close()


def _query_string(query: Query[Any]) -> str:
    return urlencode(msgspec.to_builtins(query), doseq=True)


def _is_temporary(status: int) -> bool:
    return status >= 500 or status == 429


def _failure(base: str, via: str, response: aiohttp.ClientResponse, body: bytes) -> PieceworkError:
    if response.content_type != MSGPACK:
        said = f"{base} answered {response.status} {response.reason}{via}"
        if _is_temporary(response.status):
            return Unavailable(f"{said}.")
        advice = _PROXY_ADVICE if via else "Check the URL, and any proxy's limits."
        return PieceworkError(f"{said}, which is not how a market answers. {advice}")
    problem = _decode_problem(body)
    if problem.code == "busy":
        return Busy(problem.message, float(response.headers.get("retry-after", 1)))
    if problem.code == "unavailable":
        return Unavailable(f"{base}: {problem.message}", problem.writer)
    return Refused(problem.code, problem.message)
