"""The worker's end of a process that runs plain handlers."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from piecework.protocol.errors import PieceworkError
from piecework.protocol.units import Token
from piecework.worker.children import kill_family
from piecework.worker.logs import log
from piecework.worker.messages import Done, Loaded, Message, Order, Outcome, SetUp
from piecework.worker.processes import channel
from piecework.worker.processes.launcher import NUMBER, Launcher
from piecework.worker.program import ending


class ProcessDied(Exception):
    """Its text says how."""


class HandlerProcess:
    """One process and its channel. `on_message` gets what the handler sends during a job."""

    def __init__(self, launcher: Launcher, on_message: Callable[[Message], None]) -> None:
        self._launcher, self._on_message = launcher, on_message
        self._loop = asyncio.get_running_loop()
        (self._link, link), (self._reports, reports) = socket.socketpair(), socket.socketpair()
        buffer = channel.shared_file(channel.BUFFER_BYTES)
        self.results = channel.ResultBuffer(buffer)
        self.is_fresh = launcher.is_fresh
        self.is_loaded = False
        # How it ended, once it has.
        self.ending: str | None = None
        self._pid = 0
        self._received, self._unsent = bytearray(), bytearray()
        self._done: asyncio.Future[Done | None] | None = None
        self._is_busy, self._is_doomed = True, False
        with link, reports:
            launcher.launch(link.fileno(), buffer, reports.fileno())
        os.close(buffer)
        self._link.setblocking(False)
        self._loop.add_reader(self._link.fileno(), self._read)
        self._loop.add_reader(self._reports.fileno(), self._read_report)

    async def set_up(self, token: Token) -> None:
        for outcome in await self._ask(SetUp(token)):
            if outcome.failure is not None:
                raise PieceworkError(f"setting up the handlers failed: {outcome.failure.text}")

    async def run(self, order: Order) -> list[Outcome]:
        self.results.done[0] = channel.NOT_STARTED
        return await self._ask(order)

    async def _ask(self, order: Message) -> list[Outcome]:
        if self.ending is None:
            self._done, self._is_busy = self._loop.create_future(), True
            self.send(order)
            if (done := await self._done) is not None:
                return done.outcomes
        raise ProcessDied(self.ending)

    def send(self, message: Message) -> None:
        is_waiting = bool(self._unsent)
        self._unsent += channel.encode(message)
        if not is_waiting and self._write():
            self._loop.add_writer(self._link.fileno(), self._write_more)

    def _write(self) -> bool:
        """Returns whether something is left."""
        try:
            with suppress(BlockingIOError):
                del self._unsent[: self._link.send(self._unsent)]
        except OSError:
            self._unsent.clear()
        return bool(self._unsent)

    def _write_more(self) -> None:
        if not self._write():
            self._loop.remove_writer(self._link.fileno())

    def _read(self) -> None:
        block = b""
        with suppress(ConnectionError):
            block = self._link.recv(1 << 16)
        if not block:
            self._loop.remove_reader(self._link.fileno())
        self._received += block
        for message in channel.take_messages(self._received):
            if isinstance(message, Done):
                self._is_busy = False
                self._answer(message)
            elif isinstance(message, Loaded):
                self.is_loaded = True
                self._launcher.has_fresh_worked |= self.is_fresh
            else:
                self._on_message(message)

    def _answer(self, done: Done | None) -> None:
        if self._done is not None and not self._done.done():
            self._done.set_result(done)

    def _read_report(self) -> None:
        """The end of the channel proves no death: something that the handler forked may keep it open."""
        if not (report := self._reports.recv(NUMBER.size)):
            # The launcher was killed, so nobody would see this process end.
            self.kill()
        elif not self._pid:
            (self._pid,) = NUMBER.unpack(report)
            if self._is_doomed:
                self.kill()
            return
        self.ending = ending(NUMBER.unpack(report)[0] if report else -signal.SIGKILL)
        self.close()
        self._answer(None)

    def stop(self) -> None:
        """Let an idle process end by itself, with its exit hooks. Kill a busy one."""
        if self._is_busy:
            self.kill()
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Kill it and whatever it has started, now or as soon as its id is known."""
        self._is_doomed = True
        if self._pid and self.ending is None:
            kill_family(self._pid)

    def close(self) -> None:
        for each in (self._link, self._reports):
            if each.fileno() >= 0:
                self._loop.remove_reader(each.fileno())
                self._loop.remove_writer(each.fileno())
                each.close()


async def set_up_process(launcher: Launcher, token: Token, new: Callable[[], HandlerProcess]) -> HandlerProcess:
    """A process that is ready for jobs. The caller makes it with `new`, so that it can stop one that is not yet."""
    process = new()
    try:
        await process.set_up(token)
    except ProcessDied as death:
        # A script may be unable to run twice, for instance because it listens on a port.
        if process.is_loaded or not process.is_fresh or launcher.has_fresh_worked:
            raise PieceworkError(f"a handler's process {death} while it was being set up.") from None
        launcher.fall_back_to_forks()
        return await set_up_process(launcher, token, new)
    return process


async def let_end(processes: list[HandlerProcess], may_wait: Callable[[], bool]) -> None:
    """Give stopped processes time for their exit hooks, and kill those that are left."""
    try:
        while any(process.ending is None for process in processes):
            if not may_wait():
                log.warning("Killed a handler's process whose threads or exit hooks did not end in time.")
                break
            await asyncio.sleep(0.005)
    finally:
        for process in processes:
            process.kill()
            process.close()
