"""Every `python` block runs as a script of its own, against a new market. A `python notest` block is a fragment."""

import signal
import sys
from pathlib import Path

import pytest

from piecework.local.home import ensure_key
from piecework.protocol.queries import ListWorkers
from tests.docs.pages import PAGES, tokens
from tests.support.processes import eventually

BIDDERS = ("cheap", "middling", "dear")
EXAMPLES = [
    pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
    for page in PAGES
    for token in tokens(page)
    if token.type == "fence" and token.info.strip() == "python"
]


def wait_for_workers(market, process, count):
    eventually(lambda: process.poll() is not None or len(market.read(ListWorkers()).workers) == count)
    assert process.poll() is None, process.output


@pytest.mark.parametrize("code", EXAMPLES)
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
