"""The life of a handler's process: its setups, then a chunk of jobs at a time, then its exit hooks."""

import atexit
import faulthandler
import io
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NoReturn

from piecework.local import exits, rerun
from piecework.protocol.attachments import pack, salts, unpack
from piecework.protocol.units import Token
from piecework.worker.calls import Callee, Invocation, outcome_of
from piecework.worker.children import end_forked_child
from piecework.worker.context import JobContext, ThisProcess
from piecework.worker.failures import Failure
from piecework.worker.messages import (
    Chunk,
    Deadline,
    DeadlineWanted,
    Done,
    Loaded,
    Message,
    Order,
    Outcome,
    SetUp,
)
from piecework.worker.plan import Code
from piecework.worker.processes import channel
from piecework.worker.processes.forking import end_process
from piecework.worker.program import Program
from piecework.worker.scratch import CallFolder
from piecework.worker.signals import leave_signals_to_the_worker

if TYPE_CHECKING:
    import asyncio

_BLOCK_BYTES: Final = 1 << 18


class _Channel:
    """It has no thread of its own, since a handler that forks or counts its threads should find none."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._received = bytearray()
        self.inbox: deque[Message] = deque()
        # The handler's threads may use the channel too.
        self.lock, self._sending = threading.Lock(), threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_sending", threading.RLock()))

    def send(self, message: Message) -> None:
        """A process that the handler has forked may send too. Its messages are short, so they are written whole."""
        with self._sending:
            self._socket.sendall(channel.encode(message))

    def read(self, flags: int = 0) -> None:
        if not (block := self._socket.recv(_BLOCK_BYTES, flags)):
            raise ConnectionResetError
        self._received += block
        self.inbox += channel.take_messages(self._received)

    def ask(self, report: Message) -> Message:
        """Send `report`, and wait for what to do next. News of a job that has ended is dropped."""
        with self.lock:
            self.send(report)
            while True:
                while not self.inbox:
                    self.read()
                if not isinstance(message := self.inbox.popleft(), Deadline):
                    return message


class _Server(JobContext):
    def __init__(self, token: Token, code: Code, link: _Channel, results: channel.ResultBuffer) -> None:
        super().__init__(token)
        self._code, self._link, self._results = code, link, results
        self._context, self._salts, self._pid = copy_context(), salts(), os.getpid()
        self._offset_ms, self._working_folder = 0.0, Path("/")
        self._callees: dict[str, Callee] = {}
        self._functions: dict[str, Callable[[Any], Any]] = {}

    def clock_offset_ms(self) -> float:
        return self._offset_ms

    def tell(self, message: Message) -> None:
        # The worker looks for the job among those of the chunk, so keep that short.
        self.until = 0
        with suppress(ConnectionError):
            self._link.send(message)

    def refresh(self) -> None:
        # A process that the handler has forked shares the socket, and must not take this one's messages.
        if os.getpid() != self._pid or not self._link.lock.acquire(blocking=False):
            return
        try:
            with suppress(BlockingIOError, ConnectionError):
                if self.is_time_to_ask():
                    self._link.send(DeadlineWanted())
                self._link.read(socket.MSG_DONTWAIT)
            while self._link.inbox and isinstance(news := self._link.inbox[0], Deadline):
                self._link.inbox.popleft()
                for job in (self.job, *self.batch):
                    if job is not None and job.id == news.job:
                        job.due_ms, self._offset_ms = news.due_ms, news.clock_offset_ms
        finally:
            self._link.lock.release()

    def set_up(self) -> list[Outcome]:
        try:
            for setup in self._code.setups:
                _finished(self._context.run(setup), self._context)
                self._end_if_forked()
            self._callees = self._code.callees()
        except BaseException as error:
            self._end_if_forked(error)
            return [Outcome(failure=Failure.of(error))]
        with suppress(OSError):
            self._working_folder = Path.cwd()
        self._functions = {kind: callee.for_one_payload() for kind, callee in self._callees.items()}
        return []

    def run(self, order: Order) -> list[Outcome]:
        self._offset_ms, self.folder = order.clock_offset_ms, CallFolder(Path(os.fsdecode(order.folder)))
        self._results.done[0] = 0
        try:
            return self._run_chunk(order) if isinstance(order, Chunk) else self._run_call(order)
        finally:
            self.job, self.batch = None, ()
            self._leave_call_folder()

    def _run_chunk(self, chunk: Chunk) -> list[Outcome]:
        memory, done, ends, end = self._results.memory, self._results.done, self._results.ends, channel.TABLE_BYTES
        functions, new_context, self.until = self._functions, self._context.copy, chunk.until
        full = min(end + chunk.room_bytes, channel.FULL_BYTES)
        for count, ((job, payload), salt) in enumerate(zip(chunk.works, self._salts, strict=False), 1):
            self.job, function, context = job, functions[job.kind], new_context()
            try:
                value = payload and unpack(payload, job.payload_hash)
                value = context.run(function, (job, payload, value) if type(function) is Program else value)
                if hasattr(value, "__await__"):
                    value = _finished(value, context)
            except BaseException as error:
                self._end_if_forked(error)
                return [Outcome(failure=Failure.of(error))]
            self._end_if_forked()
            try:
                result = pack(value, salt, may_block=False)
            except Exception:
                return [outcome_of(value, self.folder)]
            start, end = end, end + len(result)
            memory[start:end] = result
            ends[count] = end
            done[0] = count
            if end > full or time.monotonic() > self.until:
                break
        return []

    def _run_call(self, call: Order) -> list[Outcome]:
        invocation, context = (
            Invocation(self._callees[call.works[0][0].kind], call.works, self.folder),
            self._context.copy(),
        )
        if invocation.jobs:
            self.job, self.batch = invocation.jobs[0], invocation.jobs
            try:
                returned = _finished(context.run(invocation.start), context)
                self._end_if_forked()
                invocation.returned(returned)
            except BaseException as error:
                self._end_if_forked(error)
                invocation.raised(error)
        return invocation.outcomes

    def _end_if_forked(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._pid:
            end_forked_child(error)

    def _leave_call_folder(self) -> None:
        """A handler may have changed into its job's folder, which is about to be removed."""
        if self.folder.path.exists():
            with suppress(OSError):
                if Path.cwd().is_relative_to(self.folder.path.resolve()):
                    os.chdir(self._working_folder)


