"""The first steps of a new user, who has installed a wheel or a git URL and is nowhere near the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import pytest

from piecework.local.home import load_key
from piecework.protocol.queries import GetLedger
from tests.support.processes import free_port

CHECKOUT = Path(__file__).parents[2]
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(folder):
    output_of(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("piecework-*.whl"))


def as_git_url(_):
    if not ((CHECKOUT / ".git").exists() and shutil.which("git")):
        pytest.skip("this needs git and a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


def install(source, folder):
    """A new environment that borrows this one's dependencies. Returns its `piecework`."""
    venv.create(folder, symlinks=True)
    python, packages = folder / "bin" / "python", next(folder.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output_of(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", source, cwd=folder)
    imported = output_of(python, "-c", "import piecework; print(piecework.__file__)", cwd=folder)
    assert Path(imported.strip()).is_relative_to(packages)
    return folder / "bin" / "piecework"


@pytest.mark.parametrize(("source", "worker"), [(as_wheel, "default"), (as_git_url, "counter")])
def test_three_commands_count_the_words_of_the_docs(site, source, worker):
    program = install(source(site.folder), site.folder / "environment")
    texts = [page.read_text() for page in sorted(CHECKOUT.glob("docs/*.md"))]
    (site.folder / "texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))

    def piecework(*arguments):
        output_of(program, *arguments, env=site.env, cwd=site.folder)

    port = str(free_port())
    site.spawn(program, "serve", "--port", port).wait_for("Serving at")
    site.url = f"http://127.0.0.1:{port}"
    grants = {"default": 1000}
    if worker != "default":
        grants[worker] = 100
        piecework("keygen", worker)
        piecework("mint", worker, "100", "--key", "operator")
    site.spawn(program, "worker", "--kind", "wc", "--", "wc", "-w", env=site.env | {"PIECEWORK_KEY": worker})
    piecework("map", "wc", "texts.jsonl", "--reward", "0.01", "-o", "out.jsonl")

    lines = [json.loads(line) for line in (site.folder / "out.jsonl").read_bytes().splitlines()]
    assert texts and [line["input"] for line in lines] == texts
    assert [line["result"] for line in lines] == [output_of("wc", "-w", input=text) for text in texts]
    with site.connect() as market:
        ledger, units = market.read(GetLedger()), market.token.to_units
    paid, stake = units("0.01") * len(texts), units(20)
    expected = Counter({name: units(grant) for name, grant in grants.items()})
    expected["default"] -= paid
    expected[worker] += paid - stake
    wallets = {account.address: account.wallet for account in ledger.accounts if account.wallet}
    assert wallets == {load_key(name).address: wallet for name, wallet in expected.items()}
    assert [queue.vault for queue in ledger.queues] == [stake]
    assert ledger.totals.supply == units(sum(grants.values()))
