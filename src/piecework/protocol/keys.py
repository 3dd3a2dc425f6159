"""Ed25519 keys and their base58 addresses."""

import hmac
import os
from functools import lru_cache
from typing import Self

import base58
from nacl import bindings
from nacl.exceptions import CryptoError

from piecework.protocol.errors import Refused


class Key:
    """A signing key."""

    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self.public, self._secret = bindings.crypto_sign_seed_keypair(seed)
        self.address = base58.b58encode(self.public).decode()

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(32))

    def sign(self, message: bytes) -> bytes:
        return bindings.crypto_sign(message, self._secret)[: bindings.crypto_sign_BYTES]

    def derive(self, purpose: str) -> bytes:
        """A secret for `purpose` that only this key's holder can work out."""
        return hmac.digest(self.seed, purpose.encode(), "sha256")

    def __repr__(self) -> str:
        return f"Key({self.address})"


@lru_cache(maxsize=16_384)
def public_key(address: str) -> bytes:
    try:
        public = base58.b58decode(address)
    except ValueError:
        public = b""
    # The decoder forgives trailing space, which would give one key two wallets.
    if len(public) != 32 or base58.b58encode(public).decode() != address:
        raise Refused("invalid", f"{address!r} is not an address. `piecework keys` lists yours.")
    return public


def is_signed(address: str, message: bytes, signature: bytes) -> bool:
    if len(signature) != bindings.crypto_sign_BYTES:
        return False
    try:
        bindings.crypto_sign_open(signature + message, public_key(address))
    except CryptoError:
        return False
    return True


def short(address: str) -> str:
    return f"{address[:4]}…{address[-4:]}"
