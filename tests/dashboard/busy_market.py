"""One market with something of everything, for the tests that only read."""

import io
import json
import struct
import wave
import zlib
from pathlib import Path

import piecework
from piecework.protocol.instructions import FailJob
from piecework.protocol.limits import DAY, HOUR, MINUTE
from piecework.protocol.queries import JobNews, ListJobs, ListRuns, ReportRun, SendHeartbeat
from piecework.protocol.replies import RunFailure
from tests.dashboard.harness import CR
from tests.support.answers import answer
from tests.support.processes import eventually

MARKUP = '"\'></pre><img class=injected src=x onerror="window.ran=1"><script>window.ran=1</script>'
SVG = '<svg xmlns="http://www.w3.org/2000/svg" class="injected" onload="window.ran=1"/>'
FILE_NAME = '"><img class=injected src=x onerror=ran=1> é.html'
LINK = 'https://example.org/"onfocus="window.ran=1"autofocus><img/class=injected>'
LINES = "".join(f"line {number}\n" for number in range(1, 261))
ROWS = [{"id": number, "name": f"customer {number}"} for number in range(80)]
# A task's three results, and the lines that its page marks as removed and added.
DIFFERENCES = {
    "a dropped line": (["a\nb\nc\n", "a\nb\nc\n", "a\nc\n"], ["b"], []),
    "a last newline": (["a\n", "a\n", "a"], ["a\\n"], ["a"]),
    "CRLF": (["a\nb", "a\nb", "a\r\nb"], ["a"], ["a\\r"]),
    "line 250": ([LINES, LINES, LINES.replace("line 250", "line X")], ["line 250"], ["line X"]),
    "true and 1": ([[True], [True], [1]], ["true"], ["1"]),
    "markup": (["a", "a", SVG], ["a"], [SVG]),
    "the order of keys": ([{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0, "b": 2}], [], []),
}


def _png(width, height):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head, pixels = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), zlib.compress(bytes((width + 1) * height))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def _wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000 * seconds))
    return file.getvalue()


