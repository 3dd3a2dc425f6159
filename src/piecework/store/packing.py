"""How values are stored: MessagePack, compressed with LZ4."""

import msgspec
from lz4 import block

from piecework.store.database import FormatError

encode = msgspec.msgpack.Encoder().encode


def compress(data: bytes) -> bytes:
    compressed: bytes = block.compress(data)
    return compressed


def decompress(stored: bytes) -> bytes:
    try:
        data: bytes = block.decompress(stored)
    except (block.LZ4BlockError, ValueError) as error:
        raise FormatError(f"the database is damaged ({error}). Restore it from a backup.") from None
    return data


def pack(value: object) -> bytes:
    return compress(encode(value))
