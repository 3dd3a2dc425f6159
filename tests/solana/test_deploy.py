"""Deploying through the real loader, and refusing programs and vaults that cannot be trusted."""

import asyncio
import os
from collections import Counter

import pytest
from msgspec.structs import replace
from solders.account import Account
from solders.pubkey import Pubkey
from solders.system_program import transfer
from solders.sysvar import RENT
from spl.token.constants import TOKEN_2022_PROGRAM_ID

from piecework.solana import deploy as loader
from piecework.solana.accounts import VAULT_LAYOUT, Addresses, Terms, pubkey
from piecework.solana.chain import MAINNET_GENESIS, Chain
from piecework.solana.deploy import deploy_program, deploy_vault
from piecework.solana.errors import TransactionFailed, UnsafeVault, VaultError, VaultRefused
from piecework.solana.instructions import account
from piecework.solana.program import LOADER, code_address, program_bytes, verify_program
from piecework.solana.vault import Vault
from tests.solana.bare_vault import ALICE, BOB, PAYER, WITNESSES
from tests.solana.svm import SOL, pub
from tests.solana.vaults import install_program, new_vault


def vault_address(program, terms):
    return str(Addresses(program, terms).vault)


def terms_for(mint):
    return Terms(market=bytes(32), mint=mint.address, witnesses=(BOB.address,), threshold=1)


def overwrite(rpc, key, at, data):
    with rpc.svm() as svm:
        old = svm.get_account(key)
        svm.set_account(key, Account(old.lamports, old.data[:at] + data + old.data[at + len(data) :], old.owner))


async def test_a_deployed_program_works_and_its_deployer_cannot_touch_it(rpc, chain):
    mint = rpc.new_mint(decimals=9)
    rpc.fund(PAYER, mint, 10)
    program = await deploy_program(chain, PAYER)
    vault = await Vault.create(chain, program, terms_for(mint), PAYER)
    assert vault.address == vault_address(program, terms_for(mint))
    assert (await Vault.create(chain, program, terms_for(mint), PAYER)).address == vault.address
    assert await vault.deposit(PAYER, 10) == 10
    assert await chain.decimals(mint.address) == 9

    code, authority = account(code_address(pubkey(program)), changes=True), account(pub(PAYER), signs=True)
    with pytest.raises(TransactionFailed, match="Immutable"):
        await chain.send([loader._load(loader._SET_AUTHORITY, [code, authority, authority])], PAYER)


async def test_deploying_needs_exactly_what_it_says(rpc, chain):
    with pytest.raises(TransactionFailed, match="deploying needs") as failure:
        await deploy_program(chain, ALICE)
    needed = round(float(str(failure.value).split()[2]) * SOL)
    rpc.fund(PAYER)
    await chain.send([transfer({"from_pubkey": pub(PAYER), "to_pubkey": pub(ALICE), "lamports": needed})], PAYER)
    await verify_program(chain, await deploy_program(chain, ALICE))


async def test_a_failed_deployment_gives_the_rent_back(rpc, chain):
    rpc.fund(PAYER)
    rpc.shuts_out = lambda transaction: RENT in transaction.message.account_keys
    with pytest.raises(TransactionFailed, match="expired"):
        await deploy_program(chain, PAYER)
    assert 10 * SOL - rpc.lamports(pub(PAYER)) < 200_000


class Killed(BaseException):
    """Nothing catches it, so the code stops where it stands."""


async def deploy(rpc, terms, payer, said):
    """As the command does it: with a new connection and a new id for the market."""
    asked = replace(terms, market=os.urandom(32))
    async with Chain(rpc.url, poll_s=0.002) as chain, deploy_vault(chain, asked, payer, None, said.append) as vault:
        return vault


def locked_up(rpc, owner):
    """The sizes of the program's accounts that hold rent."""
    with rpc.svm() as svm:
        return Counter(len(one.data) for _, one in svm.get_program_accounts(owner) if one.lamports)


async def test_a_deployment_that_is_killed_after_every_transaction_goes_on_and_strands_nothing(rpc, monkeypatch):
    rpc.fund(PAYER)
    terms, said, broadcast, kills = terms_for(rpc.new_mint()), [], Chain._broadcast, 0
    before = locked_up(rpc, LOADER)

    async def dying(chain, transaction, **options):
        landed = len(rpc.cluster.outcomes)
        await broadcast(chain, transaction, **options)
        if len(rpc.cluster.outcomes) > landed:
            raise Killed

    monkeypatch.setattr(Chain, "_broadcast", dying)
    while True:
        try:
            vault = await deploy(rpc, terms, PAYER, said)
            break
        except Killed:
            kills += 1
    assert kills >= 16
    assert "run the same command again" in said[0]
    assert locked_up(rpc, pubkey(vault.program)) == {VAULT_LAYOUT.size: 1}
    assert locked_up(rpc, LOADER) - before == {36: 1, 45 + len(program_bytes()): 1}

    monkeypatch.setattr(Chain, "_broadcast", broadcast)
    second = await deploy(rpc, terms, PAYER, said)
    assert (second.program, second.address == vault.address) == (vault.program, False)