class BusyMarket:
    """`jobs` and `tasks` have the ids, by what each is an example of. Only `w1` is online."""

    def __init__(self, harness, site):
        self.harness, self.site, self.jobs, self.tasks = harness, site, {}, {}
        for name in ("alice", "bob", "w1", "w2", "w3"):
            harness.operator.send("name_member", member=harness.address(name), name=name)
        harness.operator.send("set_access", queue="default", worker=harness.address("never staked"), allowed=True)
        for add in (self._disputes, self._failures, self._run, self._tasks, self._evidence, self._live_work):
            add()

    def _claimed(self, name, worker, creator="alice", payload="question", **options):
        job = self.harness.client(creator).post("ask", payload, reward="1", **options)
        self.harness.client(worker).send("claim_job", job=job.id, holder="rig")
        self.jobs[name] = job.id
        return job

    def _disputes(self):
        harness = self.harness
        for name, creator in (("lapsed", "bob"), ("open dispute", "bob"), ("lost", "alice")):
            job = self._claimed(name, "w3", creator)
            answer(harness.client("w3"), job.id, "wrong")
            job.dispute(MARKUP)
        harness.client("judge").send("resolve_dispute", job=self.jobs["lost"], worker_wins=False)
        harness.box.advance(ms=8 * DAY)
        harness.operator.send("expire_dispute", job=self.jobs["lapsed"])

    def _failures(self):
        harness = self.harness
        answer(harness.client("w1"), self._claimed("failed", "w1", max_retries=0).id, MARKUP, FailJob)
        late, taken_over = self._claimed("timed out", "w1", max_retries=1), self._claimed("taken over", "w3")
        answer(harness.client("w1"), late.id, "out of memory", FailJob)
        harness.box.advance(ms=MINUTE)
        harness.client("w2").send("claim_job", job=late.id)
        self.tasks["no bids"] = harness.alice.auction("ocr", price="1", bidding=60).id
        harness.box.advance(ms=10 * MINUTE)
        harness.operator.send("failed_bids", task=self.tasks["no bids"])
        for job in (late, taken_over):
            harness.operator.send("reclaim_expired", job=job.id)
        harness.client("w1").send("claim_job", job=taken_over.id)
        answer(harness.client("w1"), taken_over.id, "done")
        taken_over.approve()

    def _run(self):
        """A real `piecework map` of 20 rows, of which 4 fail. `halfway` is the Overview while it waits."""
        harness, site, worker = self.harness, self.site, self.harness.client("w1")
        key_file = harness.write_key("alice", site.folder)
        (site.folder / "rows.txt").write_text("".join(f"row {number}\n" for number in range(20)))
        options = ("--reward", "0.01", "--no-verify", "--max-retries", 0, "-o", "out.jsonl")
        run = site.start("map", "word-count", "rows.txt", *options, "--url", harness.listener.url, "--key", key_file)
        eventually(lambda: run.poll() is not None or harness.alice.read(ListRuns()).runs)
        self.halfway = harness.visitor("alice").read()
        eventually(lambda: len(worker.read(ListJobs(kind="word-count")).jobs) == 20)
        for job in worker.read(ListJobs(kind="word-count")).jobs:
            worker.send("claim_job", job=job.id)
            answer(worker, job.id, *((2,) if job.id % 5 else ("no such column", FailJob)))
        run.wait(60)

    def _tasks(self):
        harness, workers = self.harness, [self.harness.client(name) for name in ("w1", "w2", "w3")]
        for name, (results, _, _) in DIFFERENCES.items():
            id = self.tasks[name] = harness.alice.auction("render", "scene", price="0.01", bidding=60).id
            jobs = [worker.send("place_bid", task=id, price=CR // 100)["job"] for worker in workers]
            harness.alice.send("close_bidding", task=id)
            for worker, job, result in zip(workers, jobs, results, strict=True):
                answer(worker, job, result)

    def _evidence(self):
        (page := self.site.folder / "page").write_text(MARKUP)
        files = {MARKUP: piecework.File(page, FILE_NAME), "clip": piecework.File(Path(__file__).with_name("clip.webm"))}
        results = {"image": _png(40, 30), "audio": _wav(2), "json": ROWS, "lines": LINES, "svg": SVG.encode()}
        results |= {"bytes": "naïve text\n".encode(), "files": MARKUP}
        results |= {f"large {number}": "word " * 500_000 + "the end" for number in range(4)}
        for name, result in results.items():
            payload = files if name == "files" else name
            self.jobs[name] = self.harness.submitted(payload, result, "0.01", idempotency_key=name + SVG).id

    def _live_work(self):
        harness, alice = self.harness, self.harness.alice
        running = self._claimed("running", "w1", timeout=2 * HOUR / 1000)
        self.jobs["later"] = alice.post("merge", reward="1", after=[running]).id
        self.jobs["mistyped"] = alice.post("wordcount", reward="1", needs={"gpu": SVG[:60]}).id
        harness.client("bob").send("publish_kind", kind="ask", description=MARKUP, example=json.dumps(SVG), link=LINK)
        alice.send(
            "create_schedule", queue="default", name="nightly", kind="ask", reward=CR, budget=9 * CR, cron="0 3 * * *"
        )
        harness.client("w2").read(SendHeartbeat("default", ("laptop",), ("ask",)))
        harness.box.advance(ms=MINUTE)
        harness.client("w2").read(SendHeartbeat("default", ("laptop",), ("ask",), leaving=True))
        news = [JobNews(running.id, 0.4, MARKUP, lines=("first line", MARKUP))]
        kinds = ("a1", "a2", "a3", "a4", "ask", "word-count")
        harness.client("w1").read(
            SendHeartbeat("default", ("rig",), kinds, offers={"gpu": MARKUP[:60]}, started=(running.id,), news=news)
        )
        texts = {"name": MARKUP, "why": f"`{MARKUP}`", "failures": (RunFailure(MARKUP, 1),)}
        alice.read(ReportRun(id="odd", at_ms=harness.box.now, queue="default", kind="odd", state="stopped", **texts))
