"""Whole markets on a vault: the server, the witnesses and the commands that are killed are real processes."""

import asyncio
import json
import math
import shutil
import urllib.request

import pytest

from piecework import File, Refused, connect_async
from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import SubmitResult
from piecework.protocol.queries import GetBalance, GetFate, GetHead, ListJobs
from piecework.solana.errors import VaultRefused
from piecework.solana.tree import Balance, Tree
from tests.solana.deployment import DELAY_S, ESCAPE_S, TOKEN, WITNESSES, Deployment
from tests.solana.vaults import post_root
from tests.support.processes import eventually


def post(creator, reward, **options):
    return creator.send("create_job", queue="q", kind="k", reward=reward * TOKEN, **options)["job"]


def deliver(site, worker, job):
    worker.send("claim_job", job=job)
    result = pack("done")

    async def submit():
        async with connect_async(site.url, "bob") as market:
            await market.session.do(SubmitResult(job, digest(result)), result)

    asyncio.run(submit())


def state_of(market, job):
    return market.read(ListJobs(ids=(job,))).jobs[0].state


def open_queue(site):
    with site.connect("operator") as operator:
        terms = {"fee_bps": 1000, "dispute_bond_bps": 1000, "min_timeout_ms": 1}
        operator.send("create_queue", queue="q", arbiters=[operator.address], **terms)


def test_tokens_go_in_work_is_paid_slashed_and_disputed_and_exact_balances_come_out(site, rpc):
    market = Deployment(site, rpc, {"alice": 100, "bob": 50})
    market.deploy(with_program=True)
    market.start()

    # Alice's deposit is killed after it has landed and before it is final.
    rpc.lag_s = math.inf
    killed = market.start_vault("alice", "deposit", "80")
    eventually(lambda: market.state().deposited)
    killed.destroy()
    assert all(market.keys[name].address in killed.output for name in WITNESSES)
    assert "veto delay: 1h" in killed.output
    with site.connect("alice") as alice:
        assert alice.balance() == 0
    rpc.lag_s = 0
    assert market.vault("alice", "deposit", "80") == {"deposited": "80", "wallet": "80"}
    assert market.vault("bob", "deposit", "50") == {"deposited": "50", "wallet": "50"}

    # Neither the server nor a witness loses its place, or credits anything again.
    market.server.destroy()
    market.witnesses["w1"].destroy()
    market.start(["w1"])

    open_queue(site)
    with site.connect("alice") as alice, site.connect("bob") as bob, site.connect("operator") as operator:
        with pytest.raises(Refused, match="backed by a vault"):
            operator.send("mint", to=operator.address, amount=1)
        bob.send("register_worker", queue="q", stake=20 * TOKEN)
        paid, late, disputed = post(alice, 10), post(alice, 5, timeout_ms=1, max_retries=0), post(alice, 10)
        deliver(site, bob, paid)
        alice.send("approve_result", job=paid)
        bob.send("claim_job", job=late)
        eventually(lambda: state_of(alice, late) == "expired")
        deliver(site, bob, disputed)
        alice.send("dispute_result", job=disputed)
        operator.send("resolve_dispute", job=disputed, worker_wins=False)
        for job in paid, late, disputed:
            alice.send("close_job", job=job)
        bob.send("deregister_worker", queue="q")

        # Bob earned 9 after the fee, and was slashed 2 and 1.8. The node cranked, for 0.4 of the first.
        operator.send("withdraw", amount=1 * TOKEN)
        with site.connect("node") as cranker:
            cranker.send("withdraw", amount=400_000)
        waiting = market.start_vault("bob", "withdraw", "55.2")
        killed = market.start_vault("alice", "withdraw", "73.4")
        killed.wait_for("Waiting for a root")
        killed.destroy()
        waiting.wait_for("Waiting for a root")
    market.settle()
    assert waiting.wait() == 0, waiting.output
    assert market.vault("alice", "withdraw", "73.4")["collected"] == "73.4"
    audit = json.loads(market.command("alice", "audit", "--json")[0])
    assert (audit["supply"], audit["reserves"]["tokens"], audit["reserves"]["uncollected"]) == ("0", "1.4", "1.4")
    for name in "operator", "node", "alice":
        market.vault(name, "withdraw")

    held = {name: market.tokens(name) for name in ("alice", "bob", "operator", "node")}
    assert held == {"alice": 93_400_000, "bob": 55_200_000, "operator": 1_000_000, "node": 400_000}
    assert market.state().reserves == 0
    assert rpc.url not in market.server.output
    assert not any("vetoed" in witness.output for witness in market.witnesses.values())


