"""JSON-RPC with one or more Solana nodes, any of which may be rate-limited, behind or down."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from typing import Any, Final, Generic, TypeVar
from urllib.parse import urlsplit

import httpx2
import msgspec
from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from piecework.client.proxies import route_to
from piecework.solana.errors import ChainUnavailable, VaultError
from piecework.solana.polling import log

T = TypeVar("T")

_TIMEOUT_S: Final = 30
_LONGEST_RETRY_AFTER_S: Final = 60
_TRIES_PER_NODE: Final = 3
_TOO_MANY_REQUESTS: Final = 429
_PREFLIGHT_FAILED: Final = -32002
# A node that is unhealthy, one that has not reached `minContextSlot`, and an internal error.
_TEMPORARY_CODES: Final = (-32005, -32016, -32603)

# It logs the URL of every request, with any API key in it.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class InContext(Struct, Generic[T]):
    """A result, and the slot as of which it holds."""

    class Context(Struct):
        slot: int

    context: Context
    value: T

    @property
    def slot(self) -> int:
        return self.context.slot


class PreflightFailed(Exception):
    """The node tried the transaction, saw it fail, and did not send it on."""

    def __init__(self, error: object, logs: list[str]) -> None:
        self.error, self.logs = error, logs


class _Simulation(Struct):
    err: Any
    logs: list[str] | None = None


class _Error(Struct):
    code: int
    message: str
    data: Any = None


class _Reply(Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: _Error | None = None


class _Temporary(ChainUnavailable):
    """The same node may well answer if it is asked again."""


class _Node:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            # Providers put API keys in the rest of the URL, which is why messages name only this.
            name = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
            usable = parts.scheme in ("http", "https") and parts.hostname and url.isprintable()
        except ValueError:
            usable = False
        if not usable:
            raise VaultError("the RPC node's address is not a URL. It starts with https:// or http://.")
        route = route_to(url)
        self.name, self._url = f"{name}{route.via}", url
        transport = httpx2.AsyncHTTPTransport(proxy=str(route.proxy) if route.proxy else None, http2=True)
        self.session = httpx2.AsyncClient(transport=transport, timeout=_TIMEOUT_S)
        self.genesis: str | None = None
        self.has_answered = False
        self.failures_in_a_row = 0
        self.last_warning: str | None = None
        # Times on the monotonic clock. It gets no request before the first, and is the last choice before the second.
        self.rests_until = self.avoided_until = 0.0
        self.last_asked = defaultdict[str, float](float)

    async def ask(self, method: str, params: list[Any], form: type[T]) -> T:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                response = await self.session.post(self._url, json=request)
        except (httpx2.HTTPError, TimeoutError) as error:
            # Only a proxy's refusal is quoted, because other errors may have the whole URL in them.
            reason = error if isinstance(error, httpx2.ProxyError) else type(error).__name__
            raise _Temporary(f"the RPC node {self.name} failed: {reason}.") from None
        self._require_success(response)
        try:
            reply = msgspec.json.decode(response.content, type=_Reply)
            if (refusal := reply.error) is None:
                result = msgspec.json.decode(reply.result, type=form)
                self.has_answered = True
                return result
            if refusal.code == _PREFLIGHT_FAILED:
                simulation = msgspec.convert(refusal.data, _Simulation)
                raise PreflightFailed(simulation.err, simulation.logs or [])
        except msgspec.DecodeError:
            raise ChainUnavailable(f"{self.name} does not answer as a Solana RPC node does.") from None
        failure = _Temporary if refusal.code in (*_TEMPORARY_CODES, _TOO_MANY_REQUESTS) else ChainUnavailable
        raise failure(f"the RPC node {self.name} gave the error {refusal.code}, {refusal.message[:200]!r}.")

    def _require_success(self, response: httpx2.Response) -> None:
        said = f"the RPC node {self.name} answered with HTTP status {response.status_code}."
        if response.status_code == _TOO_MANY_REQUESTS:
            seconds = response.headers.get("retry-after", "")
            wait_s = float(seconds) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", seconds) else 1
            self.rests_until = max(self.rests_until, time.monotonic() + min(wait_s, _LONGEST_RETRY_AFTER_S))
            self.has_answered = True
            raise _Temporary(f"{said} Its rate limit is used up: add another node to --rpc.")
        if not response.is_success:
            raise (_Temporary if response.is_server_error else ChainUnavailable)(said)


class Rpc:
    """Asks the nodes in turn, so that one that has fallen behind is found out by the slots of the others."""

    def __init__(self, urls: str, poll_s: float, patience_s: float) -> None:
        self._nodes = [_Node(url.strip()) for url in re.split(r",\s*(?=\w+://)", urls)]
        self.name = ", ".join(node.name for node in self._nodes)
        self._poll_s = poll_s
        self._patience_s = patience_s
        self._genesis: str | None = None

    async def close(self) -> None:
        for node in self._nodes:
            await node.session.aclose()

    async def call(self, method: str, params: list[Any], form: type[T], *, least_slot: int = 0) -> T:
        """The first usable result. With `least_slot`, it has a `slot`, and an earlier one is not usable."""
        failures: dict[_Node, ChainUnavailable] = {}

        async def attempt() -> T:
            node = await self._next_node(method)
            started = time.monotonic()
            try:
                await self._require_same_cluster(node)
                result: Any = await node.ask(method, params, form)
                # Not every method takes `minContextSlot`, and a cache in front of a node may ignore it.
                if least_slot and result.slot < least_slot:
                    raise _Temporary(f"the RPC node {node.name} is {least_slot - result.slot} slots behind.")
            except ChainUnavailable as failure:
                failures[node] = failure
                self._note_failure(node, failure, started)
                raise
            node.failures_in_a_row = 0
            answer: T = result
            return answer

        def gives_up(state: RetryCallState) -> bool:
            # A wrong URL, or a node that lacks the method, is reported at once.
            if any(isinstance(failure, _Temporary) and node.has_answered for node, failure in failures.items()):
                return (state.seconds_since_start or 0) >= self._patience_s
            return state.attempt_number >= _TRIES_PER_NODE * len(self._nodes)

        retrying = AsyncRetrying(retry=retry_if_exception_type(ChainUnavailable), stop=gives_up, reraise=True)
        try:
            return await retrying(attempt)
        except ChainUnavailable:
            raise ChainUnavailable(" ".join(map(str, failures.values()))) from None

    async def _next_node(self, method: str) -> _Node:
        while True:
            now = time.monotonic()
            if ready := [node for node in self._nodes if node.rests_until <= now]:
                node = min(ready, key=lambda node: (node.avoided_until > now, node.last_asked[method]))
                node.last_asked[method] = now
                return node
            await asyncio.sleep(min(node.rests_until for node in self._nodes) - now)

    async def _require_same_cluster(self, node: _Node) -> None:
        """The slots of another cluster would make every true node look as if it were behind."""
        if len(self._nodes) > 1:
            node.genesis = node.genesis or await node.ask("getGenesisHash", [], str)
            self._genesis = self._genesis or node.genesis
            if node.genesis != self._genesis:
                raise ChainUnavailable(f"the RPC node {node.name} is on another cluster than the others.")

    def _note_failure(self, node: _Node, failure: ChainUnavailable, started: float) -> None:
        now = time.monotonic()
        backoff_s = self._poll_s / 16 * 2 ** min(node.failures_in_a_row, 7)
        node.failures_in_a_row += 1
        node.rests_until = max(node.rests_until, now + backoff_s)
        # A node that hangs may then take up a tenth of the time at most.
        node.avoided_until = now + 10 * (now - started)
        if len(self._nodes) > 1 and not isinstance(failure, _Temporary) and node.last_warning != str(failure):
            node.last_warning = str(failure)
            log.warning("%s", failure)
