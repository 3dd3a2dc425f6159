"""The vault program's accounts: their layouts, as in vault/state.h, and their addresses."""

import math
import struct
from hashlib import sha256
from typing import Final, Self

from msgspec import Struct, structs
from solders.pubkey import Pubkey

from piecework.protocol.errors import Refused
from piecework.protocol.fields import Address, Amount, Hash
from piecework.protocol.keys import public_key
from piecework.solana.clock import Moment
from piecework.solana.tree import Balance, Root

MAX_WITNESSES: Final = 9
MIN_DELAYS_PER_ESCAPE: Final = 10
MAX_ESCAPE_S: Final = 365 * 24 * 3600

_TERMS = struct.Struct(f"<32s32sQQII{32 * MAX_WITNESSES}s")
VAULT_LAYOUT: Final = struct.Struct(f"<Q{_TERMS.size}s72sQQ72sQQQQQ")
# The first release's program stores no slots.
FIRST_VAULT_LAYOUT: Final = struct.Struct(f"<Q{_TERMS.size}s72sQ72sQQQQ")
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
        market, mint, veto_delay_s, escape_after_s, threshold, count, keys = _TERMS.unpack_from(data)
        return cls(
            market=market,
            mint=str(Pubkey(mint)),
            witnesses=tuple(str(Pubkey(key)) for (key,) in struct.iter_unpack("32s", keys[: 32 * count])),
            threshold=threshold,
            veto_delay_s=veto_delay_s,
            escape_after_s=escape_after_s,
        )


class VaultState(Struct, frozen=True, kw_only=True):
    """A vault at the chain's time `now_s` and `slot`. Times are Unix seconds, and amounts base units."""

    terms: Terms
    now_s: int
    slot: int
    root: Root
    root_since_s: int
    # None in a vault of the first release's program, which counts no slots.
    root_since_slot: int | None
    pending: Root | None
    pending_until_s: int | None
    pending_until_slot: int | None
    frozen: bool
    deposited: Amount
    paid: Amount
    reserves: Amount

    @property
    def now(self) -> Moment:
        return Moment.at(self.now_s, None if self.root_since_slot is None else self.slot)

    @property
    def root_since(self) -> Moment:
        return Moment.at(self.root_since_s, self.root_since_slot)

    @property
    def pending_until(self) -> Moment | None:
        return Moment.at(self.pending_until_s, self.pending_until_slot) if self.pending_until_s else None

    @property
    def freezes_at(self) -> Moment:
        """When the vault freezes, unless another root takes effect before."""
        return self.root_since.plus(self.terms.escape_after_s)

    def left_s(self, deadline: Moment) -> int:
        """About how long it is until `deadline`. After a halt it is less, since slots come faster than counted."""
        return max(math.ceil(-self.now.since(deadline)), 0)

    @classmethod
    def unpack(cls, data: bytes, *, now: Moment, reserves: int) -> Self:
        if len(data) == FIRST_VAULT_LAYOUT.size:
            _, terms, root, since_s, pending, until_s, *totals = FIRST_VAULT_LAYOUT.unpack(data)
            since_slot = until_slot = None
        else:
            _, terms, root, since_s, since_slot, pending, until_s, until_slot, *totals = VAULT_LAYOUT.unpack(data)
        deposited, paid, frozen = totals
        return cls(
            terms=Terms.unpack(terms),
            now_s=now.s,
            slot=now.slot,
            root=Root.unpack(root),
            root_since_s=since_s,
            root_since_slot=since_slot,
            pending=Root.unpack(pending) if until_s else None,
            pending_until_s=until_s or None,
            pending_until_slot=until_slot if until_s else None,
            frozen=bool(frozen),
            deposited=deposited,
            paid=paid,
            reserves=reserves,
        )._caught_up()

    def _caught_up(self) -> Self:
        """The account changes only when the program runs, so this applies the time since, as the program would."""
        state, until = self, self.pending_until
        none_pending = dict.fromkeys(("pending", "pending_until_s", "pending_until_slot"))
        if until and not until.has_reached(self.freezes_at):
            if not self.now.has_reached(until):
                return self
            since = {"root_since_s": self.pending_until_s, "root_since_slot": self.pending_until_slot}
            state = structs.replace(self, root=self.pending, **since, **none_pending)
        return structs.replace(state, frozen=True, **none_pending) if self.now.has_reached(state.freezes_at) else state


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