def test_one_witness_stops_the_false_roots_of_the_operator_and_the_other_two_even_across_a_halt(site, rpc):
    market = Deployment(site, rpc, {"alice": 100})
    market.deploy()
    market.start(["w3"])
    market.deposit(alice=100)
    operator, honest = market.keys["operator"], market.witnesses["w3"]
    with site.connect("operator") as reader:
        head = reader.read(GetHead()).head
    eventually(lambda: market.report("w3")["position"] >= head.position)

    def post_theft(position):
        tree = Tree([Balance(operator.address, withdrawn=100 * TOKEN)], position=position, head=head.hash)
        market.on_chain(lambda vault: post_root(vault, tree.root, operator, [market.keys["w1"], market.keys["w2"]]))
        return tree

    theft = post_theft(head.position)
    rpc.halt(ESCAPE_S + DELAY_S)
    with pytest.raises(VaultRefused):
        market.on_chain(lambda vault: vault.withdraw(operator, theft.prove(operator.address)))
    rpc.advance(DELAY_S // 4)
    honest.wait_for("not what the log gives")

    # Then they take the server away, and claim an entry that the witness has never seen.
    market.server.destroy()
    theft = post_theft(head.position + 100)
    assert market.state().pending == theft.root
    rpc.halt(DELAY_S)
    market.pass_until_vetoed(theft.root)
    honest.wait_for("has not seen entry")

    rpc.advance(DELAY_S)
    with pytest.raises(VaultRefused):
        market.on_chain(lambda vault: vault.withdraw(operator, theft.prove(operator.address)))
    rpc.advance(ESCAPE_S)
    assert market.vault("alice", "escape", "--vault", market.address)["collected"] == "100"
    assert (market.tokens("alice"), market.tokens("operator"), market.state().reserves) == (100 * TOKEN, 0, 0)


def test_everyone_escapes_when_the_server_and_all_witnesses_are_lost(site, rpc, tmp_path):
    market = Deployment(site, rpc, {"alice": 200, "bob": 50, "carol": 7, "agent": 1, "successor": 3})
    market.deploy()
    market.start(["w1", "w2"])
    market.deposit(alice=200, bob=50)
    open_queue(site)
    with site.connect("alice") as alice, site.connect("bob") as bob:
        bob.send("register_worker", queue="q", stake=20 * TOKEN, max_active=9)
        states = ("open", "claimed", "submitted", "disputed", "completed", "cancelled")
        jobs = {state: post(alice, 10) for state in states} | {"expired": post(alice, 10, max_retries=0)}
        for state in "submitted", "disputed", "completed":
            deliver(site, bob, jobs[state])
        for state in "claimed", "expired":
            bob.send("claim_job", job=jobs[state])
        bob.send("fail_job", job=jobs["expired"])
        alice.send("dispute_result", job=jobs["disputed"])
        alice.send("approve_result", job=jobs["completed"])
        alice.send("cancel_job", job=jobs["cancelled"])
        task = alice.send("create_task", queue="q", kind="k", price=5 * TOKEN, bidding_ms=3_600_000)["task"]
        alice.send("open_bidding", task=task)
        bob.send("place_bid", task=task, price=4 * TOKEN)
        post(alice, 10, after=[jobs["submitted"]])
        schedule = {"queue": "q", "name": "yearly", "kind": "k", "cron": "0 0 1 1 *"}
        alice.send("create_schedule", reward=TOKEN, budget=12 * TOKEN, **schedule)
        (tmp_path / "clip").write_bytes(bytes(10**6))
        alice.post("k", File(tmp_path / "clip"), queue="q", reward=10)
        alice.send("grant", key=market.keys["agent"].address, can=["post"])
        with site.connect("agent") as agent:
            post(agent, 10)
        alice.send("withdraw", amount=30 * TOKEN)
        assert all(state_of(alice, job) == state for state, job in jobs.items())
    for words in ("deposit", "1"), ("withdraw", "1"), ("withdraw",):
        assert "a granted key cannot deposit, withdraw or escape" in market.refusal("agent", *words)
    assert "nothing from a granted key" in market.refusal("agent", "withdraw", "1", "--via", market.urls["w1"])

    # The operator withdraws a part of its fees, and then replaces its key.
    market.vault("operator", "withdraw", "0.25", "--no-wait")
    with site.connect("operator") as operator:
        operator.send("rotate_key", role="operator", key=market.keys["successor"].address)
    for words in ("deposit", "1"), ("withdraw", "0.1"):
        assert "was replaced" in market.refusal("operator", *words)
    assert market.vault("successor", "deposit", "3", "--trust", market.keys["w1"].address)["wallet"] == "3.75"
    market.settle()
    assert market.vault("operator", "withdraw")["collected"] == "0.25"

    # Bob keeps his proof, and somebody keeps the leaves. All else is lost, with what happened after the root.
    assert market.vault("bob", "status")["yours"]["escape_value"] == "68"
    leaves = tmp_path / "leaves.json"
    with urllib.request.urlopen(f"{market.urls['w2']}/v1/leaves/{market.state().root.digest.hex()}") as reply:
        leaves.write_bytes(reply.read())
    site.close()
    for folder in (site.home / "vaults" / market.address).glob("[sw]*"):
        shutil.rmtree(folder)
    market.on_chain(lambda vault: vault.deposit(market.keys["carol"], 7 * TOKEN))
    assert "not frozen" in market.refusal("bob", "escape")
    rpc.advance(ESCAPE_S + DELAY_S)

    assert market.vault("bob", "escape")["collected"] == "68"
    for name in "alice", "carol", "agent", "operator", "successor":
        market.vault(name, "escape", "--vault", market.address, "--leaves", leaves, home=tmp_path / "elsewhere")
    assert market.vault("bob", "escape")["collected"] == "0"

    # Bob has 9 for the completed job and 4.5 for each of the two in doubt, and the operator's keys have the fees.
    held = {name: market.tokens(name) / TOKEN for name in ("alice", "bob", "carol", "agent", "operator", "successor")}
    assert held == {"alice": 180, "bob": 68, "carol": 7, "agent": 1, "operator": 0.25, "successor": 4.75}
    assert market.state().reserves == 0


def test_a_relayed_withdrawal_outlasts_an_outage_and_an_idle_market_stays_open_until_its_witnesses_go(site, rpc):
    market = Deployment(site, rpc, {"alice": 100, "next-node": 0})
    market.deploy()
    market.start(["w1", "w2"])
    with site.connect("operator") as operator:
        operator.send("rotate_key", role="node", key=market.keys["next-node"].address)
    assert "does not answer" in market.refusal("alice", "deposit", "10")
    assert market.tokens("alice") == 100 * TOKEN
    market.vault("alice", "deposit", "10", "--trust", market.keys["w1"].address)
    market.settle()

    market.server.destroy()
    id = market.vault("alice", "withdraw", "4", "--via", market.urls["w1"])["transaction"]
    job = '{"op": "create_job", "queue": "default", "kind": "k", "reward": "1000000"}'
    market.vault("alice", "relay", market.urls["w2"], job, "--attach", '{"text": "hello"}')
    assert "--vault" in site.run("serve", "--port", 0, expect=2).stderr
    rpc.advance(DELAY_S)
    market.serve()
    with site.connect("alice") as alice:
        eventually(lambda: alice.read(GetFate(id)).status == "committed")
        eventually(lambda: alice.read(ListJobs()).jobs)
        assert alice.job(1).payload == {"text": "hello"}
        assert alice.read(GetBalance(alice.address)).account.withdrawn == 4 * TOKEN
    market.settle()
    assert market.vault("alice", "withdraw")["collected"] == "4"

    before = market.state()
    rpc.advance(ESCAPE_S // 2)
    assert market.pending().digest == before.root.digest
    market.witnesses["w2"].destroy()
    rpc.advance(ESCAPE_S // 2 + DELAY_S)
    assert not market.state().frozen

    rpc.advance(ESCAPE_S)
    market.server.wait_for("this market has ended")
    with site.connect("alice") as alice, pytest.raises(Refused, match="vault escape"):
        alice.send("create_job", queue="default", kind="k", reward=1)
    assert market.vault("alice", "escape")["token_account"] == "100"
