"""The vault program's accounts: their layouts, as in vault/state.h, and their addresses."""

import struct
from hashlib import sha256
from typing import Final, Self

from msgspec import Struct, structs
from solders.pubkey import Pubkey

from piecework.protocol.errors import Refused
from piecework.protocol.fields import Address, Amount, Hash
from piecework.protocol.keys import public_key
from piecework.solana.tree import Balance, Root

MAX_WITNESSES: Final = 9
MIN_DELAYS_PER_ESCAPE: Final = 10
MAX_ESCAPE_S: Final = 365 * 24 * 3600

_TERMS = struct.Struct(f"<32s32sQQII{32 * MAX_WITNESSES}s")
VAULT_LAYOUT: Final = struct.Struct(f"<Q{_TERMS.size}s72sQ72sQQQQ")
RECEIPT_LAYOUT: Final = struct.Struct("<Q32s32sQQ")
VAULT_KIND: Final = (1).to_bytes(8, "little")
RECEIPT_KIND: Final = (2).to_bytes(8, "little")


def pubkey(address: str) -> Pubkey:
    return Pubkey(public_key(address))


class Terms(Struct, frozen=True, kw_only=True):
    """What is fixed for good when a vault is made. The order in which the witnesses are given does not matter."""

    market: Hash
    mint: Address
    witnesses: tuple[Address, ...]
    threshold: int
    veto_delay_s: int = 3600
    escape_after_s: int = 7 * 24 * 3600

    def __post_init__(self) -> None:
        structs.force_setattr(self, "witnesses", tuple(sorted(self.witnesses, key=public_key)))
        public_key(self.mint)
        count, shortest_escape_s = len(self.witnesses), MIN_DELAYS_PER_ESCAPE * self.veto_delay_s
        if len(self.market) != 32:
            raise Refused("invalid", f"a market's id is 32 bytes, not {len(self.market)}.")
        if not 1 <= count <= MAX_WITNESSES:
            raise Refused("invalid", f"a vault has 1 to {MAX_WITNESSES} witnesses, not {count}.")
        if len(set(self.witnesses)) < count:
            raise Refused("invalid", "a witness is named twice. Each needs a key of its own.")
        if not 1 <= self.threshold <= count:
            raise Refused("invalid", f"the threshold is 1 to the {count} witnesses, not {self.threshold}.")
        if self.veto_delay_s < 1:
            raise Refused("invalid", f"the veto delay is at least 1 s, not {self.veto_delay_s} s.")
        if not shortest_escape_s <= self.escape_after_s <= MAX_ESCAPE_S:
            raise Refused(
                "invalid",
                f"the escape time is from {MIN_DELAYS_PER_ESCAPE} veto delays ({shortest_escape_s} s) to 365 days, "
                f"not {self.escape_after_s} s.",
            )

    def pack(self) -> bytes:
        numbers = self.veto_delay_s, self.escape_after_s, self.threshold, len(self.witnesses)
        return _TERMS.pack(self.market, public_key(self.mint), *numbers, b"".join(map(public_key, self.witnesses)))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        market, mint, veto_delay_s, escape_after_s, threshold, count, keys = _TERMS.unpack(data)
        return cls(
            market=market,
            mint=str(Pubkey(mint)),
            witnesses=tuple(str(Pubkey(key)) for (key,) in struct.iter_unpack("32s", keys[: 32 * count])),
            threshold=threshold,
            veto_delay_s=veto_delay_s,
            escape_after_s=escape_after_s,
        )


class VaultState(Struct, frozen=True, kw_only=True):
    """A vault at the chain's time `now_s`. Times are Unix seconds, and amounts base units."""

    terms: Terms
    now_s: int
    root: Root
    root_since_s: int
    pending: Root | None
    pending_until_s: int | None
    frozen: bool
    deposited: Amount
    paid: Amount
    reserves: Amount

    @property
    def freezes_at_s(self) -> int:
        """When the vault freezes, unless another root takes effect before."""
        return self.root_since_s + self.terms.escape_after_s

    @classmethod
    def unpack(cls, data: bytes, *, now_s: int, reserves: int) -> Self:
        """The account changes only when the program runs, so this applies the time since, as the program would."""
        _, packed_terms, root, since_s, pending, until_s, deposited, paid, frozen = VAULT_LAYOUT.unpack(data)
        terms = Terms.unpack(packed_terms)
        if 0 < until_s <= now_s and until_s < since_s + terms.escape_after_s:
            root, since_s, until_s = pending, until_s, 0
        if now_s >= since_s + terms.escape_after_s:
            frozen, until_s = True, 0
        return cls(
            terms=terms,
            now_s=now_s,
            root=Root.unpack(root),
            root_since_s=since_s,
            pending=Root.unpack(pending) if until_s else None,
            pending_until_s=until_s or None,
            frozen=bool(frozen),
            deposited=deposited,
            paid=paid,
            reserves=reserves,
        )


class Receipt(Struct, frozen=True):
    """The totals that one holder has put into a vault and had out of it."""

    owner: Address
    deposited: Amount = 0
    paid: Amount = 0

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        _, _, owner, deposited, paid = RECEIPT_LAYOUT.unpack(data)
        return cls(str(Pubkey(owner)), deposited, paid)

    def withdrawable(self, balance: Balance) -> int:
        """What `withdraw` would pay, if `balance` is the holder's under the root in effect."""
        return max(balance.withdrawn - self.paid, 0)

    def escapable(self, balance: Balance) -> int:
        """The same for `escape`, once the vault is frozen."""
        uncredited = max(self.deposited - balance.credited, 0)
        return max(balance.withdrawn + balance.exit_value + uncredited - self.paid, 0)


class Addresses:
    """Where the vault with these terms lives under this program. Known before the vault exists."""

    def __init__(self, program: str, terms: Terms) -> None:
        self.program = pubkey(program)
        self.mint = pubkey(terms.mint)
        self.vault = self._derive(b"vault", sha256(terms.pack()).digest())
        self.reserve = self._derive(b"reserve", bytes(self.vault))

    def receipt(self, owner: Pubkey) -> Pubkey:
        return self._derive(b"receipt", bytes(self.vault), bytes(owner))

    def _derive(self, *seeds: bytes) -> Pubkey:
        return Pubkey.find_program_address(seeds, self.program)[0]
