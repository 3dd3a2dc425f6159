"""One key's flood makes no other key miss a deadline."""

import sys
from pathlib import Path

import pytest

from tests.server.client import attachment, sha256

# Under the 5 s after which the market would call a stall an outage, and move the deadline.
TIMEOUT_MS = 4500


@pytest.mark.parametrize(
    "loads", ["batches strangers replays", "junk brackets", "many_kinds", "waiting new_kinds", "reads"]
)
def test_short_jobs_complete_unslashed_during_a_flood(site, own_market, loads):
    market, worker, flooder = own_market, own_market.worker(), own_market.member()
    floods_queue = market.new_queue()
    flooder.do("register_worker", queue=floods_queue, stake="20000000")
    jobs = market.post_many(3, timeout_ms=TIMEOUT_MS, max_retries=0)
    for _ in range(100):
        # Transactions of the worker's, for the flood to replay.
        worker.do("update_worker", queue=market.queue, max_active=1)
    result = attachment("result")
    signed = [
        worker.sign(order, attachments=[result])
        for job in jobs
        for order in (market.claim(), {"op": "submit_result", "job": job, "hash": sha256(result)})
    ]
    arguments = [market.served.port, flooder.key.seed.hex(), floods_queue, *loads.split()]
    flood = site.spawn(sys.executable, "-m", "tests.server.flood", *arguments, cwd=Path(__file__).parents[2])
    flood.wait_for("answered 429" if "batches" in loads else "answered 200")

    assert [worker.post(sent).ok()["outcomes"][0]["code"] for sent in signed] == [None] * len(signed)
    assert flood.poll() is None, flood.output
    flood.destroy()
    receipt = market.creator.commit(*[{"op": "approve_result", "job": job} for job in jobs])
    (record,) = worker.read("balance", address=worker.address)["workers"]
    assert (record["completed"], record["expired"], record["slashed"], receipt["outage_ms"]) == (3, 0, "0", 0)
