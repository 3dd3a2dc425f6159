"""A loopback relay that stands in for a poor link: it delays, throttles, goes silent and drops connections."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

# A real link holds little. Without this bound the relay's own buffers would hide its rate from a sender.
_SLOW_BUFFER_BYTES = 64 * 1024


class _Direction:
    """One way of the link. All connections share its rate."""

    def __init__(self, bytes_per_s):
        self.bytes_per_s = bytes_per_s
        self.bytes = 0
        self.loses_all = False
        self._free_at = 0.0

    @property
    def piece_bytes(self):
        return 1 << 20 if self.bytes_per_s is None else max(1024, int(self.bytes_per_s / 50))

    async def carry(self, size):
        self.bytes += size
        if self.bytes_per_s is not None:
            self._free_at = max(self._free_at, time.monotonic() - 0.02) + size / self.bytes_per_s
            await asyncio.sleep(self._free_at - time.monotonic())


class Relay:
    """Use it in a `with`, and point a client at `url`. `round_trip_s` and both rates may change while it runs."""

    def __init__(self, target_port, *, round_trip_s=0.0, up_bytes_per_s=None, down_bytes_per_s=None):
        self.target_port, self.round_trip_s = target_port, round_trip_s
        self.up, self.down = _Direction(up_bytes_per_s), _Direction(down_bytes_per_s)
        self._listener = socket.create_server(("127.0.0.1", 0))
        if up_bytes_per_s is not None:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BUFFER_BYTES)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._writers, self._silenced, self._is_down = set(), set(), False
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)), daemon=True)
        self._thread.start()
        started.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def drop(self):
        """Reset every open connection."""
        self._loop.call_soon_threadsafe(self._abort_all)

    def silence(self, *, new_ones_too=False):
        """Lose all that the open connections send, and tell neither end, as a change of Wi-Fi does."""
        self._silenced.update(self._writers.copy())
        self._is_down = new_ones_too

    def restore(self):
        """Let new connections through again."""
        self._is_down = False

    def _abort_all(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, started):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, sock=self._listener, limit=self.up.piece_bytes)
        started.set()
        await self._closing.wait()
        server.close()
        self._abort_all()

    async def _relay(self, from_client, to_client):
        writers = {to_client}
        try:
            with suppress(OSError, asyncio.CancelledError):
                limit = self.down.piece_bytes
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target_port, limit=limit)
                writers.add(to_server)
                self._writers |= writers
                if self._is_down:
                    self._silenced |= writers
                await asyncio.gather(
                    self._pass_on(from_client, to_server, self.up), self._pass_on(from_server, to_client, self.down)
                )
        finally:
            self._writers -= writers
            self._silenced -= writers
            for writer in writers:
                writer.close()

    async def _pass_on(self, reader, writer, direction):
        under_way = asyncio.Queue(64)

        async def arrive():
            data = True
            while data:
                at, data = await under_way.get()
                await asyncio.sleep(at - time.monotonic())
                if direction.loses_all or writer in self._silenced or writer.is_closing():
                    continue
                with suppress(OSError):
                    writer.write(data) if data else writer.close()
                    await writer.drain()

        async with asyncio.TaskGroup() as group:
            group.create_task(arrive())
            with suppress(OSError):
                while data := await reader.read(direction.piece_bytes):
                    await direction.carry(len(data))
                    await under_way.put((time.monotonic() + self.round_trip_s / 2, data))
            await under_way.put((time.monotonic() + self.round_trip_s / 2, b""))
