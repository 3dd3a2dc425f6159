"""Commands run in this process against one real server. Each test has a home, keys and a queue of its own."""

import json
import os
import shutil
from dataclasses import dataclass

import pytest

import piecework
from piecework.cli.app import run
from piecework.local.home import create_key, private_folder
from tests.support.processes import serving


@dataclass
class Output:
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def json(self):
        return json.loads(self.raw)


class Shell:
    """`default`, `alice` and `bob` have 100 CR each, and `judge` is the arbiter of `queue`."""

    def __init__(self, capture):
        self._capture = capture
        self.queue = f"q{os.urandom(4).hex()}"
        self.address = {name: create_key(name).address for name in ("default", "alice", "bob", "judge")}
        with piecework.connect(key="operator") as operator:
            operator.send("create_queue", queue=self.queue, arbiters=[self.address["judge"]], retry_backoff_ms=0)
            for name in ("default", "alice", "bob"):
                operator.mint(self.address[name], 100)

    def __call__(self, *arguments, key=None, expect=0):
        self._capture.readouterr()
        code = run([*map(str, arguments), *(["--key", key] if key else [])])
        out, err = self._capture.readouterr()
        assert code == expect, (code, out, err)
        return Output(out, err.decode())

    def in_queue(self, *arguments, **options):
        return self(*arguments, "--queue", self.queue, **options)

    def post(self, *arguments):
        return int(self.in_queue("post", "echo", *arguments, "--reward", "1").out)

    def register(self, *keys):
        for key in keys:
            self.in_queue("stake", "register", "20", "--max-active", "10", key=key)

    def submitted(self, result="done", key="alice"):
        id = self.post("work")
        self("job", "claim", id, key=key)
        self("job", "submit", id, result, key=key)
        return id

    def job(self, id, key=None):
        return self("job", "show", id, "--json", key=key).json

    def task(self, id, key=None):
        return self("task", "show", id, "--json", key=key).json

    def wallet(self, key=None):
        return self("balance", "--json", key=key).json["wallet"]


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("server"))


@pytest.fixture
def cli(shared_server, site, monkeypatch, capsysbinary):
    site.url = shared_server.url
    monkeypatch.setenv("PIECEWORK_URL", shared_server.url)
    shutil.copy(shared_server.key("operator"), private_folder("keys"))
    return Shell(capsysbinary)
