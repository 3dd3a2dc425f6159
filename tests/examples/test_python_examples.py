"""The examples, as examples/README.md runs them."""

import io
import json
import signal
import sys
from decimal import Decimal
from pathlib import Path

import numpy
from PIL import Image

from piecework.local.home import create_key
from piecework.protocol.queries import GetHistory, ListJobs, ListWorkers
from tests.support.processes import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


def start_worker(site, example, **settings):
    return site.spawn(sys.executable, "-B", EXAMPLES / example / "worker.py", env=site.env | settings)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_thumbnails(site):
    site.serve()
    start_worker(site, "thumbnails")
    photos, thumbs = site.folder / "photos", site.folder / "thumbs"
    (photos / "trip").mkdir(parents=True)
    Image.new("RGB", (800, 400), "red").save(photos / "wide.png")
    Image.new("RGB", (300, 600), "blue").save(photos / "trip" / "tall.jpg")
    (photos / "notes.txt").write_text("not an image")

    done = site.run("map", "thumbnail", "photos", "--reward", "0.01", "-o", "thumbs", "--max-retries", "0", expect=1)

    assert "2 of 3 rows done, 1 failed. This run spent 0.02 CR." in done.stderr
    with Image.open(thumbs / "wide.png") as wide, Image.open(thumbs / "trip" / "tall.jpg") as tall:
        assert (wide.format, wide.size, wide.getpixel((5, 5))) == ("PNG", (128, 64), (255, 0, 0))
        assert (tall.format, tall.size) == ("JPEG", (64, 128))
    assert not (thumbs / "notes.txt").exists()


def test_agreement(site):
    site.serve()
    bidders = {"first": {"BID": "0.02"}, "second": {"BID": "0.03"}, "third": {"BID": "0.01", "CARELESS": "1"}}
    addresses = {name: create_key(name).address for name in bidders}
    with site.connect("operator") as operator:
        for name, settings in bidders.items():
            operator.mint(addresses[name], 50)
            start_worker(site, "agreement", PIECEWORK_KEY=name, **settings)
        eventually(lambda: sum(worker.registered for worker in operator.read(ListWorkers()).workers) == 3)

        texts = EXAMPLES / "agreement" / "texts.txt"
        site.run("map", "keywords", texts, "--price", "0.05", "--agree", "2", "--bidding", "5s", "-o", "out.jsonl")

        assert [line["result"] for line in lines_of(site.folder / "out.jsonl")] == [
            ["bridge", "river"],
            ["bread", "flour"],
            ["comet", "orbit"],
            ["station", "train"],
        ]
        disputed = operator.read(ListJobs(states=("disputed",))).jobs
        assert [job.worker for job in disputed] == [addresses["third"]] * 4
    with site.connect("second") as second:
        assert second.balance() == 30 + 4 * Decimal("0.03")


def assert_similar_texts_are_closest(vectors):
    """The first two of the pipeline's texts are about a cat, and the last two about interest rates."""
    assert (vectors.shape, vectors.dtype) == ((4, 384), "float32")
    assert numpy.argsort(vectors @ vectors.T)[:, -2].tolist() == [1, 0, 3, 2]


def test_long_jobs_and_a_scheduled_pipeline_that_outlives_its_server(site):
    server, texts = site.serve(), EXAMPLES / "pipeline" / "texts.txt"
    with site.connect("operator") as operator:
        embedder = create_key("embedder").address
        operator.mint(embedder, 20)
    planner = site.spawn(sys.executable, "-B", EXAMPLES / "pipeline" / "planner.py")
    paths = json.dumps({"texts": str(texts), "vectors": "vectors.npy"})
    # The budget is that of one tick.
    terms = ("--reward", "0.01", "--budget", "0.01", "--review", "0", "--workers", "default")
    site.run("schedule", "add", "often", "split", paths, "--payload-json", "--cron", "* * * * * *", *terms)

    def stages():
        with site.connect() as market:
            return [(job.kind, job.state) for job in reversed(market.read(ListJobs()).jobs)]

    eventually(lambda: ("split", "completed") in stages())
    assert stages() == [("split", "completed"), *[("embed", "open")] * 4, ("merge", "open")]
    server.destroy()
    server = site.serve(port=server.port)
    planner.send_signal(signal.SIGINT)
    assert planner.wait(60) == 0
    embedding = start_worker(site, "long_jobs", PIECEWORK_KEY="embedder")
    eventually(lambda: embedding.poll() is not None or stages().count(("embed", "completed")) == 4, timeout=150)
    assert embedding.poll() is None, embedding.output
    server.destroy()
    site.serve(port=server.port)
    site.spawn(sys.executable, "-B", EXAMPLES / "pipeline" / "planner.py")
    eventually(lambda: ("merge", "completed") in stages())

    assert_similar_texts_are_closest(merged := numpy.load(site.folder / "vectors.npy"))
    with site.connect() as market:
        earned = {each.address: (each.completed, each.earned) for each in market.read(ListWorkers()).workers}
        paid = [event for moment in market.read(GetHistory(address=market.account)).moments for event in moment.events]
    assert len(stages()) == 6 and earned[embedder] == (4, 40_000)
    assert [(event.job, event.amount) for event in paid if event.what == "paid"] == [(1, 10_000), (6, 10_000)]

    options = ("--needs", "model=all-MiniLM-L6-v2", "--reward", "2", "--timeout", "2h", "--wait")
    done = site.run("post", "embed-file", "--file", texts, *options, text=False)
    assert numpy.allclose(numpy.load(io.BytesIO(done.stdout)), merged, atol=1e-5)
