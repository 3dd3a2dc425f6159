"""How messages travel between a worker and a handler's process, and the memory that carries the results."""

import mmap
import os
import tempfile
from typing import Final

import msgspec

from piecework.protocol.attachments import HEADER_BYTES
from piecework.protocol.limits import MAX_ATTACHMENT_BYTES, MIB
from piecework.worker.messages import AnyMessage, Message

MOST_JOBS: Final = 1000
NOT_STARTED: Final = -1
TABLE_BYTES: Final = 8 * (MOST_JOBS + 2)
FULL_BYTES: Final = 4 * MIB
BUFFER_BYTES: Final = FULL_BYTES + HEADER_BYTES + MAX_ATTACHMENT_BYTES
_LENGTH_BYTES: Final = 8

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(AnyMessage).decode


def encode(message: Message) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def take_messages(received: bytearray) -> list[Message]:
    """Remove the messages that have arrived whole from the front of `received`."""
    messages: list[Message] = []
    while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
        messages.append(_decode(memoryview(received)[_LENGTH_BYTES:end]))
        del received[:end]
    return messages


class ResultBuffer:
    """Shared memory that holds how many of a chunk's jobs are done, where each one's result ends, and the results.

    Each result is written as soon as it is made. So if the process dies or hangs, the worker still has the results,
    and knows which job it was.
    """

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, BUFFER_BYTES)
        table = memoryview(self.memory)[:TABLE_BYTES].cast("q")
        self.done, self.ends = table[:1], table[1:]
        self.ends[0] = TABLE_BYTES


def shared_file(size: int) -> int:
    """The descriptor of a nameless file to map. macOS has no `memfd_create`, nor has conda's Python on Linux."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("piecework")
    else:
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
