"""The client against each way in which real RPC nodes and a real cluster fall short."""

import asyncio
import math
import time

import pytest
from solders.sysvar import CLOCK

from piecework.solana.chain import Chain, read_clock
from piecework.solana.errors import ChainUnavailable, TransactionExpired, VaultError
from piecework.solana.transactions import VETO_FEES
from piecework.solana.vault import Vault
from tests.solana.bare_vault import ALICE, PAYER, WITNESSES, tree_of
from tests.solana.local_rpc import NO_FAULTS, Faults, HttpError, LocalRpc
from tests.solana.svm import held, pub
from tests.solana.vaults import new_vault, post_root

HOUR = 3600
TREE = tree_of({ALICE: (100, 40, 60)})


@pytest.fixture
def mint(rpc):
    mint = rpc.new_mint()
    for key in ALICE, PAYER, *WITNESSES:
        rpc.fund(key, mint, 1000)
    return mint


@pytest.fixture
async def vault(rpc, chain, mint):
    return await new_vault(rpc, chain, mint, WITNESSES)


async def slot_of(chain):
    return read_clock(*await chain.accounts(CLOCK)).slot


async def test_the_default_service_has_every_fault_and_no_read_goes_back(rpc, chain):
    slots = []
    while not all(rpc.counts[fault] for fault in ("lag", "limited", "failure", "over the limit")):
        slots.append(max(await asyncio.gather(*(slot_of(chain) for _ in range(20)))))
        assert await slot_of(chain) >= slots[-1]
    assert slots == sorted(slots)


async def test_a_node_is_not_asked_before_the_time_that_it_names(rpc, chain):
    asked, answer = [], rpc.answer

    def limited_once(request, _):
        asked.append(time.monotonic())
        if len(asked) == 1:
            raise HttpError(429, 0.3)
        return answer(request, "/truthful")

    rpc.answer = limited_once
    assert await chain.genesis() == rpc.cluster.genesis
    assert asked[1] - asked[0] >= 0.3


async def test_a_stale_reply_is_noticed_even_if_the_node_ignores_the_slot_that_it_is_given(rpc):
    rpc.faults, answer = NO_FAULTS, rpc.answer
    async with Chain(rpc.url, poll_s=0.01, patience_s=0.05) as chain:
        cached = answer({"id": 1, "method": "getMultipleAccounts", "params": [[str(CLOCK)]]})
        rpc.advance(HOUR)
        await slot_of(chain)
        rpc.answer = lambda *_: cached
        with pytest.raises(ChainUnavailable, match="slots behind"):
            await slot_of(chain)


async def test_nodes_that_are_stuck_down_or_on_another_cluster_are_passed_over(rpc, vault, caplog):
    with LocalRpc() as elsewhere, LocalRpc() as down:
        elsewhere.faults, down.answer = NO_FAULTS, lambda *_: None
        elsewhere.advance(100 * HOUR)
        rpc.stick("/stuck")
        urls = [rpc.truthful_url, f"{rpc.url}/stuck", elsewhere.url, down.url]
        async with Chain(",".join(urls), poll_s=0.01) as chain:
            vault = await Vault.open(chain, vault.address)
            assert [await vault.deposit(ALICE, 5), await vault.deposit(ALICE, 5)] == [5, 10]
            assert {(await vault.state()).reserves for _ in range(8)} == {10}
    assert "is on another cluster" in caplog.text


async def test_a_lagging_node_does_not_make_a_deposit_that_landed_pass_for_one_that_expired(rpc, vault):
    rpc.faults, answer, stale_replies = NO_FAULTS, rpc.answer, 12
    rpc.stick("/behind")

    def statuses_from_behind(request, path):
        nonlocal stale_replies
        if request["method"] == "getSignatureStatuses" and stale_replies:
            if stale_replies == 12:
                rpc.advance(80)
            stale_replies, path = stale_replies - 1, "/behind"
        return answer(request, path)

    rpc.answer = statuses_from_behind
    assert await vault.deposit(ALICE, 5) == (await vault.state()).reserves == 5
    assert not stale_replies


async def test_a_deposit_that_the_nodes_have_forgotten_is_reported_and_made_once(rpc, vault):
    rpc.faults, answer = NO_FAULTS, rpc.answer

    def asleep_after_sending(request, path):
        reply = answer(request, path)
        if request["method"] == "sendTransaction":
            rpc.advance(HOUR)
        return reply

    rpc.answer = asleep_after_sending
    assert await vault.deposit(ALICE, 5) == (await vault.state()).reserves == 5


async def test_a_dropped_transaction_is_sent_again_before_it_expires(rpc, vault):
    rpc.faults, before = Faults(dropped=1), rpc.counts.copy()
    depositing = asyncio.create_task(vault.deposit(ALICE, 5))
    while rpc.counts["drop"] < before["drop"] + 2:
        await asyncio.sleep(0.01)
    rpc.faults, signed = NO_FAULTS, rpc.counts["getLatestBlockhash"]
    assert await depositing == 5
    assert rpc.counts["getLatestBlockhash"] == signed


async def test_a_halt_ends_the_wait_and_says_that_the_transaction_may_still_land(rpc, vault):
    rpc.faults = NO_FAULTS
    rpc.cluster.halt(math.inf, 0)
    async with Chain(rpc.url, poll_s=0.01, patience_s=0.1) as chain:
        with pytest.raises(ChainUnavailable, match=r"has halted.*may still land"):
            await (await Vault.open(chain, vault.address)).deposit(ALICE, 5)


async def test_a_veto_outbids_a_busy_chain_within_its_compute_limit(rpc, vault):
    await post_root(vault, TREE.root, PAYER, WITNESSES)
    rpc.least_price = VETO_FEES[-1].lamports * 10**6 // VETO_FEES[-1].compute_units
    before = rpc.lamports(pub(WITNESSES[0]))
    with pytest.raises(TransactionExpired):
        await vault.veto(WITNESSES[0], TREE.root, VETO_FEES[:1])
    await vault.veto(WITNESSES[0], TREE.root)
    assert (await vault.state(final=False)).pending is None
    assert before - rpc.lamports(pub(WITNESSES[0])) == 505_000


async def test_a_deposit_outbids_a_busy_chain(rpc, vault):
    rpc.least_price = 1
    assert await vault.deposit(ALICE, 5) == (await vault.state()).reserves == 5


async def test_a_holder_whose_token_account_is_frozen_is_told_the_way_out(rpc, vault, mint):
    await vault.deposit(ALICE, 100)
    await post_root(vault, TREE.root, PAYER, WITNESSES)
    rpc.advance(HOUR)
    with rpc.svm():
        mint.freeze(mint.account_of(pub(ALICE)))
        side_account = mint.open_side_account(pub(ALICE))
    proof = TREE.prove(ALICE.address)
    with pytest.raises(VaultError, match=r"issuer has frozen.*--to"):
        await vault.withdraw(ALICE, proof)
    with pytest.raises(VaultError, match="is not an account of"):
        await vault.withdraw(ALICE, proof, to=str(mint.account_of(pub(PAYER))))
    assert await vault.withdraw(ALICE, proof, to=str(side_account)) == 40
    rpc.advance(7 * 24 * HOUR)
    assert await vault.escape(ALICE, proof, to=str(side_account)) == 60
    with rpc.svm() as svm:
        assert held(svm, side_account) == 100
