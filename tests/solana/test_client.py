"""The vault's client, through the local RPC service."""

import asyncio
import math
import sys
from subprocess import PIPE

import msgspec
import pytest
from msgspec.structs import replace
from solders.account import Account
from solders.instruction import Instruction
from solders.pubkey import Pubkey
from solders.sysvar import CLOCK

from piecework.protocol.errors import Refused
from piecework.protocol.keys import Key
from piecework.solana.accounts import MAX_WITNESSES, Addresses, Receipt, pubkey
from piecework.solana.chain import Chain, read_clock
from piecework.solana.errors import ChainUnavailable, Reason, TransactionFailed, VaultError, VaultRefused
from piecework.solana.tree import MAX_DEPTH, Tree
from piecework.solana.vault import Proposal, Vault
from tests.solana.bare_vault import ALICE, BOB, CAROL, PAYER, WITNESSES, deep_proof, keys, tree_of
from tests.solana.cluster import BLOCKHASH_LIFE
from tests.solana.local_rpc import NO_FAULTS
from tests.solana.svm import SOL, pub
from tests.solana.vaults import new_vault, post_root

HOUR, WEEK = 3600, 7 * 24 * 3600
TREE = tree_of({ALICE: (100, 10, 50), CAROL: (0, 30, 10)})


@pytest.fixture
def mint(rpc):
    mint = rpc.new_mint()
    for key in ALICE, BOB:
        rpc.fund(key, mint, 1000)
    for key in PAYER, CAROL, *WITNESSES:
        rpc.fund(key)
    return mint


@pytest.fixture
async def vault(rpc, chain, mint):
    return await new_vault(rpc, chain, mint, WITNESSES)


async def refusal(attempt):
    with pytest.raises(VaultRefused) as caught:
        await attempt
    return caught.value.reason


async def test_from_deposit_to_escape(rpc, vault, mint):
    assert [await vault.deposit(ALICE, 60), await vault.deposit(ALICE, 60), await vault.deposit(BOB, 7)] == [60, 120, 7]
    assert await vault.receipts() == {ALICE.address: Receipt(ALICE.address, 120), BOB.address: Receipt(BOB.address, 7)}

    theft = tree_of({BOB: (0, 127, 0)}).root
    await post_root(vault, theft, PAYER, WITNESSES[:2])
    assert (await vault.state()).pending == theft
    await vault.veto(WITNESSES[2], theft)
    await post_root(vault, TREE.root, WITNESSES[0], WITNESSES[:2])
    carols = TREE.prove(CAROL.address)
    assert await refusal(vault.withdraw(CAROL, carols)) == Reason.BAD_PROOF
    rpc.advance(HOUR)
    assert (await vault.state()).root == TREE.root
    assert await refusal(vault.withdraw(PAYER, carols)) == Reason.BAD_PROOF
    assert [await vault.withdraw(CAROL, carols), await vault.withdraw(CAROL, carols)] == [30, 0]
    assert await vault.withdraw(BOB, TREE.prove(BOB.address)) == 0
    assert await refusal(vault.escape(CAROL, carols)) == Reason.NOT_FROZEN

    rpc.advance(WEEK)
    assert await refusal(vault.deposit(BOB, 1)) == Reason.FROZEN
    assert await refusal(vault.escape(BOB, carols)) == Reason.BAD_PROOF
    assert await refusal(vault.escape(CAROL, Tree().prove(CAROL.address))) == Reason.BAD_PROOF
    paid = [await vault.escape(key, TREE.prove(key.address)) for key in (ALICE, BOB, CAROL, ALICE)]
    assert paid == [80, 7, 10, 0]
    assert [await vault.token_balance(key.address) for key in (ALICE, BOB, CAROL, PAYER)] == [960, 1000, 40, 0]
    state = await vault.state()
    assert (state.frozen, state.reserves, state.deposited, state.paid) == (True, 0, 127, 127)


async def test_two_withdrawals_at_once_pay_once(rpc, vault, mint):
    await vault.deposit(ALICE, 100)
    await post_root(vault, TREE.root, PAYER, WITNESSES)
    rpc.advance(HOUR)
    with rpc.svm():
        destinations = [str(mint.open_side_account(pub(CAROL))) for _ in range(2)]
    paid = await asyncio.gather(*(vault.withdraw(CAROL, TREE.prove(CAROL.address), to=to) for to in destinations))
    assert sorted(paid) == [0, 30]
    assert [await vault.token_balance(CAROL.address, at=to) for to in destinations] == paid


