"""A holder's way to a verified vault, with or without the market's server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Final

from msgspec import Struct

from piecework.client.connection import Connection
from piecework.local.home import home
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.instructions import Instruction
from piecework.protocol.keys import Key, short
from piecework.protocol.limits import SECOND
from piecework.protocol.replies import Identity
from piecework.protocol.transactions import sign
from piecework.protocol.units import Token, show_duration
from piecework.solana.accounts import VaultState
from piecework.solana.backing import require_backs
from piecework.solana.chain import Chain
from piecework.solana.errors import VaultError
from piecework.solana.files import read_record, vault_folder, write_record
from piecework.solana.holder import Holder
from piecework.solana.peers import PeerError, Peers
from piecework.solana.proofs import Proofs
from piecework.solana.vault import Vault

_PATIENCE_S: Final = 10
# A witness that has just started, or just seen a new root, needs a few rounds to be sure.
_ROUNDS_FOR_WITNESSES: Final = 5

# For each witness, why it does not vouch for the vault, or None if it does.
Doubts = dict[str, str | None]


class _Remembered(Struct):
    """What a holder needs once the server is gone."""

    servers: list[str]
    witnesses: list[str]
    symbol: str


@dataclass(frozen=True)
class VaultSession:
    """All that one key needs to look at a vault and to move its tokens. Get one from `open_session`."""

    vault: Vault
    key: Key
    token: Token
    peers: Peers
    witness_urls: list[str]
    proofs: Proofs
    holder: Holder
    # Why the key has no money of its own in the market, if the server says that it was granted or replaced.
    key_problem: str | None

    def require_own_key(self) -> None:
        """This takes the server's word, so it must never stand between a key and what the vault owes it."""
        if self.key_problem is not None:
            raise Refused("not_allowed", self.key_problem)

    async def doubts(self, state: VaultState) -> Doubts:
        recent_s = state.now_s - state.terms.veto_delay_s / 2
        doubts: Doubts = dict.fromkeys(state.terms.witnesses, "it does not answer.")
        for witness, report in (await self.peers.reports(self.witness_urls, self.vault)).items():
            doubts[witness] = report.alarm or (None if report.now_s >= recent_s else "its word is out of date.")
        return doubts

    async def ask_to_vouch(self, trusted: Sequence[str], poll_s: float) -> tuple[bool, Doubts]:
        """Whether every `trusted` witness, or all if none is named, vouches for a deposit, and what each says."""
        for rounds_left in reversed(range(_ROUNDS_FOR_WITNESSES)):
            state = await self.vault.state(final=False)
            if state.frozen:
                raise VaultError("the vault is frozen for good, and takes no deposit.")
            doubts = await self.doubts(state)
            if (vouched := not any(doubts[witness] for witness in trusted or doubts)) or not rounds_left:
                break
            await asyncio.sleep(max(poll_s, 0.5))
        return vouched, doubts

    async def holdings(self, state: VaultState) -> dict[str, int | None]:
        """This key's amounts. Those that need its proof are None if that cannot be found."""
        receipt = await self.vault.receipt(self.key.address, final=False)
        try:
            balance = (await self.proofs.under(state.root)).balance
        except PieceworkError:
            balance = None
        return {
            "token_account": await self.vault.token_balance(self.key.address, final=False),
            "deposits": receipt.deposited,
            "payouts": receipt.paid,
            "collectable": receipt.withdrawable(balance) if balance else None,
            "escape_value": receipt.escapable(balance) if balance else None,
        }

    async def relay(self, witness: str, instruction: Instruction, attachments: list[bytes]) -> str:
        """Hand a witness a transaction with no expiry. Returns its id."""
        envelope = sign(self.key, self.vault.terms.market.hex(), None, [instruction])
        envelope.attachments = attachments
        return (await self.peers.relay(witness, envelope)).id

    async def escape(self, to: str | None) -> int:
        """Collect all that the frozen vault owes this key, and return that amount."""
        state = await self.vault.state(final=False)
        if not state.frozen:
            left = show_duration(state.left_s(state.freezes_at) * SECOND)
            raise VaultError(
                f"the vault is not frozen. It freezes in {left} unless a root takes effect. "
                "Until then: piecework vault withdraw"
            )
        return await self.vault.escape(self.key, await self.proofs.under(state.root), to=to)


@asynccontextmanager
async def open_session(
    chain: Chain,
    key: Key,
    servers: list[str],
    address: str | None,
    leaves: Sequence[str],
    poll_s: float,
    say: Callable[[str], None],
    needs_server: bool,
) -> AsyncIterator[VaultSession]:
    """Without an `address`, the vault is the one that the server names, or named when it last answered."""
    async with AsyncExitStack() as stack:
        peers = await stack.enter_async_context(Peers())
        connection: Connection | None = None
        try:
            reached = await Connection.open(",".join(servers), key, patience_s=_PATIENCE_S)
            stack.push_async_callback(reached.close)
            if not (named := address or reached.genesis.vault):
                raise PieceworkError("this market runs on the operator's credit, and has no vault.")
            vault = await Vault.open(chain, named)
            await require_backs(vault, reached.genesis)
            connection = reached
        except PieceworkError as error:
            if needs_server:
                raise
            vault = await Vault.open(chain, address or _remembered_vault(servers, error))
            say(f"Going on without the server: {error}")

        path = vault_folder(vault.address) / "market.json"
        known = read_record(path, _Remembered) or _Remembered([], [], "TOKEN")
        if connection is not None:
            known.servers, known.symbol = servers, connection.genesis.token.symbol
            for server in servers:
                with suppress(PeerError):
                    # A server that turns hostile must not be able to make a holder forget the witnesses.
                    known.witnesses = list(dict.fromkeys(await peers.witnesses(server) + known.witnesses))[:64]
                    break
            write_record(path, known)
        token = Token(known.symbol, await chain.decimals(vault.terms.mint))
        proofs = Proofs(vault, key.address, peers, [*leaves, *known.witnesses, *servers])
        # The server tells a replaced key nothing, but the vault still pays it what it withdrew before.
        readable = None if connection is None or connection.identity.ended else connection
        holder = Holder(vault, key, token, readable, proofs, poll_s, say)
        key_problem = _key_problem(connection.identity) if connection else None
        yield VaultSession(vault, key, token, peers, known.witnesses, proofs, holder, key_problem)


def _key_problem(identity: Identity) -> str | None:
    if identity.grant is None:
        return identity.ended
    owner = identity.name or identity.account
    return (
        f"key {short(identity.key)} was granted by {owner}, and a granted key cannot deposit, withdraw or escape. "
        f"Give {owner}'s own key with --key."
    )


def _remembered_vault(servers: list[str], failure: PieceworkError) -> str:
    found = ((path.parent.name, read_record(path, _Remembered)) for path in home().glob("vaults/*/market.json"))
    vaults = [address for address, known in found if known and set(known.servers) & set(servers)]
    if len(vaults) != 1:
        used = f" You have used: {', '.join(vaults)}" if vaults else ""
        raise PieceworkError(f"{failure}\nTo go on without the server, name the vault with --vault.{used}")
    return vaults[0]
