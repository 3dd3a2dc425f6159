"""In a sandbox, where no server cranks first and time can be moved."""

import json

import pytest

from piecework.cli.app import run
from piecework.client.crank import send_due
from piecework.local.home import private_folder
from piecework.protocol.instructions import ApproveResult, ReclaimExpired
from piecework.protocol.limits import DAY, MINUTE
from piecework.testing import Sandbox


@pytest.fixture
def box(monkeypatch):
    with Sandbox() as box:
        operator = box.client("operator")
        operator.send("create_queue", queue="default", arbiters=[operator.address])
        for name in ("creator", "worker", "default"):
            operator.mint(box.key(name).address, 100)
        box.client("worker").send("register_worker", queue="default", stake=50_000_000, max_active=9)
        key = box.key("default")
        (private_folder("keys") / "default.json").write_text(json.dumps(list(key.seed + key.public)))
        monkeypatch.setenv("PIECEWORK_URL", box.url)
        yield box


def claimed(box, *, submit=False):
    job = box.client("creator").post("echo", reward=1)
    box.client("worker").send("claim_job", job=job.id)
    if submit:
        box.client("worker").send("submit_result", job=job.id, hash="0" * 64)
    return job


def test_a_crank_sends_all_that_is_due_and_nothing_else(box, capsys):
    claimed(box)
    claimed(box, submit=True)
    claimed(box, submit=True).dispute()
    box.client("creator").auction("echo", price=1)
    won = box.client("creator").auction("echo", price=1)
    box.client("worker").send("place_bid", task=won.id, price=1)

    def cranked(after_ms):
        box.advance(ms=after_ms)
        assert run(["crank"]) == 0
        return sorted(capsys.readouterr().out.splitlines())

    assert cranked(0) == []
    assert cranked(MINUTE) == ["close_bidding task 2", "failed_bids task 1"]
    assert cranked(8 * DAY) == [
        *("approve_result job 2", "expire_dispute job 3", "mark_as_failed task 2"),
        *("reclaim_expired job 1", "reclaim_expired job 4"),
    ]
    assert box.client("default").balance() > 101


def test_following_sees_what_happens_later(box):
    first = claimed(box)
    box.advance(ms=DAY)
    following = send_due(box.client("default"), follow=True)
    assert next(following) == ReclaimExpired(first.id)
    second = claimed(box, submit=True)
    box.advance(ms=2 * DAY)
    assert next(following) == ApproveResult(second.id)


def test_a_deadline_includes_the_markets_outages(box, capsys):
    job, claimed_ms = claimed(box), box.now
    box.advance(ms=6 * MINUTE)
    box.client("node").send("resume", down_ms=2 * MINUTE)
    assert run(["job", "show", str(job.id), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["due_ms"] == claimed_ms + 7 * MINUTE
    assert list(send_due(box.client("default"), follow=False)) == []
