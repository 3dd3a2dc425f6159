"""A Solana JSON-RPC service on loopback, backed by LiteSVM, and as unkind as a public one. Any process can use it.

with LocalRpc(seed=7) as rpc:
    mint = rpc.new_mint()
    rpc.fund(key, mint, 1000)    # SOL and tokens, final at once
    rpc.advance(3600)            # an hour of slots and of the chain's clock, which otherwise follow real time
    rpc.halt(3600)               # an hour of the clock in one slot
    rpc.lag_s = math.inf         # nothing more becomes final, until this is 0 again
    rpc.roll_back()              # and what was not final is lost
    rpc.faults = NO_FAULTS       # for a test that scripts one fault of its own

`SOLANA_SEED` sets the default seed. It fixes which faults come in which order, though not which request meets them.
"""

import json
import math
import os
import random
import socket
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.solana.cluster import SLOT_S, Cluster
from tests.solana.rpc_methods import Node, RpcError, price_of
from tests.solana.svm import SOL, Mint, pub

SEED = int(os.environ.get("SOLANA_SEED", "1"))


@dataclass(frozen=True)
class Faults:
    """The share of the requests that meets each fault."""

    # From one of two nodes that lag, each by an amount that the seed picks.
    lagging: float = 0.3
    # HTTP 429, as when others at the same address have used up the limit.
    limited: float = 0.02
    # HTTP 503, an unhealthy node, or a reply that is lost after the request has been carried out.
    failing: float = 0.02
    # Of transactions: accepted by the node, and never seen by a leader.
    dropped: float = 0.25
    # No block for a moment, after which the clock leaps by up to two hours.
    halts: float = 0.002
    # The public devnet takes 100 requests in 10 s, and 40 for one method. Tests poll 40 times as fast as users.
    window_s: float = 10 / 40


NO_FAULTS = Faults(lagging=0, limited=0, failing=0, dropped=0, halts=0, window_s=0)


class HttpError(Exception):
    def __init__(self, status, retry_after_s=None):
        self.status, self.retry_after_s = status, retry_after_s


class LocalRpc:
    """Serves from a thread, so a test may block on other processes meanwhile.

    Each path under `url` is a service of its own. `truthful_url` is one with no faults, for a test's own eyes.
    """

    def __init__(self, seed=SEED):
        self.cluster = Cluster()
        self.faults = Faults()
        self.preflight = True
        self.replies_to_lose = []
        # A busy chain: it makes blocks without the transactions that offer less, or that `shuts_out` picks.
        self.least_price = 0
        self.shuts_out = lambda transaction: False
        # How often each method was asked, and each fault met.
        self.counts = Counter()
        self._random = random.Random(seed)
        self._node_lags_s = self._random.uniform(0.01, 0.1), self._random.uniform(0.1, 2)
        self._stuck_at = {}
        self._synced_at = time.monotonic()
        self._recent = deque()
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.rpc, self._server.request_queue_size = self, socket.SOMAXCONN
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.truthful_url = f"{self.url}/truthful"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def svm(self):
        """The LiteSVM itself. What is done to it is final at once, and every node that is not stuck catches up."""
        with self._lock:
            self.cluster.tick()
            yield self.cluster.svm
            self.cluster.tick()
            self._synced_at = time.monotonic()

    @property
    def lag_s(self):
        return self.cluster.lag_s

    @lag_s.setter
    def lag_s(self, seconds):
        with self.svm():
            self.cluster.lag_s = seconds

    def advance(self, seconds, slot_s=SLOT_S):
        with self.svm():
            self.cluster.add_block(blocks=math.ceil(seconds / slot_s * 19 / 20), seconds=seconds)

    def halt(self, seconds):
        with self.svm():
            self.cluster.halt(0, seconds)

    def roll_back(self):
        with self.svm():
            self.cluster.roll_back()

    def stick(self, path="/", is_stuck=True):
        """The service at `path` goes on answering as of now."""
        with self.svm():
            self._stuck_at[path] = time.monotonic() if is_stuck else None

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
        with self._lock:
            return mint.balance(pub(key))

    def lamports(self, address):
        with self._lock:
            return self.cluster.svm.get_balance(address) or 0

    def answer(self, request, path="/"):
        """The reply to a JSON-RPC request, or None if it is to be lost on the way."""
        name, faults = request["method"], NO_FAULTS if path == "/truthful" else self.faults
        with self._lock:
            self.counts[name] += 1
            if self._meets("halt", faults.halts):
                self.cluster.halt(self._random.uniform(0, 0.3), self._random.randrange(1, 7200))
            self.cluster.tick()
            self._limit_rate(path, name, faults)
            failure = self._meets("failure", faults.failing) and self._random.choice(["503", "unhealthy", "lost"])
            if failure == "503":
                raise HttpError(503)
            try:
                if failure == "unhealthy":
                    raise RpcError(-32005, "Node is behind by 200 slots", data={"numSlotsBehind": 200})
                if name.startswith("_") or name not in vars(Node):
                    raise RpcError(-32601, "Method not found")
                reply = {"result": getattr(self._node(path, faults), name)(*request.get("params", []))}
            except RpcError as error:
                reply = {"error": error.body}
            if name in self.replies_to_lose:
                self.replies_to_lose.remove(name)
                return None
        return None if failure == "lost" else {"jsonrpc": "2.0", **reply, "id": request["id"]}

    def _meets(self, fault, share):
        is_met = self._random.random() < share
        self.counts[fault] += is_met
        return is_met

    def _limit_rate(self, path, name, faults):
        if not faults.window_s:
            return
        now = time.monotonic()
        while self._recent and self._recent[0][0] <= now - faults.window_s:
            self._recent.popleft()
        in_all = [(at, method) for at, service, method in self._recent if service == path]
        of_method = [(at, method) for at, method in in_all if method == name]
        for asked, most in (in_all, 100), (of_method, 40):
            if len(asked) >= most:
                self.counts["over the limit"] += 1
                raise HttpError(429, asked[0][0] + faults.window_s - now)
        if self._meets("limited", faults.limited):
            raise HttpError(429, faults.window_s / 10)
        self._recent.append((now, path, name))

    def _node(self, path, faults):
        seen_at = math.inf
        if self._meets("lag", faults.lagging):
            seen_at = max(time.monotonic() - self._random.choice(self._node_lags_s), self._synced_at)

        def forward(transaction):
            cluster = self.cluster
            if self._stuck_at.get(path) or cluster.is_halted or self._meets("drop", faults.dropped):
                return
            if price_of(transaction) < self.least_price or self.shuts_out(transaction):
                cluster.add_block(blocks=40)
            elif transaction.signatures[0] not in cluster.outcomes and cluster.is_recent(
                transaction.message.recent_blockhash, cluster.tip(final=False)
            ):
                cluster.execute(transaction)

        return Node(self.cluster, self._stuck_at.get(path) or seen_at, forward, self.preflight)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Tests kill clients in the middle of a request.
        with suppress(ConnectionError, json.JSONDecodeError):
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply = self.server.rpc.answer(request, self.path)
        except HttpError as error:
            wait_s = error.retry_after_s
            # A real service gives whole seconds, which only a test at the real pace can afford.
            headers = {"Retry-After": math.ceil(wait_s) if wait_s >= 1 else f"{wait_s:.3f}"} if wait_s else {}
            self._send(error.status, b"", headers)
            return
        if reply is None:
            self.close_connection = True
        else:
            self._send(200, json.dumps(reply).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
