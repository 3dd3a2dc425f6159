"""The types of the fields in instructions and records.

No integer states an upper bound of 2^64 - 1, because MessagePack cannot carry a larger one.
"""

from collections.abc import Mapping
from typing import Annotated, Final, Literal

from msgspec import DecodeError, Meta, json

from piecework.protocol.limits import MAX_ACTIVE, MAX_DURATION_MS, MAX_KEY_CHARS, MAX_NAME_CHARS, MAX_NEEDS, MAX_OFFERS

AS_DECIMAL: Final = Meta(extra={"json": "decimal"}, extra_json_schema={"format": "amount"})
AS_HEX: Final = Meta(extra={"json": "hex"}, extra_json_schema={"format": "hash"})

Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[int, Meta(ge=0), AS_DECIMAL]
Payment = Annotated[int, Meta(ge=1), AS_DECIMAL]
BasisPoints = Annotated[int, Meta(ge=0, le=10_000)]
Duration = Annotated[int, Meta(ge=0, le=MAX_DURATION_MS)]
Slots = Annotated[int, Meta(ge=1, le=MAX_ACTIVE)]
Hash = Annotated[bytes, Meta(min_length=32, max_length=32), AS_HEX]
Sealed = Annotated[bytes, Meta(max_length=255), Meta(extra={"json": "bytes"}, extra_json_schema={"format": "bytes"})]
Address = Annotated[str, Meta(min_length=32, max_length=44)]
# The look-ahead is there because Python's `$` also matches before a final newline.
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern=r"^\w[\w.:/-]*$(?!\n)")]
# A name that is only looked up needs no pattern: a malformed one is simply not found.
QueueName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
# Shorter than any address, and of letters that cannot pass for one another.
MemberName = Annotated[str, Meta(max_length=31, pattern=r"^[a-z][a-z0-9._-]*$(?!\n)")]
Right = Literal["post", "review", "work", "rule", "read"]
KeyRole = Literal["node", "operator"]
IdempotencyKey = Annotated[str, Meta(min_length=1, max_length=MAX_KEY_CHARS)]

# Something about a machine. Numbers stay within what every language's JSON reads exactly, which also keeps out NaN.
Trait = (
    Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
    | Annotated[int, Meta(ge=-(2**53), le=2**53)]
    | Annotated[float, Meta(ge=-(2**53), le=2**53)]
)
Needs = Annotated[dict[Name, Trait], Meta(max_length=MAX_NEEDS)]
Offers = Annotated[dict[Name, Trait], Meta(max_length=MAX_OFFERS)]


def read_trait(text: str) -> str | float:
    """The value of a need or an offer as people write it: a number if it looks like one and has no double quotes."""
    try:
        value: str | float = json.decode(text, type=str | int | float)
    except DecodeError:
        return text
    return value


def meets(offers: Mapping[str, str | float] | None, needs: Mapping[str, str | float] | None) -> bool:
    """Whether a machine has all that a job needs: the same text, or a number that is at least as large."""
    for name, need in needs.items() if needs else ():
        offer = offers.get(name) if offers else None
        if offer is None or (offer != need if isinstance(need, str) or isinstance(offer, str) else offer < need):
            return False
    return True
