"""Debian's Firefox, driven over WebDriver BiDi. Playwright's own channel for it sends a command that it lacks."""

import itertools
import json
import socket
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from piecework.local.loop_thread import LoopThread
from tests.dashboard.tabs import Tab
from tests.support.processes import Site

_PREFERENCES = {
    # So that it asks nothing of any other host.
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.dns.disabled": True,
    # The same codecs whether or not the system has FFmpeg.
    "media.ffmpeg.enabled": False,
}


class BrowserError(Exception):
    pass


class FirefoxTab(Tab):
    def __init__(self, command):
        self._command = command
        self._context = command("browsingContext.create", type="tab")["context"]

    def close(self):
        with suppress(BrowserError):
            self._command("browsingContext.close", context=self._context)

    def goto(self, url):
        self._command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def resize(self, width, height):
        self._command("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": height})

    def evaluate(self, expression):
        script, target = f"JSON.stringify(({expression}) ?? null)", {"context": self._context}
        with suppress(BrowserError):
            done = self._command("script.evaluate", expression=script, target=target, awaitPromise=False)
            return json.loads(done["result"]["value"]) if done["type"] == "success" else None


def _start(program, site, proxy_port):
    """Returns the URL at which it takes commands."""
    ports = dict.fromkeys(("network.proxy.http_port", "network.proxy.ssl_port"), proxy_port)
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in (_PREFERENCES | ports).items())
    (site.folder / "user.js").write_text("".join(lines))
    arguments = ("--headless", "--no-remote", "--profile", site.folder, "--remote-debugging-port=0")
    process = site.spawn(program, *arguments, env=site.env | {"HOME": str(site.folder)})
    process.wait_for("WebDriver BiDi listening on ")
    return process.output.partition("WebDriver BiDi listening on ")[2].split()[0]


@contextmanager
def running_firefox(program):
    """Yields a function that opens a tab."""
    with ExitStack() as cleanup:
        site = Site(Path(cleanup.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))))
        cleanup.callback(site.close)
        # A port that is taken and never answers is the proxy for every other host.
        dead_end = cleanup.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        url = _start(program, site, dead_end.getsockname()[1])
        thread = cleanup.enter_context(closing(LoopThread("firefox")))
        opened, ids = AsyncExitStack(), itertools.count()
        cleanup.callback(lambda: thread.run(opened.aclose()))

        async def connect():
            session = await opened.enter_async_context(aiohttp.ClientSession())
            return await opened.enter_async_context(session.ws_connect(f"{url}/session"))

        def command(method, **params):
            thread.run(link.send_json({"id": next(ids), "method": method, "params": params}))
            if (reply := thread.run(link.receive_json(timeout=60)))["type"] == "error":
                raise BrowserError(reply["message"])
            return reply["result"]

        link = thread.run(connect())
        command("session.new", capabilities={})
        yield lambda: FirefoxTab(command)
