"""What witnesses and the server say about a vault over HTTP, and asking them."""

import asyncio
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Final, Self, TypeVar

import aiohttp
import msgspec
from msgspec import Meta, Struct

from piecework.client.proxies import cause_of, route_to
from piecework.protocol.errors import PieceworkError
from piecework.protocol.fields import Address, Count
from piecework.protocol.keys import Key, is_signed
from piecework.protocol.replies import Problem
from piecework.protocol.transactions import MALFORMED, Envelope
from piecework.solana.errors import VaultError
from piecework.solana.tree import MAX_LEAVES, Root
from piecework.solana.vault import Proposal, Vault

T = TypeVar("T")

LEAVES_PATH: Final = "/v1/leaves"
WITNESSES_PATH: Final = "/v1/witnesses"
REPORT_PATH: Final = "/v1/report"
VERDICT_PATH: Final = "/v1/verdict"
ENDORSEMENT_PATH: Final = "/v1/endorsement"
RELAY_PATH: Final = "/v1/relay"

Urls = Annotated[list[Annotated[str, Meta(pattern=r"^https?://[!-~]{1,200}\Z")]], Meta(max_length=32)]

_ANSWER_BYTES: Final = 64 * 1024
_ANSWER_S: Final = 10
_LEAVES_BYTES: Final = 200 * MAX_LEAVES
_LEAVES_S: Final = 600


class PeerError(VaultError):
    """A witness or a server refused, or gave no usable answer."""


class Verdict(Struct):
    """What a witness has against a root, if anything."""

    witness: Address
    objection: str | None


class Report(Struct):
    """A witness's word on a vault at the chain's time `now_s`. With no `alarm`, it vouches for it."""

    witness: Address
    vault: Address
    now_s: Count
    position: Count
    alarm: str | None
    signature: bytes = b""

    def signed(self, key: Key) -> Self:
        return msgspec.structs.replace(self, signature=key.sign(self._statement()))

    def is_about(self, vault: Vault) -> bool:
        is_ours = self.vault == vault.address and self.witness in vault.terms.witnesses
        return is_ours and is_signed(self.witness, self._statement(), self.signature)

    def _statement(self) -> bytes:
        return b"piecework report 1\n" + msgspec.json.encode([self.vault, self.now_s, self.position, self.alarm])


class Relayed(Struct):
    """A witness has the transaction on disk, or has seen it in the log."""

    witness: Address
    id: str


class Peers:
    """The HTTP client of witnesses, and of a server's routes for its vault. Use it with `async with`."""

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        self._route_to = cache(route_to)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def leaves(self, url: str, root: Root) -> bytes:
        return await self._fetch(url, f"{LEAVES_PATH}/{root.digest.hex()}", None, _LEAVES_BYTES, _LEAVES_S)

    async def witnesses(self, server: str) -> list[str]:
        urls: list[str] = await self._ask(server, WITNESSES_PATH, None, Urls)
        return urls

    async def reports(self, urls: Iterable[str], vault: Vault) -> dict[str, Report]:
        """The genuine reports of those that answer, by witness."""
        answers = await asyncio.gather(
            *(self._ask(url, REPORT_PATH, None, Report) for url in urls), return_exceptions=True
        )
        genuine = [one for one in answers if isinstance(one, Report) and one.is_about(vault)]
        return {one.witness: one for one in sorted(genuine, key=lambda one: one.now_s)}

    async def verdict(self, url: str, root: Root) -> Verdict:
        return await self._ask(url, VERDICT_PATH, root, Verdict)

    async def endorsement(self, url: str, proposal: Proposal) -> bytes:
        return await self._ask(url, ENDORSEMENT_PATH, proposal, bytes)

    async def relay(self, url: str, envelope: Envelope) -> Relayed:
        return await self._ask(url, RELAY_PATH, envelope, Relayed)

    async def _ask(self, url: str, path: str, question: object, form: type[T]) -> T:
        body = None if question is None else msgspec.json.encode(question)
        return _decode(url, await self._fetch(url, path, body, _ANSWER_BYTES, _ANSWER_S), form)

    async def _fetch(self, url: str, path: str, body: bytes | None, most_bytes: int, most_s: float) -> bytes:
        timeout = aiohttp.ClientTimeout(total=most_s, connect=_ANSWER_S, sock_read=_ANSWER_S)
        method, answer = "GET" if body is None else "POST", bytearray()
        try:
            route = self._route_to(url)
        except PieceworkError as error:
            raise PeerError(str(error)) from None
        try:
            request = self._session.request(
                method,
                url.rstrip("/") + path,
                data=body,
                timeout=timeout,
                allow_redirects=False,
                proxy=route.for_aiohttp,
            )
            async with request as response:
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > most_bytes:
                        raise PeerError(f"{url} answered with over {most_bytes:,} bytes.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PeerError(f"{url} does not answer{route.via} ({cause_of(error)}).") from None
        if response.status != 200 and response.content_type != "application/json":
            raise PeerError(f"{url} answered with HTTP status {response.status}{route.via}.")
        if response.status != 200:
            raise PeerError(f"{url} says: {_decode(url, answer, Problem).message}")
        return bytes(answer)


def _decode(url: str, answer: bytes | bytearray, form: type[T]) -> T:
    try:
        return msgspec.json.decode(answer, type=form)
    except MALFORMED:
        raise PeerError(f"{url} does not answer as a witness or the server of a vault's market does.") from None