async def test_the_largest_transactions_pass_a_node(rpc, chain, mint):
    witnesses, proof = keys("witness", MAX_WITNESSES), deep_proof(CAROL, (0, 30, 70), MAX_DEPTH)
    vault = await new_vault(rpc, chain, mint, witnesses, threshold=MAX_WITNESSES)
    await vault.deposit(ALICE, 100)
    await post_root(vault, proof.root, PAYER, witnesses)
    rpc.advance(HOUR + WEEK)
    assert [await vault.withdraw(CAROL, proof), await vault.escape(CAROL, proof)] == [30, 70]
    with pytest.raises(TransactionFailed, match="1233 bytes"):
        await chain.send([Instruction(pubkey(vault.program), bytes(1063), [])], PAYER)


async def test_a_witness_signs_from_afar_and_for_nothing_else(rpc, chain, vault):
    one, two, three = WITNESSES
    proposal = await vault.draft(TREE.root, PAYER.address, [one.address, two.address])
    remote = await Vault.open(chain, vault.address)
    received = msgspec.json.decode(msgspec.json.encode(proposal), type=Proposal)
    endorsements = {key.address: remote.endorse(received, key) for key in (one, two)}

    for changed, key in (proposal, three), (replace(proposal, payer=one.address), one):
        with pytest.raises(VaultError, match=key.address):
            remote.endorse(changed, key)
    with pytest.raises(VaultError, match="not a witness"):
        remote.endorse(replace(proposal, witnesses=(one.address, ALICE.address)), one)
    with pytest.raises(VaultError, match=f"{two.address} has not signed"):
        await vault.propose(proposal, PAYER, {one.address: endorsements[one.address]})
    with pytest.raises(VaultError, match="has not signed"):
        await vault.propose(replace(proposal, root=Tree().root), PAYER, endorsements)
    assert await refusal(post_root(vault, TREE.root, PAYER, [one, one])) == Reason.TOO_FEW_WITNESSES

    await vault.propose(proposal, PAYER, endorsements)
    await vault.veto(three, TREE.root)
    await vault.propose(proposal, PAYER, endorsements)
    assert (await vault.state()).pending is None


async def test_a_proposal_expires(rpc, vault):
    proposal = await vault.draft(TREE.root, PAYER.address, [key.address for key in WITNESSES])
    with rpc.svm():
        rpc.cluster.add_block(blocks=BLOCKHASH_LIFE + 1)
    with pytest.raises(TransactionFailed, match="expired"):
        await vault.propose(proposal, PAYER, {key.address: vault.endorse(proposal, key) for key in WITNESSES})


@pytest.mark.parametrize("survives", [True, False])
async def test_a_deposit_counts_only_once_it_is_final(rpc, vault, mint, survives):
    rpc.lag_s = math.inf
    depositing = asyncio.create_task(vault.deposit(ALICE, 5))
    while not (await vault.receipts(final=False) or depositing.done()):
        await asyncio.sleep(0.01)
    assert (await vault.state(final=False)).reserves == 5
    assert (await vault.receipts(), await vault.receipt(ALICE.address)) == ({}, Receipt(ALICE.address))
    assert ((await vault.state()).reserves, depositing.done()) == (0, False)

    if not survives:
        rpc.least_price = math.inf
        rpc.roll_back()
    rpc.lag_s = 0
    if survives:
        assert await depositing == (await vault.receipt(ALICE.address)).deposited == 5
        return
    with pytest.raises(TransactionFailed, match="expired"):
        await depositing
    assert (await vault.receipts(), rpc.tokens(ALICE, mint)) == ({}, 1000)


async def test_lost_replies_never_make_a_second_deposit(rpc, vault):
    rpc.replies_to_lose = ["sendTransaction"] * 2
    assert await vault.deposit(ALICE, 5) == 5
    rpc.faults, rpc.replies_to_lose = NO_FAULTS, ["sendTransaction"] * 1000
    async with Chain(rpc.url, poll_s=0.01, patience_s=0.1) as impatient:
        with pytest.raises(ChainUnavailable, match="may still land"):
            await (await Vault.open(impatient, vault.address)).deposit(ALICE, 5, after=5)
    assert await refusal(vault.deposit(ALICE, 5, after=5)) == Reason.STALE_DEPOSIT
    assert (await vault.state()).reserves == 10


