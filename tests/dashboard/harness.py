"""The web application over a sandbox, whose clock moves only when it is told to."""

import re
import ssl
from contextlib import AsyncExitStack
from html import unescape

import httpx

from piecework.dashboard.routes import Dashboard
from piecework.protocol.credentials import issue_token
from piecework.server import serving
from piecework.server.app import create_app
from tests.support.answers import answer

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

    def __init__(self, box, cleanup):
        self.box, self.client, self.cleanup = box, box.client, cleanup
        self.node, self.thread = box._market.node, box._market.thread
        self.listener = serving.listen(port=0)
        self.serve(create_app(self.node, Dashboard(self.node).routes()), self.listener)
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

    def address(self, name):
        return self.box.key(name).address

    def guest(self):
        return Visitor(self, self.listener.url)

    def ask_for_link(self, name, purpose="dashboard", **fields):
        token = issue_token(self.box.key(name), self.operator.genesis.id, self.box.now + 1000, purpose)
        return self.guest().post("/links", json={"token": token, "https": False, "signer_port": 1} | fields)

    def visitor(self, name, **fields):
        visitor = self.guest()
        assert visitor.post("/login", data=self.ask_for_link(name, **fields).json()).status_code == 303
        return visitor

    def submitted(self, payload="question", result="answer", reward="1", **options):
        job = self.alice.post("ask", payload, reward=reward, **options)
        self.client("w1").send("claim_job", job=job.id)
        answer(self.client("w1"), job.id, result)
        return job
