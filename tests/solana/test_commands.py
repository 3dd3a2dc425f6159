"""What the vault's commands refuse. They run in this process, against a real server."""

import sys

import pytest
from solders.pubkey import Pubkey
from spl.token.constants import TOKEN_2022_PROGRAM_ID

from piecework.cli.app import run
from piecework.solana.accounts import pubkey
from piecework.solana.chain import MAINNET_GENESIS
from piecework.solana.program import code_address
from piecework.solana.tree import Tree
from tests.solana.deployment import TOKEN, WITNESSES, Deployment
from tests.solana.vaults import post_root


@pytest.fixture
def market(site, rpc):
    return Deployment(site, rpc, {"alice": 100})


@pytest.fixture
def refusal(market, capsys, monkeypatch):
    monkeypatch.setenv("PIECEWORK_URL", market.site.url)
    monkeypatch.setenv("PIECEWORK_RPC", market.rpc.url)
    monkeypatch.setenv("PIECEWORK_RPC_POLL", "20ms")
    monkeypatch.setenv("PIECEWORK_KEY", "alice")

    def refusal(*arguments):
        assert run(list(arguments)) in (1, 2)
        return capsys.readouterr().err

    return refusal


def test_deploy_refuses_mainnet_and_unsafe_terms_before_it_spends_anything(market, rpc, refusal):
    one, two = (market.keys[name].address for name in WITNESSES[:2])
    deploy = ("vault", "deploy", "--witness", one)
    usual = (*deploy, "--mint", market.mint.address)
    assert "at least 10m" in refusal(*usual, "--veto-delay", "1m")
    assert "10 veto delays" in refusal(*usual, "--escape-after", "2h")
    assert "named twice" in refusal(*usual, "--witness", one)
    assert "the threshold is" in refusal(*usual, "--witness", two, "--threshold", "3")
    assert "Token-2022" in refusal(*deploy, "--mint", rpc.new_mint(program=TOKEN_2022_PROGRAM_ID).address)
    rpc.cluster.genesis = MAINNET_GENESIS
    assert "mainnet" in refusal(*usual)
    assert not rpc.cluster.outcomes


def test_a_deposit_goes_only_to_this_markets_vault_under_the_shipped_final_program(market, rpc, refusal):
    market.deploy()
    other = market.address
    market.deploy()
    market.serve()
    assert "not this market's" in refusal("vault", "deposit", "1", "--vault", other)
    assert "too many decimals" in refusal("vault", "deposit", "0.0000001")
    assert "not a witness" in refusal("witness", market.address, "--port", "0")

    code_key = code_address(pubkey(market.on_chain(_program)))
    with rpc.svm() as svm:
        code = svm.get_account(code_key)
    for data, complaint in [
        (code.data[:12] + b"\1" + bytes(Pubkey.new_unique()) + code.data[45:], "upgrade authority"),
        (code.data + b"\1", "not the vault program"),
    ]:
        with rpc.svm() as svm:
            svm.set_account(code_key, type(code)(code.lamports, data, code.owner))
        assert complaint in refusal("vault", "deposit", "1")
    assert market.tokens("alice") == 100 * TOKEN


def test_the_audit_finds_credit_that_no_deposit_backs(market, refusal):
    market.deploy()
    market.serve()
    market.deposit(alice=10)
    assert run(["audit"]) == 0
    with market.site.connect("node") as node:
        node.send("credit_deposit", to=node.address, total=3 * TOKEN)
    assert "the vault holds 3 USD less" in refusal("audit")


def test_a_used_vault_backs_no_second_market(market):
    market.deploy()
    payer, signers = market.keys["node"], [market.keys["w1"], market.keys["w2"]]
    market.on_chain(lambda vault: post_root(vault, Tree(position=2).root, payer, signers))
    options = ("--vault", market.address, "--witness", market.urls["w1"], *market.cluster)
    assert "has been used" in market.site.run("serve", "--port", 0, *options, expect=1).stderr


def test_without_the_extra_the_rest_works_and_these_commands_say_what_to_install(market):
    script = """
import sys
sys.modules.update(solana=None, solders=None, spl=None)
from piecework.cli.app import run
for arguments in sys.argv[1:]:
    print("exit", run(arguments.split()), file=sys.stderr)
"""
    address = market.keys["w1"].address
    commands = ["vault status", f"witness {address}", f"serve --port 0 --vault {address}", "serve --port 0"]
    process = market.site.spawn(sys.executable, "-c", script, *commands)
    process.wait_for("Serving at")
    assert process.output.count("pip install '.[solana]'\nexit 1") == 3


async def _program(vault):
    return vault.program
