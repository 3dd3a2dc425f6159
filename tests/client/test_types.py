"""The annotations, as a user's type checker sees them."""

import subprocess
import sys

# With --strict an ignore that is not needed is an error, so each of them asserts that a mistake is caught.
PROGRAM = """
from datetime import timedelta
from decimal import Decimal
from typing import assert_type

import piecework
from piecework.protocol.queries import ListJobs
from piecework.protocol.replies import Records
from piecework.testing import Sandbox

with piecework.connect() as market, Sandbox() as box:
    assert_type(box.client("alice"), piecework.Market)
    job = market.post("kind", {"a": 1}, reward="0.25", timeout=timedelta(minutes=1))
    assert_type(job, piecework.Job)
    assert_type(market.balance(), Decimal)
    assert_type(market.read(ListJobs()), Records)
    assert_type(next(market.map("kind", [1], reward=1, budget="5", check=lambda a, b: True)), piecework.Job)
    assert_type(next(market.map("kind", [1], price=1, agree=2)), piecework.Task)
    assert_type(market.auction("kind", price="2").bids[0].price, Decimal)
    job.dispute("why")
    job.dispute(5)  # type: ignore[arg-type]
    job.state == "done"  # type: ignore[comparison-overlap]
    market.post("kind", reward=0.25)  # type: ignore[arg-type]
    market.post("kind", reward=1, retries=2)  # type: ignore[call-arg]
    market.map("kind", [1], reward=1, agree=2)  # type: ignore[call-overload]
    piecework.conect()  # type: ignore[attr-defined]


async def main() -> None:
    async with piecework.connect_async() as market:
        assert_type(await market.auction("kind", price="2"), piecework.AsyncTask)
        async for job in market.map("kind", [1], reward=1):
            assert_type(job, piecework.AsyncJob)
            job.approve()  # type: ignore[unused-coroutine]
"""


def test_a_users_program_is_checked(tmp_path, request):
    (tmp_path / "program.py").write_text(PROGRAM)
    cache = request.config.rootpath / ".mypy_cache" / "user"
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--cache-dir", cache, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
