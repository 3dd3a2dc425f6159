"""The quickstart and the how-to pages for the shell work as they are written, and the reference lacks nothing."""

import re
import signal
import subprocess
import sysconfig

import pytest

from docs import cli_reference
from piecework.cli.app import NAMES, run
from piecework.protocol.queries import GetLedger
from tests.support.processes import free_port

QUICKSTART = cli_reference.PAGE.with_name("quickstart.md")


class Terminal:
    """Keeps what was exported. A server or a worker runs on until the next thing is typed, after a Ctrl-C."""

    def __init__(self, site):
        self.site = site
        self.exports = []
        self.running = None

    def type(self, lines):
        if self.running is not None:
            self.running.send_signal(signal.SIGINT)
            assert self.running.wait() == 0, self.running.output
            self.running = None
        self.exports += [line for line in lines if line.startswith("export ")]
        commands = [line for line in lines if not line.startswith("export ")]
        path = f"{sysconfig.get_path('scripts')}:{self.site.env['PATH']}"
        options = {"env": self.site.env | {"PATH": path, "HOME": str(self.site.folder)}, "cwd": self.site.folder}
        if commands[0].split()[1] in ("serve", "worker"):
            self.running = self.site.spawn("sh", "-ec", "\n".join([*self.exports, f"exec {commands[0]}"]), **options)
            if "serve" in commands[0]:
                self.running.wait_for("Serving at")
            return ""
        script = "\n".join([*self.exports, *commands])
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == 0, (script, done.stderr)
        return done.stdout


def _plain(text):
    return [" ".join(re.sub(r"\d{4}-\d\d-\d\d [\d:]{8}", "", line).split()) for line in text.splitlines()]


def play(site, page):
    """Type each block in the terminal that it names, and find each `text` block in the output. Returns ADDRESS."""
    terminals, guest, output = {}, None, ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "text":
            printed = iter(_plain(output))
            assert all(line in printed for line in _plain(block)), (block, output)
            continue
        name, *lines = block.replace("ADDRESS", guest or "ADDRESS").splitlines()
        output = terminals.setdefault(name, Terminal(site)).type(lines)
        if "keygen default" in block:
            guest = output.strip()
    return guest


@pytest.mark.parametrize("name", ["earn.md", "share-gpus.md"])
def test_a_how_to_page_works_in_a_running_market(site, name):
    port = site.serve().port
    assert play(site, (QUICKSTART.parent / "how-to" / name).read_text().replace(":7420", f":{port}"))


def test_a_second_person_goes_from_keygen_to_cashing_out_by_the_quickstart(site):
    port = free_port()
    site.url = f"http://127.0.0.1:{port}"
    page = QUICKSTART.read_text().replace(":7420", f":{port}")
    guest = play(site, page.replace("piecework serve\n", f"piecework serve --port {port}\n"))

    assert [key.name for key in (site.folder / "piecework-guest" / "keys").iterdir()] == ["default.json"]
    with site.connect() as market:
        ledger = market.read(GetLedger())
    assert {worker.address: worker.earned for worker in ledger.workers}[guest] == 5_000_000
    assert {account.address: account.wallet for account in ledger.accounts}[guest] == 0
    assert (ledger.totals.supply, ledger.queues[0].vault) == (997_000_000, 0)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_has_every_command_and_option(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    page = cli_reference.PAGE.read_text()
    for command, _ in cli_reference.commands_under(name):
        assert run([*command.split(), "--help"]) == 0
        offered = set(re.findall(r"^│[ *]+(?:[A-Z_]+ +)?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
        synopsis = re.search(rf"^(?:\| )?`piecework {command}([ `].*)", page, re.MULTILINE)
        documented = synopsis and set(re.findall(r"--[a-z-]+", synopsis[1].split("`")[0]))
        assert documented == offered - set(cli_reference.SHARED), f"{command}: run python docs/cli_reference.py"