async def test_a_failure_after_preflight_is_explained_too(rpc, vault):
    rpc.preflight = False
    assert await refusal(vault.veto(WITNESSES[0], TREE.root)) == Reason.NOT_PENDING


async def test_receipts_are_only_this_vaults_own(rpc, chain, vault):
    other = await Vault.create(chain, vault.program, replace(vault.terms, market=bytes(32)), PAYER)
    await vault.deposit(ALICE, 5)
    await other.deposit(BOB, 9)
    at = Addresses(vault.program, vault.terms)
    with rpc.svm() as svm:
        real = svm.get_account(at.receipt(pub(ALICE)))
        svm.set_account(Pubkey.new_unique(), Account(SOL, real.data[:40] + BOB.public + real.data[72:], real.owner))
        svm.airdrop(at.receipt(pub(BOB)), SOL)
    assert await vault.receipts() == {ALICE.address: Receipt(ALICE.address, 5)}
    assert await vault.receipt(BOB.address) == Receipt(BOB.address)


async def test_deposits_that_cannot_work_say_why(rpc, vault, mint):
    for amount in 0, -1, 2**64, 1.5, True:
        with pytest.raises(Refused, match="a deposit is 1 to"):
            await vault.deposit(ALICE, amount)
    for key, held in (ALICE, 1000), (CAROL, 0):
        with pytest.raises(Refused, match=rf"needs 1001 .* has {held}\."):
            await vault.deposit(key, 1001)
    assert await refusal(vault.deposit(ALICE, 1, source=str(mint.account_of(pub(BOB))))) == Reason.WRONG_OWNER
    for lamports in 0, 1_000_000:
        with rpc.svm() as svm:
            mint.give(pub(poor := Key.generate()), 5)
            svm.airdrop(pub(poor), lamports)
        with pytest.raises(TransactionFailed, match="too little SOL"):
            await vault.deposit(poor, 5)


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "not an object",
        {"jsonrpc": "2.0", "id": 0, "result": 5},
        {"jsonrpc": "2.0", "id": 0, "error": {"code": -32601, "message": "Method not found"}},
        {"jsonrpc": "2.0", "id": 0, "error": {"code": -32005, "message": "Node is unhealthy", "data": {}}},
        {"jsonrpc": "2.0", "id": 0, "error": {"code": -32005, "message": "Node is unhealthy"}},
        {"jsonrpc": "2.0", "id": 0, "error": {"code": -32002, "message": "Transaction simulation failed"}},
        {"jsonrpc": "2.0", "id": 0},
        {"jsonrpc": "2.0", "id": 0, "error": {"code": 429, "message": "Too many requests"}},
    ],
)
async def test_a_broken_node_is_named_without_its_api_key(rpc, reply):
    rpc.answer = lambda *_: reply
    async with Chain(f"{rpc.url}/?api-key=secret", poll_s=0.01) as chain:
        with pytest.raises(ChainUnavailable, match=r"127\.0\.0\.1") as caught:
            await chain.accounts(CLOCK)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["", "devnet", "ws://127.0.0.1", "http://", "http://127.0.0.1:port", "http://["])
def test_what_is_not_a_url_is_refused(url):
    with pytest.raises(VaultError, match="not a URL"):
        Chain(url)


async def test_another_process_sees_the_same_clock(rpc, chain):
    script = """import asyncio, sys
from solders.sysvar import CLOCK
from piecework.solana.chain import Chain, read_clock
async def main():
    async with Chain(sys.argv[1]) as chain:
        print(read_clock(*await chain.accounts(CLOCK)).s)
asyncio.run(main())"""
    before = read_clock(*await chain.accounts(CLOCK)).s
    rpc.advance(WEEK)
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, rpc.url, stdout=PIPE)
    seen = int((await process.communicate())[0])
    rpc.advance(0)
    assert before + WEEK <= seen <= read_clock(*await chain.accounts(CLOCK)).s
