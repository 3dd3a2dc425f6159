"""The official client, a real `piecework mcp`, a real server and a real worker."""

import asyncio
import json
import signal
import subprocess
import sys
from decimal import Decimal

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from piecework.cli.app import run
from piecework.local.home import ensure_key, key_path
from piecework.protocol.instructions import RegisterWorker
from piecework.protocol.queries import ListJobs
from tests.mcp.agent import Agent
from tests.support.processes import serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("mcp"))


def granted_key(served, **limits):
    ensure_key("agent")
    with served.connect() as owner:
        owner.grant("agent", **limits)
    return str(key_path("agent"))


async def test_the_official_client_hires_a_real_worker_and_is_stopped_at_its_cap(served):
    with served.connect("operator") as operator:
        operator.mint(ensure_key("worker").address, 100)
    worker = served.start("worker", "--key", key_path("worker"), "--kind", "upper", "--", "tr", "a-z", "A-Z")
    arguments = ["-m", "piecework", "mcp", "--key", granted_key(served, can="post", cap="5.01")]
    with served.connect() as owner:
        before = owner.balance()
        with (served.folder / "mcp.log").open("w") as log:
            server = StdioServerParameters(command=sys.executable, args=arguments, env=served.env)
            async with Client(stdio_client(server, log)) as client:
                agent = Agent(client)
                job = await agent.hire_one("hello", kind="upper")
                (done,) = (await agent("wait", jobs=[job], seconds=50))["jobs"]
                assert done["result"] == {"untrusted": "HELLO"}
                assert (await agent("review", jobs=[job], action="approve"))["jobs"][0]["state"] == "completed"

                # Each is sent twice, as by a client that retries too soon.
                calls = [agent("hire", kind="upper", payloads=[f"row {n // 2}"], reward="1") for n in range(40)]
                answers = [answer["jobs"][0] for answer in await asyncio.gather(*calls)]
                hired = sorted({answer["job"] for answer in answers if "job" in answer})
                refused = [answer for answer in answers if "job" not in answer]
                assert (len(hired), len(refused)) == (4, 32)
                assert all("left of its cap of 5.01" in answer["message"]["untrusted"] for answer in refused)
                assert (await agent("wait", jobs=hired, seconds=50))["unanswered"] == []
                assert (await agent("allowance"))["can_spend"] == "0"
        assert before - owner.balance() == Decimal("5.01")
    assert "Traceback" not in (served.folder / "mcp.log").read_text()
    worker.destroy()


@pytest.mark.parametrize("end", ["close", signal.SIGTERM])
def test_what_the_agent_holds_is_released_when_the_server_ends(served, end):
    kind, key = f"essay-{end}", granted_key(served, can="work")
    with served.connect() as owner:
        owner.send_all([RegisterWorker("default", 20_000_000)])
        job = owner.post(kind, "a topic", reward="1", max_retries=0)
        server = served.start("mcp", "--key", key, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def ask(method, **params):
            print(json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}), file=server.stdin)
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"]

        with server:
            ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "a", "version": "1"})
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin)
            ask("tools/call", name="claim", arguments={"kinds": [kind]})
            assert owner.job(job.id).state == "claimed"
            server.stdin.close() if end == "close" else server.send_signal(end)
            assert server.wait(60) == 0, server.output
        assert (owner.job(job.id).state, owner.read(ListJobs(ids=(job.id,))).jobs[0].setback, server.output) == (
            "open",
            "released",
            "",
        )


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr("piecework.cli.mcp.find_spec", lambda name: None)
    assert run(["mcp"]) == 1
    assert "pip install '.[mcp]'" in capsys.readouterr().err
