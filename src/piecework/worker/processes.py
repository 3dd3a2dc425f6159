"""The parent's end of a child process that runs plain handlers."""

import asyncio
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final

import cloudpickle
import msgspec

from piecework.protocol.errors import PieceworkError
from piecework.protocol.units import Token
from piecework.worker.child import LENGTH_BYTES, NOT_TAKEN, SHARED_BYTES, Board, Chunk, Failure, frame
from piecework.worker.plan import Plan
from piecework.worker.program import ending

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(Failure | None).decode


class ChildDied(Exception):
    pass


def code_for_children(plan: Plan) -> bytes | None:
    """The plain handlers and the setups, in one pickle so that they keep sharing their globals."""
    if not (functions := plan.functions(asynchronous=False)):
        return None
    try:
        code: bytes = cloudpickle.dumps((functions, plan.setups))
    except Exception as error:
        raise PieceworkError(
            f"a plain handler runs in a process of its own, and uses something that cannot be copied there: {error}. "
            "Make that in a @worker.setup function, or make the handler async."
        ) from error
    return code


def shared_file(size: int) -> int:
    """The descriptor of a nameless file to map."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("piecework")
    else:
        descriptor, path = tempfile.mkstemp()
        Path(path).unlink()
    os.ftruncate(descriptor, size)
    return descriptor


def start_python(module: str, descriptors: list[int], stdin: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """Run a module's `main` in a session of its own, which the terminal's Ctrl-C does not reach."""
    command = [sys.executable, "-u", "-P", "-c", f"from {module} import main; main()", *map(str, descriptors)]
    return subprocess.Popen(command, stdin=stdin, pass_fds=descriptors, start_new_session=True)


class Child:
    def __init__(self) -> None:
        self._link, far_end = socket.socketpair()
        memory, (lifeline, self._lifeline) = shared_file(SHARED_BYTES), os.pipe()
        self.board = Board(memory)
        self.process = start_python("piecework.worker.child", [far_end.fileno(), memory, lifeline])
        if sys.platform == "linux":
            # When this process ends, however it does, the pipe closes and the kernel kills the child's whole group.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        far_end.close()
        os.close(memory)
        os.close(lifeline)
        self._writer: asyncio.StreamWriter | None = None
        self._is_killed = False

    async def load(self, code: bytes, token: Token) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._link)
        try:
            failure = await self._ask(pickle.dumps((sys.path, sys.argv, token, code)))
        except ChildDied as death:
            raise PieceworkError(f"a handler's process {death} while it was being set up.") from None
        if failure is not None:
            raise PieceworkError(f"setting up the handlers failed: {failure.reason}\n{failure.details}".rstrip())

    async def run(self, chunk: Chunk) -> Failure | None:
        """Wait for the end of the chunk. The results are on the board, and a failure is that of the job after them."""
        self.board.done[0] = NOT_TAKEN
        return await self._ask(_encode(chunk))

    async def _ask(self, body: bytes) -> Failure | None:
        assert self._writer is not None
        try:
            if self._writer.is_closing():
                raise ConnectionResetError
            self._writer.write(frame(body))
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            failure: Failure | None = _decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            self.kill()
            raise ChildDied(ending(await asyncio.to_thread(self.process.wait))) from None
        return failure

    def kill(self) -> None:
        """Kill it and whatever it has started."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            os.close(self._lifeline)
            (self._writer or self._link).close()