@cache
def _runner() -> "asyncio.Runner":
    """One loop for the life of the process, so that what an async setup opens still works in the handlers."""
    import asyncio

    atexit.register((runner := asyncio.Runner()).close)
    return runner


def _finished(value: Any, context: Context) -> Any:
    """`value`, or what it gives if it has to be awaited."""

    async def wait() -> Any:
        return await value

    return _runner().run(wait(), context=context) if hasattr(value, "__await__") else value


def _leave_event_loop() -> None:
    """Under `run_async` the program's loop is on the stack. It never turns again, and handlers may start their own."""
    if (asyncio := sys.modules.get("asyncio")) and (loop := asyncio._get_running_loop()):
        if task := asyncio.current_task():
            asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)


def serve(code: Code, link_descriptor: int, buffer_descriptor: int) -> NoReturn:
    """Work until the worker closes the channel. It never returns, since what follows `run()` is the worker's to do."""
    try:
        leave_signals_to_the_worker()
        _leave_event_loop()
        if not rerun.is_repeating():
            # `multiprocessing` and the like may import the handlers' modules in further processes.
            os.environ[rerun.VARIABLE] = " ".join(code.modules)
        # The clients that handlers use are closed after the setups' exit hooks, and while they may still send.
        atexit.register(exits.close_all)
        # The log then shows the line at which a handler crashed, and what it printed before it was killed.
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        link, results = _Channel(link_descriptor), channel.ResultBuffer(buffer_descriptor)
        os.close(buffer_descriptor)
        with suppress(ConnectionError):
            order = link.ask(Loaded())
            assert isinstance(order, SetUp)
            server = ThisProcess.context = _Server(order.token, code, link, results)
            outcomes = server.set_up()
            while isinstance(order := link.ask(Done(outcomes)), Order):
                outcomes = server.run(order)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        end_process()