async def test_a_deployment_that_is_cancelled_gives_the_rent_back(rpc, chain):
    rpc.fund(PAYER)
    deploying = asyncio.create_task(deploy_program(chain, PAYER))
    while len(rpc.cluster.outcomes) < 3 and not deploying.done():
        await asyncio.sleep(0.001)
    deploying.cancel()
    await asyncio.wait([deploying])
    assert deploying.cancelled()
    assert 10 * SOL - rpc.lamports(pub(PAYER)) < 200_000


async def test_lamports_sent_ahead_do_not_block_a_deployment(rpc, chain):
    rpc.fund(PAYER)
    address = loader._Deployment(chain, PAYER, None)._address
    with rpc.svm() as svm:
        for key in address("buffer"), code_address(address("program0")), address("program1"):
            svm.airdrop(key, 10**6)
    assert await deploy_program(chain, PAYER) == str(address("program1"))


async def test_mainnet_is_refused_before_anything_is_sent(rpc, chain):
    mint = rpc.new_mint()
    rpc.fund(ALICE, mint, 10)
    vault = await new_vault(rpc, chain, mint, WITNESSES)
    rpc.cluster.genesis, sent = MAINNET_GENESIS, len(rpc.cluster.outcomes)
    for attempt in (
        deploy_program(chain, ALICE),
        Vault.create(chain, vault.program, terms_for(mint), ALICE),
        vault.deposit(ALICE, 1),
    ):
        with pytest.raises(UnsafeVault, match="mainnet"):
            await attempt
    assert len(rpc.cluster.outcomes) == sent


@pytest.mark.parametrize(
    ("at", "data", "message"),
    [(12, b"\1" + BOB.public, "upgrade authority"), (45 + 176, b"\1", "not the vault program")],
)
async def test_no_deposit_goes_to_a_program_that_differs_or_can_change(rpc, chain, at, data, message):
    mint = rpc.new_mint()
    rpc.fund(ALICE, mint, 10)
    vault = await new_vault(rpc, chain, mint, WITNESSES)
    overwrite(rpc, code_address(pubkey(vault.program)), at, data)
    for attempt in vault.deposit(ALICE, 1), Vault.open(chain, vault.address):
        with pytest.raises(UnsafeVault, match=message):
            await attempt
    assert rpc.tokens(ALICE, mint) == 10


async def test_only_the_whole_program_passes(rpc, chain):
    await verify_program(chain, install_program(rpc, program_bytes() + bytes(64)))
    for address in install_program(rpc, program_bytes() + b"\0\1"), ALICE.address, str(LOADER):
        with pytest.raises(UnsafeVault):
            await verify_program(chain, address)


@pytest.mark.parametrize(
    ("name", "at", "data", "message"),
    [
        ("reserve", 32, BOB.public, "somebody besides"),
        ("reserve", 72, b"\1\0\0\0" + BOB.public, "somebody besides"),
        ("reserve", 129, b"\1\0\0\0" + BOB.public, "somebody besides"),
        ("vault", 456, (2**40).to_bytes(8, "little"), "future"),
        ("vault", 464, (2**40).to_bytes(8, "little"), "future"),
        ("vault", 544, (2**40).to_bytes(8, "little"), "future"),
        ("vault", 544, b"\1" + bytes(7) + (2**40).to_bytes(8, "little"), "future"),
        ("vault", 560, b"\5", "holds 0 base units of the 5"),
    ],
)
async def test_no_deposit_goes_to_a_vault_that_earlier_code_has_rigged(rpc, chain, name, at, data, message):
    mint = rpc.new_mint()
    rpc.fund(ALICE, mint, 10)
    vault = await new_vault(rpc, chain, mint, WITNESSES)
    overwrite(rpc, getattr(Addresses(vault.program, vault.terms), name), at, data)
    with pytest.raises(UnsafeVault, match=message):
        await vault.deposit(ALICE, 1)


async def test_only_a_vault_at_its_own_address_opens(rpc, chain):
    vault, copy = await new_vault(rpc, chain, rpc.new_mint(), WITNESSES), Pubkey.new_unique()
    with rpc.svm() as svm:
        svm.set_account(copy, svm.get_account(pubkey(vault.address)))
    assert (await Vault.open(chain, vault.address)).terms == vault.terms
    for address, message in (str(copy), "forged"), (ALICE.address, "no final vault"), (vault.program, "no final vault"):
        with pytest.raises(UnsafeVault, match=message):
            await Vault.open(chain, address)


async def test_token_2022_is_refused_by_name(rpc, chain):
    mint = rpc.new_mint(program=TOKEN_2022_PROGRAM_ID)
    with pytest.raises(VaultRefused, match="Token-2022"):
        await new_vault(rpc, chain, mint, WITNESSES)
    with pytest.raises(VaultError, match="Token-2022"):
        await chain.decimals(mint.address)
