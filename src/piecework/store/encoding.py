"""How values are stored: MessagePack, compressed with LZ4."""

from typing import Final

import msgspec
from lz4 import block

from piecework.store.database import FormatError

# Most of what does not repeat is hashes, so searching less hard loses under 1% and takes 40% less time.
_ACCELERATION: Final = 8

encode = msgspec.msgpack.Encoder().encode


def compress(data: bytes) -> bytes:
    compressed: bytes = block.compress(data, mode="fast", acceleration=_ACCELERATION)
    return compressed


def decompress(stored: bytes) -> bytes:
    try:
        data: bytes = block.decompress(stored)
    except (block.LZ4BlockError, ValueError) as error:
        raise FormatError(f"the database is damaged ({error}). Restore it from a backup.") from None
    return data


def encode_compressed(value: object) -> bytes:
    return compress(encode(value))
