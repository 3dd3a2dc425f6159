"""A Solana JSON-RPC node on loopback, backed by LiteSVM. Any process can use its `url`.

with LocalRpc() as rpc:
    mint = rpc.new_mint()
    rpc.fund(key, mint, 1000)    # SOL and tokens, final at once
    rpc.advance(3600)            # the chain's clock, which otherwise follows the real one
    rpc.lag_s = math.inf         # nothing more becomes final, until this is 0 again
    rpc.roll_back()              # and what was not final is lost
"""

import base64
import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import base58
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.transaction import Transaction
from solders.transaction_metadata import FailedTransactionMetadata

from tests.solana.cluster import BLOCKHASH_LIFE, Cluster
from tests.solana.svm import SOL, Mint, pub

PACKET_BYTES = 1232


class RpcError(Exception):
    def __init__(self, code, message, **extra):
        self.body = {"code": code, "message": message, **extra}


class Methods:
    """The methods that Piecework calls, under their own names. Only base64 is spoken."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.preflight = True
        self.drops = lambda transaction: False

    def getGenesisHash(self):
        return self.cluster.genesis

    def getBlockHeight(self, config=None):
        return self.cluster.tip(_is_final(config)).slot

    def getLatestBlockhash(self, config=None):
        block = self.cluster.tip(_is_final(config))
        return self._at(config, {"blockhash": str(block.hash), "lastValidBlockHeight": block.slot + BLOCKHASH_LIFE})

    def getMinimumBalanceForRentExemption(self, size, config=None):
        return self.cluster.svm.minimum_balance_for_rent_exemption(size)

    def getMultipleAccounts(self, keys, config=None):
        if len(keys) > 100:
            raise RpcError(-32602, "Too many inputs provided; max 100")
        accounts = [self.cluster.account(Pubkey.from_string(key), _is_final(config)) for key in keys]
        return self._at(config, [_show(account) if account else None for account in accounts])

    def getProgramAccounts(self, program, config):
        _require_base64(config)
        owner, found = Pubkey.from_string(program), []
        for key, _ in self.cluster.svm.get_program_accounts(owner):
            account = self.cluster.account(key, _is_final(config))
            if account and account.owner == owner and _passes(account.data, config.get("filters") or []):
                found.append({"pubkey": str(key), "account": _show(account)})
        return found

    def getSignatureStatuses(self, signatures, config=None):
        return self._at({"commitment": "processed"}, [self._status(Signature.from_string(one)) for one in signatures])

    def sendTransaction(self, encoded, config):
        _require_base64(config)
        packet = base64.b64decode(encoded)
        if len(packet) > PACKET_BYTES:
            raise RpcError(-32602, f"transaction too large: {len(packet)} bytes (max: {PACKET_BYTES})")
        transaction = Transaction.from_bytes(packet)
        if not all(transaction.verify_with_results()):
            raise RpcError(-32003, "Transaction signature verification failure")
        if transaction.signatures[0] in self.cluster.outcomes:
            raise _simulation_failed("AlreadyProcessed")
        if not self.cluster.is_recent(transaction.message.recent_blockhash):
            raise _simulation_failed("BlockhashNotFound")
        if self.preflight and not config.get("skipPreflight"):
            trial = self.cluster.svm.simulate_transaction(transaction)
            if isinstance(trial, FailedTransactionMetadata):
                raise _simulation_failed(_error(trial), trial.meta().logs())
        if self.drops(transaction):
            self.cluster.add_block(slots=BLOCKHASH_LIFE + 1)
        else:
            self.cluster.execute(transaction)
        return str(transaction.signatures[0])

    def _status(self, signature):
        if signature not in self.cluster.outcomes:
            return None
        slot, failure = self.cluster.outcomes[signature]
        final = slot <= self.cluster.tip(final=True).slot
        return {
            "slot": slot,
            "confirmations": None if final else self.cluster.tip(final=False).slot - slot,
            "err": _error(failure) if failure else None,
            "status": {"Err": _error(failure)} if failure else {"Ok": None},
            "confirmationStatus": "finalized" if final else "confirmed",
        }

    def _at(self, config, value):
        return {"context": {"slot": self.cluster.tip(_is_final(config)).slot}, "value": value}


class LocalRpc:
    """Serves from a thread, so a test may block on other processes meanwhile."""

    def __init__(self):
        self.cluster = Cluster()
        self.methods = Methods(self.cluster)
        self.replies_to_lose = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.rpc, self._server.request_queue_size = self, socket.SOMAXCONN
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def svm(self):
        """The LiteSVM itself. What is done to it is final at once."""
        with self._lock:
            yield self.cluster.svm

    @property
    def lag_s(self):
        return self.cluster.lag_s

    @lag_s.setter
    def lag_s(self, seconds):
        with self._lock:
            self.cluster.tick()
            self.cluster.lag_s = seconds

    def advance(self, seconds):
        with self._lock:
            self.cluster.add_block(seconds=seconds)

    def roll_back(self):
        with self._lock:
            self.cluster.roll_back()

    def new_mint(self, **options):
        with self.svm() as svm:
            return Mint(svm, **options)

    def fund(self, key, mint=None, amount=0):
        with self.svm() as svm:
            svm.expire_blockhash()
            svm.airdrop(pub(key), 10 * SOL)
            if mint:
                mint.give(pub(key), amount)

    def tokens(self, key, mint):
        with self.svm():
            return mint.balance(pub(key))

    def answer(self, request):
        """The reply to a JSON-RPC request, or None if it is to be lost on the way."""
        name = request["method"]
        with self._lock:
            self.cluster.tick()
            try:
                if name.startswith("_") or name not in vars(Methods):
                    raise RpcError(-32601, "Method not found")
                reply = {"result": getattr(self.methods, name)(*request.get("params", []))}
            except RpcError as error:
                reply = {"error": error.body}
            if name in self.replies_to_lose:
                self.replies_to_lose.remove(name)
                return None
        return {"jsonrpc": "2.0", **reply, "id": request["id"]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Tests kill clients in the middle of a request.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self):
        reply = self.server.rpc.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if reply is None:
            self.close_connection = True
            return
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _is_final(config):
    return ((config or {}).get("commitment") or "finalized") == "finalized"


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
