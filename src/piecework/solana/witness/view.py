"""What a witness last read of the vault, and whether that can be up to date."""

import asyncio
import math
import time
from typing import Final

from piecework.protocol.limits import SECOND
from piecework.protocol.units import show_duration
from piecework.solana.accounts import VaultState
from piecework.solana.clock import Moment
from piecework.solana.errors import ChainUnavailable
from piecework.solana.vault import Vault

_LONGEST_STANDSTILL_S: Final = 60


def clocks_ms(state: VaultState) -> tuple[int, int]:
    """The chain's clock stands still in a halt or on a stuck node, so a witness goes by this machine's as well."""
    return state.now_s * SECOND, time.time_ns() // 1_000_000


class View:
    """Shares each read for `max_age_s`, so that no stranger's requests can use up the RPC node's rate limit."""

    def __init__(self, vault: Vault, max_age_s: float) -> None:
        self._vault = vault
        self._max_age_s = max_age_s
        self._locks = {final: asyncio.Lock() for final in (True, False)}
        self._read: dict[bool, tuple[float, VaultState]] = {}
        self._highest_slot, self._moved_at = 0, math.inf

    @property
    def latest(self) -> VaultState | None:
        return self._read[False][1] if False in self._read else None

    async def state(self, *, final: bool = True) -> VaultState:
        async with self._locks[final]:
            if final not in self._read or time.monotonic() - self._read[final][0] >= self._max_age_s:
                state = await self._vault.state(final=final)
                self._read[final] = time.monotonic(), state
                if state.slot > self._highest_slot:
                    self._highest_slot, self._moved_at = state.slot, time.monotonic()
            return self._read[final][1]

    def forget(self) -> None:
        """The next reads go to the chain."""
        self._read = {final: (-math.inf, state) for final, (_, state) in self._read.items()}

    async def stamp(self) -> Moment:
        """The moment to note for what happens now. By a stale clock alone, it would later seem to be old."""
        state = await self.state(final=False)
        return Moment(max(clocks_ms(state)) // SECOND, state.now.slot)

    def require_current(self) -> None:
        """Raise if a root could be pending that this witness cannot see."""
        if (state := self.latest) is None:
            raise ChainUnavailable("it has not read the vault yet.")
        chain_ms, own_ms = clocks_ms(state)
        still_s = time.monotonic() - self._moved_at
        if still_s >= _LONGEST_STANDSTILL_S:
            sign = "its RPC nodes have shown no new slot for over a minute"
        elif own_ms - chain_ms > (most_ms := state.terms.veto_delay_s * SECOND // 4):
            sign = f"the chain's clock is over {show_duration(most_ms)} behind this machine's"
        else:
            return
        raise ChainUnavailable(f"{sign}. Unless the cluster has halted, add another node to --rpc.")
