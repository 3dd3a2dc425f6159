"""The local node's replies have the fields and types that Solana's RPC reference gives for each method."""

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

from tests.solana.bare_vault import ALICE, BOB, CAROL
from tests.solana.svm import SOL, pub, signed

BASE64, CONFIRMED = {"encoding": "base64"}, {"commitment": "confirmed"}
ACCOUNT = {"data": [str, str], "executable": bool, "lamports": int, "owner": str, "rentEpoch": int, "space": int}
STATUS = {"slot": int, "confirmations": None, "err": None, "status": {"Ok": None}, "confirmationStatus": str}


def call(rpc, method, *params):
    body = json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).encode()
    with urllib.request.urlopen(rpc.truthful_url, body) as response:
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


def payment(rpc, lamports, blockhash=None):
    order = transfer({"from_pubkey": pub(ALICE), "to_pubkey": pub(BOB), "lamports": lamports})
    return signed([order], [ALICE], blockhash or latest(rpc))


def latest(rpc):
    return Hash.from_string(call(rpc, "getLatestBlockhash")["value"]["blockhash"])


def send(rpc, transaction, **config):
    return call(rpc, "sendTransaction", base64.b64encode(bytes(transaction)).decode(), BASE64 | config)


@pytest.fixture(autouse=True)
def funded(rpc):
    rpc.fund(ALICE)


def test_reads(rpc):
    rpc.fund(BOB, mint := rpc.new_mint(), 5)
    assert Hash.from_string(call(rpc, "getGenesisHash"))
    counts = dict.fromkeys(("absoluteSlot", "blockHeight", "epoch", "slotIndex", "slotsInEpoch"), int)
    assert shape(call(rpc, "getEpochInfo")) == counts | {"transactionCount": None}
    assert call(rpc, "getEpochInfo", {"minContextSlot": 2**40})["code"] == -32016
    assert call(rpc, "getSignatureStatuses", [], {"searchTransactionHistory": True})["code"] == -32011
    assert call(rpc, "getMinimumBalanceForRentExemption", 165) == 2_039_280
    assert shape(call(rpc, "getLatestBlockhash")) == in_context({"blockhash": str, "lastValidBlockHeight": int})
    assert shape(call(rpc, "getMultipleAccounts", [ALICE.address, CAROL.address])) == in_context([ACCOUNT, None])
    for owner, expected in (BOB, [{"pubkey": str, "account": ACCOUNT}]), (ALICE, []):
        filters = [{"dataSize": 165}, {"memcmp": {"offset": 32, "bytes": owner.address}}]
        assert shape(call(rpc, "getProgramAccounts", str(TOKEN_PROGRAM_ID), BASE64 | {"filters": filters})) == expected
    assert call(rpc, "getMultipleAccounts", [mint.address] * 101)["code"] == -32602
    assert call(rpc, "getEverything")["code"] == -32601


def test_a_transaction_is_confirmed_and_then_final(rpc):
    rpc.lag_s = math.inf
    signature = send(rpc, transaction := payment(rpc, SOL))
    assert signature == str(transaction.signatures[0])
    reply = call(rpc, "getSignatureStatuses", [signature, str(Signature.default())])
    assert shape(reply) == in_context([STATUS | {"confirmations": int}, None])
    assert reply["value"][0]["confirmationStatus"] == "confirmed"
    assert call(rpc, "getMultipleAccounts", [BOB.address])["value"] == [None]
    assert call(rpc, "getMultipleAccounts", [BOB.address], CONFIRMED)["value"][0]["lamports"] == SOL

    rpc.lag_s = 0
    (status,) = call(rpc, "getSignatureStatuses", [signature])["value"]
    assert (shape(status), status["confirmationStatus"]) == (STATUS, "finalized")
    assert call(rpc, "getMultipleAccounts", [BOB.address])["value"][0]["lamports"] == SOL


def test_transactions_that_a_node_refuses(rpc):
    send(rpc, paid := payment(rpc, SOL))
    too_much = {"InstructionError": [0, {"Custom": 1}]}
    for transaction, error in (
        (paid, "AlreadyProcessed"),
        (payment(rpc, SOL, Hash.default()), "BlockhashNotFound"),
        (payment(rpc, 99 * SOL), too_much),
    ):
        reply = send(rpc, transaction)
        assert (reply["code"], reply["data"]["err"]) == (-32002, error)
    assert send(rpc, Transaction.new_unsigned(paid.message))["code"] == -32003
    assert send(rpc, signed([Instruction(SYSTEM_PROGRAM, bytes(1063), [])], [ALICE], latest(rpc)))["code"] == -32602

    (status,) = call(rpc, "getSignatureStatuses", [send(rpc, payment(rpc, 99 * SOL), skipPreflight=True)])["value"]
    assert (status["err"], status["status"]) == (too_much, {"Err": too_much})
