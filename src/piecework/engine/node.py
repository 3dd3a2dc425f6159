"""One process's part in a market: it stands by, takes the lease, serves, and starts over after any failure."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from piecework.engine.clock import Clock
from piecework.engine.continuity import Continuity
from piecework.engine.engine import Engine, Observer, Settings
from piecework.engine.file_service import FileService
from piecework.engine.founding import Founding, default_founding
from piecework.engine.node_key import NodeKeyReplaced, find_node_key
from piecework.engine.reserves import Reserves
from piecework.engine.service import Service
from piecework.local.home import KeyFileError, KeySource, home, load_key
from piecework.protocol.errors import PieceworkError, Unavailable
from piecework.protocol.file_requests import DEFAULT_FILE_QUOTA
from piecework.protocol.keys import Key
from piecework.protocol.records import Genesis
from piecework.store.blobs import Blobs, full_location, open_blobs
from piecework.store.database import FormatError, NoMarket, StoreError
from piecework.store.files import FileTables
from piecework.store.sqlite import IN_MEMORY
from piecework.store.store import Store, database_name

log = logging.getLogger("piecework.node")

_POLL_S: Final = 0.2


class MarketHeld(PieceworkError):
    """Another process is the market's writer."""


class Node:
    """Owns the connection to the database and, while it holds the lease, the engine."""

    def __init__(
        self,
        location: str,
        settings: Settings,
        *,
        node_key: KeySource = "node",
        found: Callable[[], Founding] = default_founding,
        clock: Clock | None = None,
        standby: bool = True,
        files: str | None = None,
        file_quota: int = DEFAULT_FILE_QUOTA,
    ) -> None:
        """`found` is called only if the database has no market yet. Without `standby`, a held market is an error.

        `files` is a folder or a bucket's URL, and by default where the market last kept its files.
        """
        name = database_name(location)
        # A full path, since the process may change its folder before it next opens the database.
        self.location = location if "://" in location else name
        self.settings = settings
        self.clock = clock or Clock()
        self.observers: list[Observer] = []
        # Each raises if this process must not serve the market that it finds.
        self.requirements: list[Callable[[Genesis], None]] = []
        self.founded = False
        # In a market on a chain, the bridge updates this while the node is the writer.
        self.reserves: Reserves | None = None
        # Why the node cannot serve, while that is something that only a person can mend.
        self.fault: FormatError | KeyFileError | None = None
        self._continuity = Continuity(name, persistent=name != IN_MEMORY and not settings.sandbox)
        self._node_key = node_key
        self._has_the_key = False
        self._found = found
        self._standby = standby
        self._store: Store | None = None
        self._service: Service | None = None
        self._files: FileService | None = None
        self._files_location = files and full_location(files)
        self._file_quota = file_quota
        self._staging: Path | None = None
        self._writer_url: str | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._closing: asyncio.Future[None] | None = None

    @property
    def is_writer(self) -> bool:
        return self._service is not None and not self._service.engine.stopped.done()

    def service(self, seen_position: int = 0) -> Service:
        """The service, if this node is the writer and its log reaches the position that the client has seen."""
        if self._service is None or not self.is_writer:
            raise Unavailable("this node is not the market's writer just now.", self._writer_url)
        position = self._service.engine.writer.position
        if position < seen_position:
            raise Unavailable(f"this node's log ends at entry {position}, but you have seen entry {seen_position}.")
        return self._service

    def files(self) -> FileService:
        self.service()
        assert self._files is not None
        return self._files

    def secret(self, purpose: str) -> bytes:
        """A secret that every node of the market shares, through the node key."""
        return self.key.derive(purpose)

    @property
    def key(self) -> Key:
        """The key that signs for the node. It changes when the operator replaces it."""
        return load_key(self._node_key)

    async def start(self) -> None:
        """Become the writer or a standby, or raise. From then on the node looks after itself."""
        try:
            await self._try_to_serve(first=True)
            if self._service is not None and self._service.engine.stopped.done():
                raise self._service.engine.stopped.result() or Unavailable("the engine stopped as it started.")
        except BaseException:
            await self._release()
            raise
        self._supervisor = asyncio.create_task(self._keep_serving())

    async def close(self) -> None:
        if self._supervisor is not None:
            self._supervisor.cancel()
            with suppress(asyncio.CancelledError):
                await self._supervisor
        if self._service is not None:
            engine = self._service.engine
            with suppress(Unavailable), engine.serving():
                engine.writer.checkpointer.write_all()
        await self._release()
        if self.location == IN_MEMORY and self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)

    async def reload(self) -> None:
        """Drop memory and load it again from the same connection, as after a crash."""
        assert self._supervisor is not None and self._service is not None
        self._supervisor.cancel()
        self._service.engine.stop()
        self._service.slow.close()
        assert self._files is not None
        self._files.blobs.close()
        await self._serve()
        self._supervisor = asyncio.create_task(self._keep_serving())

    async def _keep_serving(self) -> None:
        complaint = None
        while True:
            if self._service is not None:
                cause = await asyncio.shield(self._service.engine.stopped)
                expected = isinstance(cause, StoreError | NodeKeyReplaced)
                level = logging.INFO if isinstance(cause, NodeKeyReplaced) else logging.ERROR
                log.log(level, "no longer the writer: %s", cause, exc_info=None if expected else cause)
                await self._release()
            await asyncio.sleep(_POLL_S)
            try:
                await self._try_to_serve(first=False)
                complaint = self.fault = None
            except Exception as error:
                self.fault = error if isinstance(error, FormatError | KeyFileError) else None
                if complaint != (complaint := str(error)):
                    log.error("cannot serve yet: %s", error, exc_info=not isinstance(error, PieceworkError))
                await self._release()

    async def _try_to_serve(self, *, first: bool) -> None:
        if self._store is None:
            opening = asyncio.ensure_future(asyncio.to_thread(self._open))
            try:
                self._store = await asyncio.shield(opening)
            except asyncio.CancelledError:
                # A thread cannot be cancelled, and whoever closes the node has to find the connection that it makes.
                with suppress(Exception):
                    self._store = await opening
                raise
        store = self._store
        if not self._has_the_key:
            await asyncio.to_thread(self._require_key, store)
        if await asyncio.to_thread(store.database.try_lease):
            self._writer_url = None
            await self._serve()
            log.info("writing %s", store.database.name)
            return
        writer = (await asyncio.to_thread(store.last_beat)).writer or None
        self._writer_url = writer if writer != self.settings.url else None
        if first and not (self._standby and store.database.allows_standby):
            way_out = f"Connect to it at {writer}" if writer else "Stop that one, or share the market: piecework serve"
            raise MarketHeld(f"another process is serving {store.database.name}. {way_out}")
        if first:
            log.info("standing by: the writer is %s", writer or "starting")

    def _open(self) -> Store:
        try:
            return Store.open(self.location, create=not self._continuity.expects_market)
        except NoMarket:
            raise self._continuity.missing() from None

    async def _serve(self) -> None:
        engine, founding = await asyncio.to_thread(self._load)
        blobs = await asyncio.to_thread(self._open_blobs, engine.store, engine.market.genesis)
        engine.writer.files.quota = self._file_quota
        engine.start(self.observers, founding)
        if not engine.stopped.done():
            self._continuity.note(engine.market.genesis)
        self.founded |= founding is not None
        self._service = Service(engine)
        self._files = FileService(engine, blobs, blobs.uploads or self._staging_folder(engine.market.genesis))

    def _staging_folder(self, genesis: Genesis) -> Path:
        if self._staging is None:
            temporary = Path(tempfile.gettempdir(), f"piecework-uploads-{os.urandom(12).hex()}")
            self._staging = temporary if self.location == IN_MEMORY else home() / "uploads" / genesis.id
        return self._staging

    def _open_blobs(self, store: Store, genesis: Genesis) -> Blobs:
        tables = FileTables(store.database)
        if self._files_location and self._files_location != tables.location():
            self._require_files(store, genesis)
            tables.set_location(self._files_location)
        return open_blobs(tables.location(), store.database, is_serving=True)

    def _require_files(self, store: Store, genesis: Genesis) -> None:
        """A node that cannot reach the market's files must not serve, or workers would be given jobs without them."""
        tables = FileTables(store.database)
        recorded, has_any = tables.location(), tables.has_any()
        location = self._files_location or recorded
        if location or has_any:
            blobs = open_blobs(location, store.database)
            try:
                blobs.require_of(genesis.id, may_be_new=not has_any and location != recorded)
            except OSError as error:
                raise FormatError(f"cannot keep files in {blobs.name}: {error}. Name another with --files.") from None

    def _load(self) -> tuple[Engine, Founding | None]:
        store = self._store
        assert store is not None
        genesis = self._stored_genesis(store)
        store.prepare()
        if genesis:
            return Engine(store, genesis, self._key_for(store, genesis), self.clock, self.settings), None
        founding = self._found()
        genesis = founding.genesis(self.clock.now_ms())
        self._node_key = founding.node
        return Engine(store, genesis, founding.node, self.clock, self.settings), founding

    def _stored_genesis(self, store: Store) -> Genesis | None:
        """None only where a new market may be founded."""
        genesis = last = None
        if store.database.has_schema():
            # A newer release may have written the market while this node stood by.
            store.require_format()
            genesis, last = store.log.genesis(), store.log.last()
        self._continuity.check(genesis, last[0] if last else 0)
        return genesis

    def _require_key(self, store: Store) -> None:
        """A node without the key must not take the lease. While no market exists yet, this is checked at every poll."""
        if genesis := self._stored_genesis(store):
            self._key_for(store, genesis)
            self._require_files(store, genesis)
            self._continuity.note(genesis)
            self._has_the_key = True

    def _key_for(self, store: Store, genesis: Genesis) -> Key:
        for require in self.requirements:
            require(genesis)
        self._node_key = key = find_node_key(store, genesis, self._node_key)
        return key

    async def _release(self) -> None:
        service, store, files = self._service, self._store, self._files
        self._service = self._store = self._files = None
        self._has_the_key = False
        if service is not None:
            service.engine.stop()
            # After a failover to an asynchronous standby, PostgreSQL lacks commits and still has to be served.
            if not service.engine.store.database.allows_standby:
                self._continuity.position = service.engine.writer.position

        def close() -> None:
            # The lease goes first, so that no successor waits for a slow read.
            if store is not None:
                store.close()
            if service is not None:
                service.slow.close()
            if files is not None:
                files.blobs.close()

        if store is not None:
            self._closing = asyncio.ensure_future(asyncio.to_thread(close))
        if self._closing is not None and not self._closing.done():
            # An earlier call may have been cancelled while its thread was still closing the store.
            await asyncio.shield(self._closing)
