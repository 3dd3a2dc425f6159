"""The types of the fields in instructions and records.

No integer states an upper bound of 2^64 - 1, because MessagePack cannot carry a larger one.
"""

from typing import Annotated, Final

from msgspec import Meta

from piecework.protocol.limits import MAX_ACTIVE, MAX_DURATION_MS, MAX_KEY_CHARS, MAX_NAME_CHARS

AS_DECIMAL: Final = Meta(extra={"json": "decimal"}, extra_json_schema={"format": "amount"})
AS_HEX: Final = Meta(extra={"json": "hex"}, extra_json_schema={"format": "hash"})

Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[int, Meta(ge=0), AS_DECIMAL]
Payment = Annotated[int, Meta(ge=1), AS_DECIMAL]
BasisPoints = Annotated[int, Meta(ge=0, le=10_000)]
Duration = Annotated[int, Meta(ge=0, le=MAX_DURATION_MS)]
Slots = Annotated[int, Meta(ge=1, le=MAX_ACTIVE)]
Hash = Annotated[bytes, Meta(min_length=32, max_length=32), AS_HEX]
Address = Annotated[str, Meta(min_length=32, max_length=44)]
# The look-ahead is there because Python's `$` also matches before a final newline.
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern=r"^\w[\w.:/-]*$(?!\n)")]
# A name that is only looked up needs no pattern: a malformed one is simply not found.
QueueName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
IdempotencyKey = Annotated[str, Meta(min_length=1, max_length=MAX_KEY_CHARS)]
