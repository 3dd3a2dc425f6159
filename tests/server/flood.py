"""One member's flood of a test's own server, bounded in count and in time.

Run: python -m tests.server.flood PORT SEED_HEX QUEUE LOAD...
"""

import asyncio
import base64
import io
import json
import sys
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from urllib.parse import urlencode

import aiohttp
import msgspec

from piecework.protocol.keys import Key
from tests.server.client import Client, attachment, b64, envelope

MOST_REQUESTS = 100_000
LONGEST_S = 60


class Loads:
    """Each load gives how many connections to use, and a function that makes the next request."""

    def __init__(self, client, queue):
        self.client, self.queue = client, queue
        self.nonces = count()
        self.expires_ms = client.now() + 250_000

    def _signing(self, instructions, attachments=(), key=None, **more):
        ending = json.dumps(instructions, separators=(",", ":"))
        attached = json.dumps({"attachments": list(map(b64, attachments)), **more})

        def request():
            signer = key() if key else self.client.key
            start = {"market": self.client.market, "signer": signer.address, "nonce": str(next(self.nonces))}
            message = f'{json.dumps(start)[:-1]},"expires_ms":{self.expires_ms},"instructions":{ending}}}'
            signed = envelope(signer, message.encode())
            return (
                "transactions",
                f'{{"message":"{signed["message"]}","signature":"{signed["signature"]}",{attached[1:]}',
            )

        return request

    def _posting(self, **fields):
        return {"op": "create_job", "queue": self.queue, "kind": "k", "reward": "1"} | fields

    def _claim(self, **fields):
        return {"op": "claim_job", "queue": self.queue, "min_reward": "1000"} | fields

    def batches(self):
        return 150, self._signing([{"op": "burn", "amount": "1"}] * 1000)

    def junk(self):
        return 30, self._signing([{"op": "burn", "junk": [[]] * 690_000}])

    def brackets(self):
        return 3, self._signing([7], [attachment("[" + "[]," * 2_790_000 + "0]", b"j") for _ in range(2)])

    def strangers(self):
        return 150, self._signing([{"op": "burn", "amount": "1"}] * 1000, key=Key.generate)

    def long_claims(self):
        return 30, self._signing([self._claim(kinds=[f"k{kind}" for kind in range(100)])] * 1000)

    def many_kinds(self):
        for batch in range(20):
            self.client.commit(*[self._posting(kind=f"k{batch}-{kind}") for kind in range(1000)])
        return 30, self._signing([self._claim()] * 1000)

    def waiting(self):
        return 800, self._signing([self._claim()], wait_ms=20_000)

    def new_kinds(self):
        return 2, self._signing([self._posting(kind=f"k{kind}") for kind in range(1000)])

    def replays(self):
        """Other keys' transactions, from the log."""
        logged = [
            json.dumps({"message": b64(message), "signature": b64(signature)})
            for entry in self.client.read("log")["entries"]
            for message, signature, _ in msgspec.msgpack.decode(base64.b64decode(entry["body"]))["transactions"]
        ]
        return 300, cycle([("transactions", body) for body in logged]).__next__

    def reads(self):
        for _ in range(10):
            jobs = [outcome["job"] for outcome in self.client.commit(*[self._posting()] * 1000)["outcomes"]]
            self.client.commit(*[{"op": "cancel_job", "job": job} for job in jobs])
        reads = {
            "jobs?" + urlencode({"ids": range(1, 10_000, 10), "include": "payloads"}, doseq=True): None,
            f"history?address={self.client.address}": None,
            f"fate?id={'0' * 64}&expires_ms=1": None,
        } | dict.fromkeys(["jobs?limit=1000", "changes?after=0", "log", "ledger", "head?position=999999999"])
        return 300, cycle(reads.items()).__next__


async def flood(port, client, loads):
    statuses, sent = Counter(), count()

    async def keep_sending(session, next_request):
        while next(sent) < MOST_REQUESTS:
            path, body = next_request()
            url = f"http://127.0.0.1:{port}/v1/{path}"
            with suppress(aiohttp.ClientError):
                async with session.request(
                    "POST" if body else "GET", url, data=body and io.BytesIO(body.encode())
                ) as response:
                    await response.read()
                statuses[response.status] += 1
                if statuses[response.status] == 1:
                    print("answered", response.status, flush=True)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=client.headers) as session:
        senders = [keep_sending(session, request) for connections, request in loads for _ in range(connections)]
        await asyncio.wait_for(asyncio.gather(*senders), LONGEST_S)


if __name__ == "__main__":
    port, seed, queue, *names = sys.argv[1:]
    client = Client(int(port), Key(bytes.fromhex(seed)))
    loads = Loads(client, queue)
    with suppress(TimeoutError):
        asyncio.run(flood(int(port), client, [getattr(loads, name)() for name in names]))
