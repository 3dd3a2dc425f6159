"""Files in a creator's payloads and results, and what else long jobs need."""

import asyncio
import gc
import os
from pathlib import Path

import numpy
import pytest

import piecework
from piecework import File
from piecework.client.map import run
from piecework.engine.requests import MOST_FILES
from piecework.local.scratch import Scratch
from piecework.protocol.attachments import PARTS_NEED, FileRef, WrongHash
from piecework.protocol.queries import JobNews, SendHeartbeat
from tests.client.scene import RENT, Raw
from tests.support.processes import eventually

LARGE = 9 << 20


@pytest.fixture
def file_of(tmp_path):
    def make(content, name=None):
        (path := tmp_path / f"{os.urandom(4).hex()}.txt").write_bytes(content)
        return File(path, name)

    return make


def copies_on_disk():
    return len(list(Scratch("probe").path.parent.glob("*/content*")))


def test_a_paid_file_outlives_its_job_and_its_client(scene, file_of):
    scene.hand().serve(lambda payload: {"out": file_of(payload["in"].size * b"y", "out.mp4")})
    market = scene.connect()
    job = market.post("work", {"in": file_of(b"abc")}, reward=1, queue=scene.queue)
    result = job.result(timeout=60)["out"]
    job.approve()
    job.close()
    market.close()
    assert (result.name, Path(result).suffix, Path(result).read_bytes()) == ("out.mp4", ".mp4", b"yyy")


def test_a_local_copy_goes_with_the_last_handle_on_it(plain, file_of):
    plain.hand().serve(lambda _: file_of(b"result"))
    file = plain.post(reward=1).result(timeout=60)
    path = Path(file)
    gc.collect()
    assert path.exists()
    del file
    gc.collect()
    assert not path.exists()


def test_a_worker_that_cannot_read_parts_is_not_given_them(plain):
    hand = plain.hand()
    with_parts, without = plain.post([b"x"], reward=2, needs={"gpu": "a100"}), plain.post("x", reward=1)
    claim = {"queue": plain.queue, "limit": 9}
    assert hand.send("claim_job", **claim, offers={"gpu": "a100"})["jobs"] == [without.id]
    assert hand.send("claim_job", **claim, offers=PARTS_NEED)["jobs"] == []
    assert hand.send("claim_job", **claim, offers={"gpu": "a100"} | PARTS_NEED)["jobs"] == [with_parts.id]


def test_a_payload_that_is_read_back_downloads_on_first_use(plain, file_of):
    first = plain.post(file_of(b"video"), reward=1)
    before, found = copies_on_disk(), plain.market.job(first.id).payload
    passed_on = plain.post([found], reward=1)
    assert copies_on_disk() <= before
    assert Path(plain.market.job(passed_on.id).payload[0]).read_bytes() == b"video"

    async def on_the_loop():
        async with piecework.connect_async(plain.url, plain.key) as market:
            file = (await market.job(first.id)).payload
            with pytest.raises(RuntimeError, match="to_thread"):
                file.open()
            return await asyncio.to_thread(lambda: Path(file).read_bytes())

    assert asyncio.run(on_the_loop()) == b"video"


def test_a_large_value_arrives_as_it_was_sent(plain):
    plain.hand().serve(lambda text: {"length": len(text), "echo": text.encode()})
    job = plain.post("x" * LARGE, reward=1)
    assert job.result(timeout=60) == {"length": LARGE, "echo": b"x" * LARGE}
    assert plain.market.job(job.id).payload == "x" * LARGE


def test_a_named_run_over_files_pays_once(remote, file_of):
    remote.hand().serve(lambda row: file_of(row["model"].size * row["n"] * b"r"))
    model = file_of(b"weights")
    for _ in range(2):
        jobs = remote.map([{"model": model, "n": n} for n in range(5)], reward=1, name="n")
        assert [len(Path(job.result()).read_bytes()) for job in jobs] == [0, 7, 14, 21, 28]
    assert remote.spent() == 5 * (1 + RENT)


def test_a_batch_names_no_more_files_than_a_transaction_may():
    shared = [FileRef(b"%d" % number, 1) for number in range(40)]
    assert run._fitting_one_batch([shared] * 1000) * 40 <= MOST_FILES


def test_an_async_source_may_give_files(plain, file_of):
    async def source():
        for payload in (file_of(b"a"), "plain", file_of(b"bc")):
            yield payload

    plain.hand().serve(lambda payload: getattr(payload, "size", None))
    jobs = plain.awaited(plain.key).map("work", source(), reward=1, queue=plain.queue)
    assert [job.result() for job in jobs] == [1, None, 2]


