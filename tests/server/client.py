"""A client of the JSON protocol that shares no code with the SDK but the key, and sends whatever a test tells it to."""

import base64
import hashlib
import http.client
import json
import os
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlencode

from piecework.protocol.keys import Key

ROLES = ["payloads", "results", "errors", "reasons", "task_payloads"]


class Answer(NamedTuple):
    status: int
    body: dict
    headers: http.client.HTTPMessage

    @property
    def refusal(self):
        return self.status, self.body.get("code")

    def ok(self):
        assert self.status == 200, self.body
        return self.body


def b64(data):
    return base64.b64encode(data).decode()


def attachment(content, kind=b"t"):
    return os.urandom(16) + kind + (content.encode() if isinstance(content, str) else content)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def content(served):
    return base64.b64decode(served)[17:].decode()


def envelope(key, message, attachments=(), **more):
    signature = key.sign(b"piecework transaction 1\n" + hashlib.sha256(message).digest())
    return {"message": b64(message), "signature": b64(signature), "attachments": list(map(b64, attachments)), **more}


def id_of(sent):
    return sha256(base64.b64decode(sent["message"]))


def answer_on(connection):
    with closing(connection):
        response = connection.getresponse()
        body = response.read()
    is_json = response.headers.get_content_type() == "application/json"
    return Answer(response.status, json.loads(body) if is_json else {"raw": body}, response.headers)


class Client:
    """Without a key it sends no token."""

    def __init__(self, port, key=None):
        self.port, self.key, self.address, self.token = port, key, key and key.address, None
        self.market = self.read("market")["genesis"]["id"]
        if key is not None:
            self.token = self.token_until(self.now() + 280_000)

    def stranger(self):
        return Client(self.port, Key.generate())

    def now(self):
        return self.read("market")["now_ms"]

    def token_until(self, expires_ms, market=None):
        signature = self.key.sign(f"piecework read 1\n{market or self.market}\n{expires_ms}".encode())
        return f"{self.address}.{expires_ms}.{signature.hex()}"

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.token}"} if self.token else {}

    def start(self, method, path, body=None, headers=None):
        """The connection, with the request sent and the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=100)
        try:
            connection.request(method, path, body, self.headers | (headers or {}))
        except BaseException:
            connection.close()
            raise
        return connection

    def start_get(self, what, headers=None, **params):
        return self.start("GET", f"/v1/{what}?{urlencode(params, doseq=True)}", headers=headers)

    def start_post(self, sent, headers=None):
        return self.start("POST", "/v1/transactions", sent if isinstance(sent, bytes) else json.dumps(sent), headers)

    def get(self, what, headers=None, **params):
        return answer_on(self.start_get(what, headers, **params))

    def post(self, sent, headers=None):
        return answer_on(self.start_post(sent, headers))

    def read(self, what, **params):
        return self.get(what, **params).ok()

    def message(self, *instructions, lifetime_ms=120_000, **fields):
        return {
            "market": self.market,
            "signer": self.address,
            "nonce": os.urandom(12).hex(),
            "expires_ms": self.now() + lifetime_ms,
            "instructions": instructions,
        } | fields

    def sign(self, *instructions, attachments=(), wait_ms=0, **fields):
        message = json.dumps(self.message(*instructions, **fields), separators=(",", ":")).encode()
        return envelope(self.key, message, attachments, wait_ms=wait_ms)

    def commit(self, *instructions, attachments=()):
        """The receipt of instructions that all succeed."""
        receipt = self.post(self.sign(*instructions, attachments=attachments)).ok()
        assert not any(outcome["code"] for outcome in receipt["outcomes"]), receipt["outcomes"]
        return receipt

    def do(self, op, **fields):
        """The outcome of one instruction that succeeds. A field given as bytes is an attachment."""
        attached = {name: value for name, value in fields.items() if isinstance(value, bytes)}
        hashes = {name: sha256(value) for name, value in attached.items()}
        return self.commit({"op": op, **fields, **hashes}, attachments=attached.values())["outcomes"][0]

    def wallet(self):
        return int(self.read("balance", address=self.address)["account"]["wallet"])

    def job(self, id):
        (job,) = self.read("jobs", ids=id)["jobs"]
        return job
