"""Every `python` block runs as a script of its own, against a new market. A `python notest` block is a fragment.

A block that uses a sandbox needs no server, and runs in this process, with any tests that it defines.
"""

import runpy
import signal
import sys
from pathlib import Path

import pytest

from piecework.local.home import ensure_key
from piecework.protocol.queries import ListWorkers
from piecework.testing import FundedSandbox
from tests.docs.pages import PAGES, tokens
from tests.support.processes import eventually

BIDDERS = ("cheap", "middling", "dear")
EXAMPLES = [
    pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
    for page in PAGES
    for token in tokens(page)
    if token.type == "fence" and token.info.strip() == "python"
]
IN_A_SANDBOX = [example for example in EXAMPLES if "sandbox" in example.values[0].lower()]


def wait_for_workers(market, process, count):
    eventually(lambda: process.poll() is not None or len(market.read(ListWorkers()).workers) == count)
    assert process.poll() is None, process.output


@pytest.mark.parametrize("code", IN_A_SANDBOX)
def test_the_example_runs_in_its_sandbox(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code)
    for name, value in runpy.run_path("example.py").items():
        if name.startswith("test_"):
            with FundedSandbox() as sandbox:
                value(piecework_sandbox=sandbox)


@pytest.mark.parametrize("code", [example for example in EXAMPLES if example not in IN_A_SANDBOX])
def test_the_example_runs(site, code):
    script = site.folder / "example.py"
    script.write_text(code)
    site.serve()
    with site.connect("operator") as operator:
        if "worker.run()" in code:
            example = site.spawn(sys.executable, script)
            wait_for_workers(operator, example, 1)
            example.send_signal(signal.SIGINT)
        else:
            for name in BIDDERS:
                operator.mint(ensure_key(name).address, 100)
            bidders = site.spawn(sys.executable, Path(__file__).with_name("bidders.py"), *BIDDERS)
            wait_for_workers(operator, bidders, len(BIDDERS))
            example = site.spawn(sys.executable, script)
    assert example.wait(120) == 0, example.output
    assert "Traceback" not in example.output
