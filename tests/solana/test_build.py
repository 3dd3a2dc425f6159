import re
import subprocess
import sys
from pathlib import Path

from piecework.solana.errors import Reason, VaultRefused
from piecework.solana.program import program_bytes

ROOT = Path(__file__).parents[2]


def test_the_shipped_program_is_what_its_source_builds(tmp_path):
    output = tmp_path / "vault.sbpf"
    subprocess.run(["make", "-C", ROOT / "vault", f"PYTHON={sys.executable}", f"OUTPUT={output}"], check=True)
    assert output.read_bytes() == program_bytes(), "run: make -C vault"


def test_every_error_of_the_program_has_a_message_and_is_documented():
    names = re.search(r"OK = 0,(.*?)}", (ROOT / "vault/state.h").read_text(), re.DOTALL)[1]
    assert re.findall(r"[A-Z_]+", names) == [reason.name for reason in Reason]
    assert len({str(VaultRefused(reason)) for reason in Reason}) == len(Reason)
    page = (ROOT / "docs/vault-program.md").read_text()
    assert re.findall(r"\| (6\d\d\d) \| `(\w+)`", page) == [(str(reason.value), reason.name) for reason in Reason]
