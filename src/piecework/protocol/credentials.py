"""The token that proves who is reading."""

import re
from functools import lru_cache
from typing import Final

from piecework.protocol.errors import Refused
from piecework.protocol.keys import Key, is_signed
from piecework.protocol.limits import MAX_LIFETIME_MS

_TOKEN: Final = re.compile(r"([0-9A-Za-z]{32,44})\.([0-9]{1,16})\.([0-9a-f]{128})")


def _statement(purpose: str, market: str, expires_ms: int) -> bytes:
    return f"piecework {purpose} 1\n{market}\n{expires_ms}".encode()


def issue_token(key: Key, market: str, expires_ms: int, purpose: str = "read") -> str:
    return f"{key.address}.{expires_ms}.{key.sign(_statement(purpose, market, expires_ms)).hex()}"


def token_holder(token: str, market: str, now_ms: int, purpose: str = "read") -> str:
    """The address that signed `token`, if it is in date."""
    address, expires_ms = _verify(token, market, purpose)
    if not now_ms <= expires_ms <= now_ms + MAX_LIFETIME_MS:
        raise Refused(
            "unauthenticated",
            f"a token expires within the next 5 minutes. This one says {expires_ms}; the market's time is {now_ms}.",
        )
    return address


def prove_key(key: Key) -> str:
    """For a first `GetMarket`, before the market's id and time are known. It reads the key's identity and no more."""
    return issue_token(key, "", 0, "identity")


def proven_key(proof: str) -> str:
    return _verify(proof, "", "identity")[0]


@lru_cache(maxsize=16_384)
def _verify(token: str, market: str, purpose: str) -> tuple[str, int]:
    parts = _TOKEN.fullmatch(token)
    try:
        if parts and is_signed(parts[1], _statement(purpose, market, int(parts[2])), bytes.fromhex(parts[3])):
            return parts[1], int(parts[2])
    except Refused:
        pass
    raise Refused("unauthenticated", "the token is not ADDRESS.EXPIRES_MS.SIGNATURE, signed for this market.")
