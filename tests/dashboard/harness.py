"""The web application over a sandbox, whose clock moves only when it is told to."""

import json
import re
import ssl
from contextlib import AsyncExitStack
from html import unescape

import httpx

from piecework.dashboard.links import browser_rights
from piecework.dashboard.routes import Dashboard
from piecework.protocol.credentials import issue_token
from piecework.protocol.keys import Key
from piecework.protocol.limits import HOUR
from piecework.server import serving
from piecework.server.app import create_app
from tests.support.answers import answer
from tests.support.processes import eventually

CR = 10**6
# httpx would load every authority's certificate for each client.
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def words(markup):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", re.sub("</t[dh]>", " ", markup))).split())


class Visitor:
    """A browser without scripts."""

    def __init__(self, harness, url):
        self.http = harness.cleanup.enter_context(
            httpx.Client(base_url=url, trust_env=False, verify=NO_TLS, timeout=100)
        )

    def request(self, method, path, **options):
        return self.http.request(method, path, **options)

    def get(self, path="", **options):
        return self.request("GET", f"/dashboard{path}", **options)

    def post(self, path, **options):
        return self.request("POST", f"/dashboard{path}", **options)

    def read(self, path="", **options):
        page = self.get(path, **options)
        assert page.status_code == 200, words(page.text)
        return words(page.text)

    def job_ids(self, path):
        return [int(id) for id in re.findall(r'<th scope="row"><a href="/dashboard/jobs/(\d+)"', self.get(path).text)]


class Harness:
    """The queue `default` with the arbiter `judge`, the creator `alice`, and the workers `w1` to `w3`."""

    def __init__(self, box, cleanup, new_page=None):
        self.new_page = new_page
        self.box, self.client, self.cleanup = box, box.client, cleanup
        self.node, self.thread = box._market.node, box._market.thread
        self.start_server()
        self.operator, self.alice = box.client("operator"), box.client("alice")
        self.operator.send("create_queue", queue="default", arbiters=[self.address("judge")], fee_bps=100)
        for name in ("alice", "bob", "w1", "w2", "w3"):
            self.operator.mint(self.address(name), "1000")
            if name.startswith("w"):
                box.client(name).send("register_worker", queue="default", stake=20 * CR, max_active=100)

    def serve(self, app, listener):
        """On the sandbox's event loop, until the test ends."""
        running = AsyncExitStack()
        self.thread.run(running.enter_async_context(serving.answering(app, listener)))
        self.cleanup.callback(lambda: self.thread.run(running.aclose()))
        return running

    def start_server(self, port=0):
        """With no links or sessions, as after a restart."""
        self.listener = serving.listen(port=port)
        self.url, self.port = f"{self.listener.url}/dashboard", self.listener.socket.getsockname()[1]
        self._server = self.serve(create_app(self.node, Dashboard(self.node).routes()), self.listener)

    def stop_server(self):
        self.thread.run(self._server.aclose())
        self.listener.socket.close()

    def address(self, name):
        return self.box.key(name).address

    def write_key(self, name, folder):
        """A file for a command's `--key`."""
        key, path = self.box.key(name), folder / f"{name}.json"
        path.touch(0o600)
        path.write_text(json.dumps(list(key.seed + key.public)))
        return path

    def guest(self):
        return Visitor(self, self.listener.url)

    def token(self, key, purpose="dashboard"):
        return issue_token(key, self.operator.genesis.id, self.box.now + 1000, purpose)

    def ask_for_link(self, name, purpose="dashboard", **fields):
        token = self.token(self.box.key(name), purpose)
        return self.guest().post("/links", json={"token": token, "https": False} | fields)

    def grant(self, name, key, cap="100", can=None):
        """As `piecework dashboard` does."""
        client = self.client(name)
        can = can or self.box.run(browser_rights(client._inner.session.connection, client.account))
        expires_ms = self.box.now + 12 * HOUR
        client.send("grant", key=key, can=can, cap=client.token.to_units(cap), expires_ms=expires_ms)

    def grant_offered(self, name, code, **limits):
        """Waits for a browser to open the link, and returns its key."""
        asked, http = {"token": self.token(self.box.key(name)), "code": code}, self.guest()
        key = eventually(lambda: http.post("/links/offer", json=asked).json()["key"])
        self.grant(name, key, **limits)
        return key

    def visitor(self, name, signs=False, **limits):
        visitor = self.guest()
        if signs:
            visitor.key = Key.generate()
            self.grant(name, visitor.key.address, **limits)
        form = {"token": self.token(visitor.key)} if signs else self.ask_for_link(name).json()
        assert visitor.post("/login", data=form).status_code == 303
        return visitor

    def page(self, name, path="", **options):
        """A page in a new browser profile, logged in with its own key. `options` are a Playwright context's."""
        page = self.new_page(**options)
        self.log_in(page, name)
        if path:
            page.goto(self.url + path)
        return page

    def log_in(self, page, name, **limits):
        """Returns the browser's key."""
        code = self.ask_for_link(name, signs=True).json()["code"]
        page.goto(f"{self.url}/login#{code}")
        key = self.grant_offered(name, code, **limits)
        page.wait_for_url(self.url)
        return key

    def submitted(self, payload="question", result="answer", reward="1", **options):
        job = self.alice.post("ask", payload, reward=reward, **options)
        self.client("w1").send("claim_job", job=job.id, offers={"piecework": 2})
        answer(self.client("w1"), job.id, result)
        return job
