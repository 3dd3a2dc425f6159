"""Debian's Firefox, driven over WebDriver BiDi. Playwright's own channel for it sends a command that it lacks."""

import itertools
import json
from contextlib import AsyncExitStack, contextmanager, suppress

import aiohttp

from tests.support.processes import eventually

# So that it asks nothing of any other host.
_PREFERENCES = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.dns.disabled": True,
}


class BrowserError(Exception):
    pass


class Tab:
    def __init__(self, socket, run):
        self._socket, self._run, self._ids = socket, run, itertools.count()
        self._command("session.new", capabilities={})
        self._context = self._command("browsingContext.create", type="tab")["context"]

    def _command(self, method, **params):
        async def exchange():
            await self._socket.send_json({"id": next(self._ids), "method": method, "params": params})
            return await self._socket.receive_json(timeout=60)

        if (reply := self._run(exchange()))["type"] == "error":
            raise BrowserError(reply["message"])
        return reply["result"]

    def goto(self, url):
        self._command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        """The value of `expression`, or None if it throws or its page goes away meanwhile."""
        script, target = f"JSON.stringify(({expression}) ?? null)", {"context": self._context}
        with suppress(BrowserError):
            done = self._command("script.evaluate", expression=script, target=target, awaitPromise=False)
            return json.loads(done["result"]["value"]) if done["type"] == "success" else None

    def wait_for(self, expression):
        eventually(lambda: self.evaluate(f"document.readyState === 'complete' && ({expression})"))

    def click(self, selector):
        found = f"document.querySelector({json.dumps(selector + ':not(:disabled)')})"
        self.wait_for(found + " !== null")
        self.evaluate(f"{found}.click()")


@contextmanager
def firefox_tab(program, site, harness):
    """`program` is started by `site`, which also ends it."""
    profile = site.folder / "firefox"
    profile.mkdir()
    ports = dict.fromkeys(("network.proxy.http_port", "network.proxy.ssl_port"), harness.port)
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in (_PREFERENCES | ports).items())
    (profile / "user.js").write_text("".join(lines))
    arguments = ("--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0")
    process = site.spawn(program, *arguments, env=site.env | {"HOME": str(profile)})
    process.wait_for("WebDriver BiDi listening on ")
    url = process.output.partition("WebDriver BiDi listening on ")[2].split()[0]
    opened = AsyncExitStack()

    async def connect():
        session = await opened.enter_async_context(aiohttp.ClientSession())
        return await opened.enter_async_context(session.ws_connect(f"{url}/session"))

    try:
        yield Tab(harness.box.run(connect()), harness.box.run)
    finally:
        harness.box.run(opened.aclose())
