"""The front's replies have the fields and types that Solana's RPC reference gives for each method."""

import base64
import json
import math
import urllib.request

import pytest
from solders.hash import Hash
from solders.instruction import Instruction
from solders.signature import Signature
from solders.system_program import ID as SYSTEM_PROGRAM
from solders.system_program import transfer
from solders.transaction import Transaction
from spl.token.constants import TOKEN_PROGRAM_ID

from tests.solana.bench import ALICE, BOB, CAROL
from tests.solana.svm import SOL, pub, signed

BASE64, CONFIRMED = {"encoding": "base64"}, {"commitment": "confirmed"}
ACCOUNT = {"data": [str, str], "executable": bool, "lamports": int, "owner": str, "rentEpoch": int, "space": int}
STATUS = {"slot": int, "confirmations": None, "err": None, "status": {"Ok": None}, "confirmationStatus": str}


def call(node, method, *params):
    body = json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).encode()
    with urllib.request.urlopen(node.url, body) as response:
        reply = json.load(response)
    assert (reply.pop("jsonrpc"), reply.pop("id"), len(reply)) == ("2.0", 7, 1)
    return reply["result"] if "result" in reply else reply["error"]


def shape(value):
    if isinstance(value, dict):
        return {name: shape(part) for name, part in value.items()}
    if isinstance(value, list):
        return [shape(part) for part in value]
    return None if value is None else type(value)


def in_context(value):
    return {"context": {"slot": int}, "value": value}


def payment(node, lamports, blockhash=None):
    order = transfer({"from_pubkey": pub(ALICE), "to_pubkey": pub(BOB), "lamports": lamports})
    return signed([order], [ALICE], blockhash or latest(node))


def latest(node):
    return Hash.from_string(call(node, "getLatestBlockhash")["value"]["blockhash"])


def send(node, transaction, **config):
    return call(node, "sendTransaction", base64.b64encode(bytes(transaction)).decode(), BASE64 | config)


@pytest.fixture(autouse=True)
def funded(node):
    node.fund(ALICE)


def test_reads(node):
    node.fund(BOB, mint := node.new_mint(), 5)
    assert Hash.from_string(call(node, "getGenesisHash"))
    assert shape(call(node, "getBlockHeight")) is int
    assert call(node, "getMinimumBalanceForRentExemption", 165) == 2_039_280
    assert shape(call(node, "getLatestBlockhash")) == in_context({"blockhash": str, "lastValidBlockHeight": int})
    assert shape(call(node, "getMultipleAccounts", [ALICE.address, CAROL.address])) == in_context([ACCOUNT, None])
    for owner, expected in (BOB, [{"pubkey": str, "account": ACCOUNT}]), (ALICE, []):
        filters = [{"dataSize": 165}, {"memcmp": {"offset": 32, "bytes": owner.address}}]
        assert shape(call(node, "getProgramAccounts", str(TOKEN_PROGRAM_ID), BASE64 | {"filters": filters})) == expected
    assert call(node, "getMultipleAccounts", [mint.address] * 101)["code"] == -32602
    assert call(node, "getEverything")["code"] == -32601


def test_a_transaction_is_confirmed_and_then_final(node):
    node.lag_s = math.inf
    signature = send(node, transaction := payment(node, SOL))
    assert signature == str(transaction.signatures[0])
    reply = call(node, "getSignatureStatuses", [signature, str(Signature.default())])
    assert shape(reply) == in_context([STATUS | {"confirmations": int}, None])
    assert reply["value"][0]["confirmationStatus"] == "confirmed"
    assert call(node, "getMultipleAccounts", [BOB.address])["value"] == [None]
    assert call(node, "getMultipleAccounts", [BOB.address], CONFIRMED)["value"][0]["lamports"] == SOL

    node.lag_s = 0
    (status,) = call(node, "getSignatureStatuses", [signature])["value"]
    assert (shape(status), status["confirmationStatus"]) == (STATUS, "finalized")
    assert call(node, "getMultipleAccounts", [BOB.address])["value"][0]["lamports"] == SOL


def test_transactions_that_a_node_refuses(node):
    send(node, paid := payment(node, SOL))
    too_much = {"InstructionError": [0, {"Custom": 1}]}
    for transaction, error in (
        (paid, "AlreadyProcessed"),
        (payment(node, SOL, Hash.default()), "BlockhashNotFound"),
        (payment(node, 99 * SOL), too_much),
    ):
        reply = send(node, transaction)
        assert (reply["code"], reply["data"]["err"]) == (-32002, error)
    assert send(node, Transaction.new_unsigned(paid.message))["code"] == -32003
    assert send(node, signed([Instruction(SYSTEM_PROGRAM, bytes(1063), [])], [ALICE], latest(node)))["code"] == -32602

    (status,) = call(node, "getSignatureStatuses", [send(node, payment(node, 99 * SOL), skipPreflight=True)])["value"]
    assert (status["err"], status["status"]) == (too_much, {"Err": too_much})
