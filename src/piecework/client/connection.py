"""One key's line to a market: signing, the market's time, and sending again until the outcome is known."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Final, Self, TypeVar

import msgspec

from piecework.client import sandboxing
from piecework.client.errors import HistoryRewritten, OutcomeUnknown
from piecework.client.file_transfer import FileTransfers
from piecework.client.heads import Heads
from piecework.client.names import Names
from piecework.client.retry import retry
from piecework.client.transport import Request, Transport, Unreachable
from piecework.local import rerun
from piecework.local.forks import abandon, notify_after_fork
from piecework.local.home import KeySource, load_key
from piecework.local.threads import in_thread
from piecework.protocol.credentials import issue_token, prove_key
from piecework.protocol.errors import Closed, PieceworkError, Refused, Unavailable
from piecework.protocol.file_requests import FileRequest
from piecework.protocol.http import DEFAULT_URL
from piecework.protocol.instructions import ClaimJob, Instruction
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_WAIT_MS, MINUTE, SECOND
from piecework.protocol.queries import GetHead, GetMarket, Query, SendHeartbeat
from piecework.protocol.records import Genesis
from piecework.protocol.replies import Identity, MarketInfo, Receipt, Reply, SignedHead
from piecework.protocol.transactions import Envelope, sign, transaction_id

log = logging.getLogger("piecework")

T = TypeVar("T")
R = TypeVar("R", bound=Reply)
Location = str | os.PathLike[str] | Sequence[str]

DEFAULT_PATIENCE_S: Final = 60.0
# Long enough for a server that was started a moment ago, and short enough for a person who forgot to start one.
_FIRST_CONTACT_S: Final = 2.0
_LIFETIME_MS: Final = MINUTE
_LONGEST_UPLOAD_MS: Final = 3 * MINUTE
_SLOW_BYTES_PER_S: Final = 40_000
_TOKEN_MS: Final = 4 * MINUTE
_RESYNC_S: Final = 120.0
_SAVE_HEAD_S: Final = 60.0


@cache
def _decoder(reply: type[Reply]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(reply)


async def _transport_to(location: str, most_reply_bytes: int | None = None) -> Transport:
    # Each is imported only when it is used, because both are slow to load.
    if location.startswith(("http://", "https://")):
        from piecework.client.http import HttpTransport

        return HttpTransport([part.strip() for part in location.split(",") if part.strip()], most_reply_bytes)
    if "://" not in location and location.rpartition(":")[2].isdigit():
        raise PieceworkError(f"{location!r} would name a database file. For a server, write http://{location}")
    from piecework.client.local import LocalTransport

    return await in_thread(lambda: LocalTransport(location))


def _identity_in(info: MarketInfo, key: Key) -> Identity:
    return info.identity or Identity(key=key.address, account=key.address)


class Connection:
    genesis: Genesis
    # What the market said of the key when the connection opened.
    identity: Identity
    # The account that the key acts for. It is the key's own address, unless the key was granted or replaced another.
    account: str
    # The funded sandbox that it goes to, in a test.
    sandbox: sandboxing.Host | None = None

    def __init__(self, location: str, transport: Transport, key: Key, patience_s: float) -> None:
        self.key = key
        self.names = Names(self)
        # How long to keep trying while no writer answers.
        self.patience_s = patience_s
        self.longest_wait_ms, self.is_remote = transport.longest_wait_ms, transport.is_remote
        # The furthest position seen, and what to add to a record's `due_ms`.
        self.position = self.outage_ms = 0
        self.heads: Heads | None = None
        self.files = FileTransfers(self)
        self._location = location
        # None in a forked process, until it sends something.
        self._transport: Transport | None = transport
        self.is_closed = False
        self._heard_ms, self._heard_at = 0, 0.0
        self._token: str | None = None
        self._token_until_ms = 0
        self._save_head_at = time.monotonic() + _SAVE_HEAD_S
        notify_after_fork(self)

    def after_fork(self) -> None:
        if self._transport is not None and self._transport.is_remote:
            abandon(self._transport)
            self._transport = None

    @classmethod
    async def open(
        cls,
        url: Location | None = None,
        key: KeySource | None = None,
        *,
        patience_s: float = DEFAULT_PATIENCE_S,
        check_history: bool = True,
        most_reply_bytes: int | None = None,
    ) -> Self:
        url = url or os.environ.get("PIECEWORK_URL") or DEFAULT_URL
        location = os.fspath(url) if isinstance(url, str | os.PathLike) else ",".join(url)
        if sandbox := sandboxing.host_for(location):
            location, (transport, key) = sandbox.url, await sandbox.enter(key)
        else:
            transport = await _transport_to(location, most_reply_bytes)
        try:
            # The key is loaded second, because a new market in this process makes the key `default`.
            connection = cls(location, transport, load_key(key), patience_s)
            connection.sandbox = sandbox
            info = await connection._introduce(connection.key)
            connection.genesis, connection.identity = info.genesis, _identity_in(info, connection.key)
            connection.account = connection.identity.account
            if transport.is_remote and check_history:
                connection.heads = Heads(connection.genesis)
                await connection._keep_trying(connection._check_history)
        except BaseException:
            await transport.close()
            raise
        return connection

    async def identity_of(self, key: Key) -> Identity:
        """The account that a key acts for now, and its grant."""
        return _identity_in(await self._introduce(key), key)

    async def _introduce(self, key: Key) -> MarketInfo:
        try:
            return await self.read(GetMarket(prove_key(key)))
        except Refused as refusal:
            if refusal.code != "invalid":
                raise
        # A server of release 0.1.0 takes no proof. There, every key is its own account.
        info = await self.read(GetMarket())
        if info.operator is None:
            log.warning(
                "This market runs Piecework 0.1.0, and will refuse most requests until its operator upgrades it."
            )
        return info

    async def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        await self.files.close()
        if self.heads is not None:
            self.heads.save()
        if self._transport is not None:
            await self._transport.close()

    @property
    def url(self) -> str | None:
        """The node that answered last, or None for a market in this process."""
        return getattr(self._transport, "url", None)

    def now_ms(self) -> int:
        """The market's time, from its last reply. This machine's wall clock plays no part."""
        if self.sandbox is not None:
            return self.sandbox.now
        return self._heard_ms + int((time.monotonic() - self._heard_at) * SECOND)

    def reconnect(self, silent_s: float) -> None:
        """Give up on the open connections. Small requests that have heard nothing for `silent_s` are sent again."""
        if self._transport is not None:
            self._transport.reconnect(silent_s)

    async def transfer(self, request: FileRequest) -> bytes:
        """One attempt at a part of a file. `files` tries again, from where it broke off."""
        return await self._send_with_token(request)

    async def read(self, query: Query[R]) -> R:
        return await self._persist(query, query.reply_type())

    async def read_once(self, query: Query[R]) -> R:
        """`read`, with no second attempt."""
        return await self._exchange(query, query.reply_type())

    async def commit(
        self, instructions: Sequence[Instruction], attachments: Sequence[bytes] = (), *, records: bool = False
    ) -> Receipt:
        """Send one transaction. It is signed again only when the market has said that it can never commit."""
        if receipt := rerun.replay(instructions):
            return receipt
        # A transaction has to outlive its own upload, or it would be signed again for ever.
        upload_ms = min(_LONGEST_UPLOAD_MS, sum(map(len, attachments)) * SECOND // _SLOW_BYTES_PER_S)
        expires_ms: int | None = await self._expiry(_LIFETIME_MS + upload_ms)
        while True:
            envelope = sign(self.key, self.genesis.id, expires_ms, instructions)
            envelope.attachments, envelope.records = list(attachments), records
            started_at = time.monotonic()
            if receipt := await self._deliver(envelope, expires_ms or 0):
                rerun.record(instructions, receipt)
                return receipt
            await self.read(GetMarket())
            is_link_too_slow = upload_ms > _LIFETIME_MS // 4 and (time.monotonic() - started_at) * SECOND > _LIFETIME_MS
            expires_ms = None if is_link_too_slow else await self._expiry(_LIFETIME_MS + upload_ms)

    async def send_lasting(self, envelope: Envelope) -> Receipt:
        """Send a transaction that has no expiry. However often that is done, it commits once."""
        return await self._persist(envelope, Receipt)

    async def claim_waiting(self, claim: ClaimJob, stop: asyncio.Event) -> Receipt | None:
        """Claim as soon as there is a job. None means that nothing was claimed, and never will be by this call.

        To end the wait, set `stop`. Cancelling would lose track of jobs that were claimed at that moment.
        """
        expires_ms = await self._expiry(self.longest_wait_ms)
        envelope = sign(self.key, self.genesis.id, expires_ms, [claim])
        patient = msgspec.structs.replace(envelope, wait_ms=min(self.longest_wait_ms + SECOND, MAX_WAIT_MS))

        async def end_the_wait() -> None:
            await stop.wait()
            patient.wait_ms = 0
            # The market answers both requests with the one outcome.
            with suppress(PieceworkError):
                await self._deliver(envelope, expires_ms)

        ender = asyncio.create_task(end_the_wait())
        try:
            receipt = await self._deliver(patient, expires_ms)
        finally:
            ender.cancel()
        if receipt is None and abs(self.now_ms() - expires_ms) > SECOND:
            # It ended early or late, so this connection's idea of the time may be off.
            await self.read(GetMarket())
        return receipt

    async def _expiry(self, lifetime_ms: int) -> int:
        if time.monotonic() - self._heard_at > _RESYNC_S:
            await self.read(GetMarket())
        return self.now_ms() + lifetime_ms

    async def _deliver(self, envelope: Envelope, expires_ms: int) -> Receipt | None:
        """The receipt, or None if the transaction has expired uncommitted."""
        try:
            receipt = await self._persist(envelope, Receipt)
        except Refused as refusal:
            if refusal.code != "expired":
                raise
            return None
        except Unreachable:
            raise
        except Unavailable as error:
            raise OutcomeUnknown(transaction_id(envelope.message).hex(), expires_ms, str(error)) from error
        if self.heads is not None:
            self.heads.note(receipt.head)
            if self._heard_at > self._save_head_at:
                self._save_head_at = self._heard_at + _SAVE_HEAD_S
                self.heads.save()
        return receipt

    async def _persist(self, request: Request, reply: type[R]) -> R:
        if isinstance(request, Envelope):
            rerun.before_sending()

        async def again() -> R:
            # A heartbeat does its work by arriving, so it must not wait for a reply that may not come back.
            if not isinstance(request, SendHeartbeat):
                await self._check_history()
            return await self._exchange(request, reply)

        return await self._keep_trying(lambda: self._exchange(request, reply), again)

    async def _keep_trying(
        self, first: Callable[[], Awaitable[T]], again: Callable[[], Awaitable[T]] | None = None
    ) -> T:
        try:
            return await first()
        except Unavailable as error:
            unreached_s = self.patience_s if self._heard_at or self.patience_s == float("inf") else _FIRST_CONTACT_S
            return await retry(again or first, error, self.patience_s, unreached_s)

    async def _check_history(self) -> None:
        """Raise unless the node still stands by the last head that it signed for this user."""
        if self.heads is None or (kept := self.heads.latest) is None:
            return
        self.heads.save()
        body = await (await self._open_transport()).exchange(GetHead(kept.position), None, 0)
        served = msgspec.msgpack.decode(body, type=SignedHead).head
        if (served.position, served.hash) != (kept.position, kept.hash):
            raise HistoryRewritten(kept, served, self.heads.path)

    async def _exchange(self, request: Request, reply_type: type[R]) -> R:
        sent_at = time.monotonic()
        if isinstance(request, GetMarket | GetHead):
            body = await (await self._open_transport()).exchange(request, None, self.position)
        else:
            body = await self._send_with_token(request)
        reply: R = _decoder(reply_type).decode(body)
        if reply.position >= self.position:
            self.position, self.outage_ms = reply.position, reply.outage_ms
            # A reply can be long on its way, so it only shows the least and the most that the time can be.
            now = time.monotonic()
            most_ms = reply.now_ms + (int((now - sent_at) * SECOND) if self.is_remote and self._heard_at else 0)
            self._heard_ms, self._heard_at = max(reply.now_ms, min(self.now_ms(), most_ms)), now
        return reply

    async def _send_with_token(self, request: Request) -> bytes:
        transport = await self._open_transport()
        try:
            return await transport.exchange(request, self._fresh_token(), self.position)
        except Refused as refusal:
            if refusal.code != "unauthenticated":
                raise
        # The market's clock has jumped, or this process was suspended.
        await self._exchange(GetMarket(), MarketInfo)
        self._token = None
        return await transport.exchange(request, self._fresh_token(), self.position)

    async def _open_transport(self) -> Transport:
        if self.is_closed:
            raise Closed
        if sandboxing.Active.sandbox is not None:
            sandboxing.require_inside(self._location)
        if self._transport is None:
            self._transport = await _transport_to(self._location)
        return self._transport

    def _fresh_token(self) -> str:
        now_ms = self.now_ms()
        if self._token is None or now_ms + MINUTE > self._token_until_ms:
            self._token_until_ms = now_ms + _TOKEN_MS
            self._token = issue_token(self.key, self.genesis.id, self._token_until_ms)
        return self._token
