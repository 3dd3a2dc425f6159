"""The JSON-RPC methods that Piecework calls, as one node of Agave answers them."""

import base64
import json

import base58
from solders.compute_budget import ID as COMPUTE_BUDGET
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import Transaction
from solders.transaction_metadata import FailedTransactionMetadata

from tests.solana.cluster import BLOCKHASH_LIFE, STATUS_LIFE

PACKET_BYTES = 1232


class RpcError(Exception):
    def __init__(self, code, message, **extra):
        self.body = {"code": code, "message": message, **extra}


class Node:
    """It has heard nothing of the cluster since `seen_at`, keeps no history, and speaks only base64."""

    def __init__(self, cluster, seen_at, forward, preflight):
        self.cluster, self.seen_at, self.forward, self.preflight = cluster, seen_at, forward, preflight

    def getGenesisHash(self):
        return self.cluster.genesis

    def getEpochInfo(self, config=None):
        block = self._bank(config)
        epoch = {"epoch": block.slot // 432_000, "slotIndex": block.slot % 432_000, "slotsInEpoch": 432_000}
        return {"absoluteSlot": block.slot, "blockHeight": block.height, **epoch, "transactionCount": None}

    def getLatestBlockhash(self, config=None):
        block = self._bank(config)
        return _at(block, {"blockhash": str(block.hash), "lastValidBlockHeight": block.height + BLOCKHASH_LIFE})

    def getMinimumBalanceForRentExemption(self, size, config=None):
        return self.cluster.svm.minimum_balance_for_rent_exemption(size)

    def getMultipleAccounts(self, keys, config=None):
        if len(keys) > 100:
            raise RpcError(-32602, "Too many inputs provided; max 100")
        block = self._bank(config)
        accounts = [self.cluster.account(Pubkey.from_string(key), block) for key in keys]
        return _at(block, [_show(account) if account else None for account in accounts])

    def getProgramAccounts(self, program, config):
        _require_base64(config)
        owner, block, found = Pubkey.from_string(program), self._bank(config), []
        for key, _ in self.cluster.svm.get_program_accounts(owner):
            account = self.cluster.account(key, block)
            if account and account.owner == owner and _passes(account.data, config.get("filters") or []):
                found.append({"pubkey": str(key), "account": _show(account)})
        return _at(block, found) if config.get("withContext") else found

    def getSignatureStatuses(self, signatures, config=None):
        if (config or {}).get("searchTransactionHistory"):
            raise RpcError(-32011, "Transaction history is not available from this node")
        return _at(self._tip(final=False), [self._status(Signature.from_string(one)) for one in signatures])

    def sendTransaction(self, encoded, config):
        _require_base64(config)
        packet = base64.b64decode(encoded)
        if len(packet) > PACKET_BYTES:
            raise RpcError(-32602, f"transaction too large: {len(packet)} bytes (max: {PACKET_BYTES})")
        transaction = Transaction.from_bytes(packet)
        block = self._bank(config | {"commitment": config.get("preflightCommitment")})
        if not all(transaction.verify_with_results()):
            raise RpcError(-32003, "Transaction signature verification failure")
        if not config.get("skipPreflight"):
            self._simulate(transaction, block)
        self.forward(transaction)
        return str(transaction.signatures[0])

    def _simulate(self, transaction, block):
        if not self.cluster.is_recent(transaction.message.recent_blockhash, block):
            raise _simulation_failed("BlockhashNotFound")
        if self._status(transaction.signatures[0]):
            raise _simulation_failed("AlreadyProcessed")
        # LiteSVM has only the latest state, so a lagging node lets through what has landed without its knowledge.
        if self.preflight and transaction.signatures[0] not in self.cluster.outcomes:
            trial = self.cluster.svm.simulate_transaction(transaction)
            if isinstance(trial, FailedTransactionMetadata):
                raise _simulation_failed(_error(trial), trial.meta().logs())

    def _status(self, signature):
        block, failure = self.cluster.outcomes.get(signature, (None, None))
        latest, final = self._tip(final=False), self._tip(final=True)
        if block is None or block.slot > latest.slot or final.height - block.height >= STATUS_LIFE:
            return None
        is_final = block.slot <= final.slot
        return {
            "slot": block.slot,
            "confirmations": None if is_final else latest.height - block.height,
            "err": _error(failure) if failure else None,
            "status": {"Err": _error(failure)} if failure else {"Ok": None},
            "confirmationStatus": "finalized" if is_final else "confirmed",
        }

    def _tip(self, final):
        return self.cluster.tip(final, self.seen_at)

    def _bank(self, config):
        config = config or {}
        block = self._tip((config.get("commitment") or "finalized") == "finalized")
        if block.slot < (config.get("minContextSlot") or 0):
            raise RpcError(-32016, "Minimum context slot has not been reached", data={"contextSlot": block.slot})
        return block


def price_of(transaction):
    """The micro-lamports that it offers for each compute unit."""
    keys, orders = transaction.message.account_keys, transaction.message.instructions
    prices = [one.data[1:] for one in orders if keys[one.program_id_index] == COMPUTE_BUDGET and one.data[0] == 3]
    return int.from_bytes(prices[0], "little") if prices else 0


def _at(block, value):
    return {"context": {"slot": block.slot}, "value": value}


def _require_base64(config):
    if config.get("encoding") != "base64":
        raise RpcError(-32602, "Invalid params: this node speaks only base64")


def _show(account):
    return {
        "data": [base64.b64encode(account.data).decode(), "base64"],
        "executable": account.executable,
        "lamports": account.lamports,
        "owner": str(account.owner),
        "rentEpoch": account.rent_epoch,
        "space": len(account.data),
    }


def _passes(data, filters):
    return all(
        len(data) == rule["dataSize"]
        if "dataSize" in rule
        else data.startswith(base58.b58decode(rule["memcmp"]["bytes"]), rule["memcmp"]["offset"])
        for rule in filters
    )


def _error(failure):
    return json.loads(failure.to_json())["err"]


def _simulation_failed(error, logs=()):
    data = {"err": error, "logs": list(logs), "accounts": None, "unitsConsumed": 0, "returnData": None}
    return RpcError(-32002, f"Transaction simulation failed: {error}", data=data)
