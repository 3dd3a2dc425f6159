import shlex
import signal
import sys
from pathlib import Path

from piecework.cli.app import run
from piecework.cli.welcome import own_command
from piecework.local.home import create_key

WAITING = "disputes are waiting for a ruling"


def test_a_server_from_its_first_start_to_its_second(site, monkeypatch):
    node = create_key("mine")
    options = {"env": site.env | {"PIECEWORK_DB": str(site.folder / "elsewhere.db")}}
    server = site.serve("--node-key", "mine", **options)
    server.wait_for(f"export PIECEWORK_URL={server.url}")
    assert "post wc" in server.output
    assert (site.folder / "elsewhere.db").exists()
    assert not (site.home / "market.db").exists()
    with site.connect() as market:
        assert market.genesis.node == node.address

    monkeypatch.setenv("PIECEWORK_URL", server.url)
    assert run(["stake", "register", "20"]) == 0
    for id in "123":
        for command in ("post echo --reward 1", f"job claim {id}", f"job submit {id} no", f"job dispute {id}"):
            assert run(command.split()) == 0
        server.wait_for(f"{WAITING}: 1 in queue default")
    server.send_signal(signal.SIGINT)
    assert server.wait() == 0
    assert "Traceback" not in server.output

    again = site.serve("--node-key", "mine", **options)
    again.wait_for(f"{WAITING}: 3 in queue default")
    assert server.output.count(WAITING) == 1
    assert "new market" not in again.output


def test_the_next_steps_name_a_program_that_can_be_run(tmp_path, monkeypatch):
    program = tmp_path / "my tools" / "piecework"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(Path("my tools", "piecework"))])
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shlex.split(own_command()) == [str(program)]
    monkeypatch.setenv("PATH", str(program.parent))
    assert own_command() == "piecework"