def test_results_that_wait_for_a_slow_reader_take_bounded_disk(plain, file_of, monkeypatch):
    monkeypatch.setattr(run, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(run, "_DISK_PER_MEMORY", 1)
    monkeypatch.setattr(run, "_BATCH_FILE_BYTES", 1)
    plain.hand().serve(lambda n: file_of(bytes([n]) * 10_000))
    gc.collect()
    before, jobs = copies_on_disk(), plain.map(range(20), reward=1, verify=False)
    next(jobs)
    eventually(lambda: plain.counts() == {"completed": 20})
    assert copies_on_disk() - before <= 9
    assert [Path(job.result()).read_bytes()[0] for job in jobs] == list(range(1, 20))


@pytest.mark.parametrize("form", ["file", "array"])
def test_spot_checks_catch_a_false_file_or_array(plain, file_of, form):
    def answer(n):
        return file_of(b"%d" % n) if form == "file" else {"vector": numpy.array([n, numpy.nan])}

    liar = plain.hand(max_active=2).serve(lambda row: answer(-1))
    jobs = plain.map([[n, b""] for n in range(6)], reward=1, verify=1)
    honest = [plain.hand(max_active=1) for _ in range(2)]
    for hand in honest:
        hand.serve(lambda row: answer(row[0]))
    done = list(jobs)
    assert liar.seen
    assert {job.worker for job in done} <= {hand.address for hand in honest}


def test_the_seats_of_an_auction_agree_on_a_file_by_its_content(plain, file_of):
    task = plain.auction(file_of(b"in"), price=1, seats=2, agree=2, bidding=60)
    hands = [plain.hand(), plain.hand()]
    seats = [hand.send("place_bid", task=task.id, price=10**6, offers=PARTS_NEED)["job"] for hand in hands]
    task.close_bidding()
    for hand, seat in zip(hands, seats, strict=True):
        hand.answer(seat, file_of(b"same"))
    assert Path(task.result(timeout=60)).read_bytes() == b"same"
    assert Path(plain.market.task(task.id).jobs[0].payload).read_bytes() == b"in"


def test_a_result_whose_parts_make_no_sense_is_disputed(plain):
    header = b'{"value": 1, "parts": [{"type": "bytes", "path": [3], "size": 0}]}\n'
    plain.hand().serve(lambda _: Raw(bytes(16) + b"p" + header))
    assert [job.state for job in plain.map([1], reward=1)] == ["disputed"]


def test_nobody_is_paid_for_a_file_that_does_not_match_its_hash(plain, served, file_of):
    hand, content = plain.hand(), os.urandom(5000)
    job = plain.post(reward=1)
    hand.answer(*hand.claim(), file_of(content))
    (stored,) = [path for path in served.home.rglob("*") if path.is_file() and path.stat().st_size == 5000]
    stored.chmod(0o600)
    stored.write_bytes(content[::-1])
    for call in (job.result, job.approve):
        with pytest.raises(WrongHash):
            call()
    assert job.state == "submitted"


def test_a_download_that_was_left_behind_is_taken_over_once():
    first = Scratch(label := os.urandom(8).hex())
    (first.path / "part").write_bytes(b"half")
    assert not any((while_owned := Scratch(label, resume=True)).path.iterdir())
    first.leave_behind()
    second, third = Scratch(label, resume=True), Scratch(label, resume=True)
    assert [len(list(one.path.iterdir())) for one in (second, third, while_owned)] == [1, 0, 0]


def test_a_running_job_is_watched_and_cancelled(scene):
    job, hand = scene.post(reward=2, needs={"vram_gb": 40}, heartbeat=30), scene.hand()
    assert "worker" in job.why()
    offers = {"vram_gb": 80}
    hand.send("claim_job", job=job.id, holder="h", heartbeats=True, offers=offers)
    news = JobNews(job.id, 0.4, "first pass", 0, ["one", "two"])
    hand.client.read(SendHeartbeat(scene.queue, ("h",), offers=offers, started=(job.id,), news=[news]))

    assert (job.state, job.progress, job.why()) == ("claimed", (0.4, "first pass"), None)
    assert [(seen.address, seen.offers) for seen in scene.market.online(scene.queue)] == [(hand.address, offers)]
    assert list(job.logs()) == ["one", "two"]
    following = job.logs(follow=True)
    assert next(following) == "one"
    with pytest.raises(piecework.Refused):
        job.cancel()
    job.cancel(running=True)
    assert list(following) == ["two"]
    assert (job.state, scene.spent()) == ("cancelled", 1 + RENT)
