import os

import pytest

from piecework.cli.app import run
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MIB
from piecework.store.compaction import compact
from piecework.testing import Sandbox


def test_compacting_returns_the_space_of_closed_jobs_but_not_beside_a_server(database):
    with Sandbox(database) as box:
        operator, alice = box.client("operator"), box.client("alice")
        operator.send("create_queue", queue="default", arbiters=[operator.address])
        operator.mint(alice.address, 100)
        *jobs, kept = [alice.post("kind", os.urandom(MIB), reward=1) for _ in range(9)]
        for job in jobs:
            job.cancel()
            job.close()
        with pytest.raises(PieceworkError, match="a server is running"):
            compact(database)
    before, after = compact(database)
    assert before - after > 7 * MIB
    assert run(["audit", database]) == 0
    with Sandbox(database) as box:
        assert len(box.client("alice").job(kept.id).payload) == MIB
