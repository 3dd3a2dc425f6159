"""A child process that runs plain handlers, a chunk of jobs at a time.

Each result goes to shared memory as soon as it is made. So if the child dies or hangs, the parent still has the
results, and knows which job it was.
"""

import contextlib
import mmap
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO, Final

import msgspec

from piecework.protocol.attachments import HEADER_BYTES, pack, salts, unpack
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MIB
from piecework.protocol.records import Job
from piecework.worker.context import Spot, ThisProcess
from piecework.worker.failures import reason_for
from piecework.worker.program import Program

MOST_JOBS: Final = 1000
NOT_TAKEN: Final = -1
LENGTH_BYTES: Final = 8
_TABLE_BYTES: Final = 8 * (MOST_JOBS + 2)
_FULL_BYTES: Final = 4 * MIB
SHARED_BYTES: Final = _FULL_BYTES + HEADER_BYTES + MAX_ATTACHMENT_BYTES

_salts = salts()


class Chunk(msgspec.Struct, array_like=True):
    """No job but the first starts after `until`, on the monotonic clock, so the parent may then take the rest back."""

    works: list[tuple[Job, bytes | None]]
    until: float
    clock_offset_ms: float


class Failure(msgspec.Struct, array_like=True):
    reason: str
    details: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        # The first frame is ours.
        frames = error.__traceback__ and error.__traceback__.tb_next
        is_ours = type(error).__module__.startswith("piecework.")
        return cls(reason_for(error), "" if is_ours else "".join(traceback.format_tb(frames)))


class Board:
    """The shared memory: how many jobs are done, where each one's result ends, and the results."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, SHARED_BYTES)
        table = memoryview(self.memory)[:_TABLE_BYTES].cast("q")
        self.done, self.ends = table[:1], table[1:]
        self.ends[0] = _TABLE_BYTES


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(LENGTH_BYTES) + body


def _read_frame(line: BinaryIO) -> bytes:
    return line.read(int.from_bytes(line.read(LENGTH_BYTES)))


class _ChildSpot(Spot):
    offset_ms = 0.0

    def clock_offset_ms(self) -> float:
        return self.offset_ms


def _run(chunk: Chunk, functions: dict[str, Callable[[Any], Any]], board: Board, spot: _ChildSpot) -> Failure | None:
    memory, done, ends, end = board.memory, board.done, board.ends, _TABLE_BYTES
    spot.offset_ms = chunk.clock_offset_ms
    done[0] = 0
    for count, ((job, payload), salt) in enumerate(zip(chunk.works, _salts, strict=False), 1):
        spot.job, function = job, functions[job.kind]
        try:
            value = payload and unpack(payload, job.payload_hash)
            result = pack(function((job, payload) if type(function) is Program else value), salt)
        except BaseException as error:
            return Failure.of(error)
        start, end = end, end + len(result)
        memory[start:end] = result
        ends[count] = end
        done[0] = count
        if end > _FULL_BYTES or time.monotonic() > chunk.until:
            break
    return None


def _load(code: bytes) -> dict[str, Callable[[Any], Any]]:
    ThisProcess.is_loading = True
    loaded: tuple[dict[str, Callable[[Any], Any]], list[Callable[[], Any]]] = pickle.loads(code)
    functions, setups = loaded
    for setup in setups:
        if hasattr(outcome := setup(), "__await__"):
            import asyncio

            asyncio.run(outcome)
    return functions


def main() -> None:
    # A service manager signals every process at once, and it is for the parent to decide what stops.
    # Unlike ignoring the signals, catching them is not passed on to the programs that handlers start.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    link, board = socket.socket(fileno=int(sys.argv[1])), Board(int(sys.argv[2]))
    link.set_inheritable(False)
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Chunk).decode
    with contextlib.suppress(ConnectionError), link, link.makefile("rb") as line:
        sys.path[:], sys.argv[:], token, code = pickle.loads(_read_frame(line))
        spot = ThisProcess.spot = _ChildSpot(token)
        try:
            functions = _load(code)
        except BaseException as error:
            link.sendall(frame(encode(Failure.of(error))))
            return
        link.sendall(frame(encode(None)))
        while body := _read_frame(line):
            failure = _run(decode(body), functions, board, spot)
            spot.job = None
            link.sendall(frame(encode(failure)))
