"""A market on a vault, with its server and three witnesses as real processes."""

import asyncio
import json
import os
import time
import urllib.request
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

from piecework.cli.app import run
from piecework.local.home import ensure_key
from piecework.protocol.queries import GetLedger
from piecework.solana.chain import Chain
from piecework.solana.vault import Vault
from tests.solana.vaults import install_program
from tests.support.processes import eventually, free_port

TOKEN = 10**6
DELAY_S, ESCAPE_S = 3600, 7 * 24 * 3600
WITNESSES = ("w1", "w2", "w3")


class Deployment:
    def __init__(self, site, rpc, holders):
        self.site, self.rpc, self.mint = site, rpc, rpc.new_mint()
        self.keys = {name: ensure_key(name) for name in ("operator", "node", *WITNESSES, *holders)}
        for name, key in self.keys.items():
            rpc.fund(key, self.mint, holders.get(name, 0) * TOKEN)
        self.port = free_port()
        site.url = f"http://127.0.0.1:{self.port}"
        self.ports = {name: free_port() for name in WITNESSES}
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in self.ports.items()}
        self.cluster = ("--rpc", rpc.url, "--rpc-poll", "200ms")
        self.witnesses = {}

    def deploy(self, *, with_program=False):
        witnesses = [word for name in WITNESSES for word in ("--witness", self.keys[name].address)]
        program = () if with_program else ("--program", install_program(self.rpc))
        self.address = self.vault("operator", "deploy", "--mint", self.mint.address, *witnesses, *program)["vault"]

    def start(self, witnesses=WITNESSES):
        for name in witnesses:
            self.start_witness(name)
        self.serve()
        for name in witnesses:
            self.witnesses[name].wait_for("Witnessing")
            eventually(lambda name=name: self.alarm(name) is None)

    def serve(self):
        urls = [word for url in self.urls.values() for word in ("--witness", url)]
        self.server = self.site.serve("--vault", self.address, "--symbol", "USD", *urls, *self.cluster, port=self.port)

    def start_witness(self, name):
        options = ("--key", name, "--port", self.ports[name], *self.cluster)
        self.witnesses[name] = self.site.start("witness", self.address, *options)

    def report(self, name):
        try:
            with urllib.request.urlopen(f"{self.urls[name]}/v1/report", timeout=30) as reply:
                return json.load(reply)
        except OSError as error:
            return {"alarm": str(error), "position": 0}

    def alarm(self, name):
        return self.report(name)["alarm"]

    def command(self, name, *arguments, expect=0, home=None):
        """What `piecework ARGUMENTS` prints, to stdout and to stderr. It runs here, as a process starts slowly."""
        words = [*arguments, "--key", self.site.key(name), "--rpc", self.rpc.url, "--rpc-poll", "20ms"]
        variables = {"PIECEWORK_HOME": str(home or self.site.home), "PIECEWORK_URL": self.site.url}
        with patch.dict(os.environ, variables), redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
            code = run(list(map(str, words)))
        assert code == expect, err.getvalue()
        return out.getvalue(), err.getvalue()

    def vault(self, name, *arguments, home=None):
        return json.loads(self.command(name, "vault", *arguments, "--json", home=home)[0])

    def refusal(self, name, *arguments):
        return self.command(name, "vault", *arguments, expect=1)[1]

    def start_vault(self, name, *arguments):
        return self.site.start("vault", *arguments, "--key", name, *self.cluster)

    def on_chain(self, act):
        async def opened():
            async with Chain(self.rpc.truthful_url, poll_s=0.01) as chain:
                return await act(await Vault.open(chain, self.address))

        return asyncio.run(opened())

    def deposit(self, **tokens):
        """Straight to the program, as any wallet could."""
        for name, amount in tokens.items():
            self.on_chain(lambda vault, key=self.keys[name], units=amount * TOKEN: vault.deposit(key, units))
        with self.site.connect("operator") as market:
            eventually(lambda: market.read(GetLedger()).totals.supply >= sum(tokens.values()) * TOKEN)

    def state(self):
        return self.on_chain(lambda vault: vault.state(final=False))

    def tokens(self, name):
        return self.rpc.tokens(self.keys[name], self.mint)

    def pending(self):
        """The pending root, once the bridge has posted one."""
        for _ in range(15):
            if root := self._soon(lambda: self.state().pending, 4):
                return root
            # The bridge makes a new mark only when the chain's clock has moved on.
            self.rpc.advance(DELAY_S // 8)
        raise AssertionError(self.server.output)

    def pass_until_vetoed(self, root):
        """Let the veto window go by in steps, each of which the witnesses get a moment to see."""
        for _ in range(7):
            self.rpc.advance(DELAY_S // 10)
            if self._soon(lambda: self.state().pending != root, 0.4):
                return
        eventually(lambda: self.state().pending != root)

    @staticmethod
    def _soon(condition, seconds):
        until = time.monotonic() + seconds
        while not (value := condition()) and time.monotonic() < until:
            time.sleep(0.1)
        return value

    def settle(self):
        """Let roots take effect until one has all that the log has now."""
        with self.site.connect("alice") as market:
            position = market.read(GetLedger()).position
        while self.state().root.position < position:
            self.pending()
            self.rpc.advance(DELAY_S)
