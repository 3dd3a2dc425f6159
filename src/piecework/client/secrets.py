"""The secret that an account's keys share, so that each of them gives a keyed job the same key and the same hash."""

import hmac
from contextlib import suppress

from nacl.exceptions import CryptoError
from nacl.public import SealedBox
from nacl.signing import SigningKey, VerifyKey

from piecework.protocol.attachments import SALT_BYTES
from piecework.protocol.errors import Refused
from piecework.protocol.keys import Key, public_key
from piecework.protocol.records import KeyGrant


class AccountSecret:
    """The account's own key works it out, and seals it into each grant to post. It can sign nothing."""

    def __init__(self, key: Key, market: str, grant: KeyGrant | None) -> None:
        self._secret = key.derive(f"salts {market}")
        if grant is not None and grant.secret is not None:
            # A grant that another client made may hold anything. The key then keeps to a secret of its own.
            with suppress(CryptoError):
                self._secret = SealedBox(SigningKey(key.seed).to_curve25519_private_key()).decrypt(grant.secret)

    def salt_for(self, idempotency_key: str) -> bytes:
        return hmac.digest(self._secret, idempotency_key.encode(), "sha256")[:SALT_BYTES]

    def derive(self, purpose: str) -> bytes:
        # Workers see salts. No text has this first byte, so no idempotency key gives a part of the result as its salt.
        return hmac.digest(self._secret, b"\xff" + purpose.encode(), "sha256")

    def sealed_for(self, key: str) -> bytes:
        try:
            return bytes(SealedBox(VerifyKey(public_key(key)).to_curve25519_public_key()).encrypt(self._secret))
        except CryptoError:
            raise Refused("invalid", f"{key} is the address of no key. `piecework keys` lists yours.") from None
