"""Copying or checking a market takes the same memory however much it holds."""

import os
import tracemalloc

from piecework.cli.app import run
from piecework.protocol.limits import MIB
from piecework.testing import Sandbox


def test_large_payloads_are_handled_a_few_at_a_time(database, tmp_path):
    with Sandbox(database) as box:
        operator, alice = box.client("operator"), box.client("alice")
        operator.send("create_queue", queue="default", arbiters=[operator.address])
        operator.mint(alice.address, 100)
        for _ in range(32):
            alice.post("echo", os.urandom(2 * MIB), reward="0.1")
    copy, restored = str(tmp_path / "copy"), str(tmp_path / "restored.db")
    for command in (["backup", copy, "--db", database], ["restore", copy, "--db", restored], ["audit", database]):
        tracemalloc.start()
        try:
            assert run(command) == 0
            assert tracemalloc.get_traced_memory()[1] < 32 * MIB, command
        finally:
            tracemalloc.stop()
    assert run(["audit", restored]) == 0
