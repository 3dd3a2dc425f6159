"""How a market and its vault belong together."""

from collections.abc import Iterator

from piecework.engine.founding import Founding
from piecework.engine.reserves import Reserves
from piecework.local.home import ensure_key, load_key
from piecework.protocol.instructions import CreateQueue, SetAccess
from piecework.protocol.keys import Key
from piecework.protocol.records import Account, Genesis
from piecework.protocol.units import Token
from piecework.rules.exits import exit_values
from piecework.rules.market import Market
from piecework.solana.accounts import Terms, VaultState
from piecework.solana.chain import Chain
from piecework.solana.errors import UnsafeVault, VaultError
from piecework.solana.tree import Balance
from piecework.solana.vault import Vault


async def founding(vault: Vault, operator: Key, node: Key, symbol: str) -> Founding:
    """A new market on `vault`, with the queue `default`, and the witnesses as members so that they can read the log."""
    await vault.verify()
    state = await vault.state(final=False)
    # Deposits are no sign of an earlier market: anybody can make one, and the bridge credits it.
    if state.paid or state.root.position or state.pending or state.frozen:
        raise VaultError(
            f"the vault {vault.address} has been used or is frozen, and this database has no market. "
            "Give the --db of its market, or deploy another vault."
        )
    if node.address in vault.terms.witnesses:
        raise VaultError(f"the node's key {node.address} is a witness. Give the node a key of its own.")
    members = [SetAccess("default", witness, True) for witness in vault.terms.witnesses]
    token = Token(symbol, await vault.chain.decimals(vault.terms.mint))
    instructions = [CreateQueue("default", (operator.address,)), *members]
    return Founding(operator, node, instructions, token, vault.address, vault.terms.market.hex())


async def read_founding(chain: Chain, address: str, node_key: str | None, symbol: str) -> Founding:
    """`founding` with this home's keys, which are made if need be. It closes `chain`."""
    async with chain:
        vault = await Vault.open(chain, address)
        node = load_key(node_key) if node_key else ensure_key("node")
        return await founding(vault, ensure_key("operator"), node, symbol)


async def require_backs(vault: Vault, genesis: Genesis) -> None:
    """Raise unless the vault and the market name each other, and count in the same units."""
    if genesis.vault != vault.address or genesis.id != vault.terms.market.hex():
        raise UnsafeVault(f"the vault {vault.address} is not this market's. Check the URL and the cluster.")
    if (decimals := await vault.chain.decimals(vault.terms.mint)) != genesis.token.decimals:
        raise UnsafeVault(f"the market counts in {genesis.token.decimals} decimals, and its token has {decimals}.")


def balances(market: Market) -> Iterator[Balance]:
    """A leaf for every key that has ever had anything."""
    values = exit_values(market)
    for address in market.genesis.operator, market.genesis.node:
        # The vault pays keys, and one that was replaced may be in a thief's hands.
        if (key := market.key_of(address)) != address:
            values[key], values[address] = values.get(key, 0) + values[address], 0
    for key, value in values.items():
        account = market.accounts.get(key) or Account(key)
        if value or account.credited or account.withdrawn:
            yield Balance(key, account.credited, account.withdrawn, value)


def reserves(market: Market, state: VaultState, read_ms: int) -> Reserves:
    totals = {"tokens": state.reserves, "deposited": state.deposited, "paid": state.paid}
    return Reserves.of(market, frozen=state.frozen, read_ms=read_ms, **totals)


async def read_reserves(chain: Chain, market: Market) -> Reserves:
    """What the market's vault holds now. It closes `chain`."""
    async with chain:
        vault = await Vault.open(chain, str(market.genesis.vault))
        await require_backs(vault, market.genesis)
        state = await chain.look_until(lambda state: state.deposited >= market.totals.credited, vault.state)
        return reserves(market, state, state.now_s * 1000)


# Marks expire, because otherwise a server could post the same root for ever and pay nobody. The limits to offer, sign
# and land a mark each double the one before, so that no witness vetoes as too old what an honest server sent in time.


def offer_within_s(terms: Terms) -> float:
    """How long the server offers one mark to the witnesses before it makes another."""
    return terms.veto_delay_s / 8


def sign_within_s(terms: Terms) -> float:
    return terms.veto_delay_s / 4


def land_within_s(terms: Terms) -> float:
    return terms.veto_delay_s / 2


def veto_after_s(terms: Terms) -> float:
    """How long a witness waits to veto. A root can be proposed again at once, so this bounds what vetoes cost it."""
    return terms.veto_delay_s / 4
