"""The examples, as examples/README.md runs them."""

import json
import subprocess
import sys
import threading
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from piecework.local.home import create_key
from piecework.protocol.queries import ListJobs, ListWorkers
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


@pytest.fixture
def serve_folder():
    servers = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.asked.append(self.path)

    def serve(folder):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        server.asked, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def test_long_jobs(site, serve_folder):
    site.serve()
    example, corpus = EXAMPLES / "long_jobs", site.folder / "corpus"
    (corpus / "moved").mkdir(parents=True)
    english, german = "The brothers think that nothing should change.\n", "Ich habe den Schlüssel nicht gefunden.\n"
    french = "Nous avons des amis dans le sud de la France.\n"
    # Blank lines take it past the limit for a payload, and take little time.
    (corpus / "big one.txt").write_text(english * 300 + (" " * 1023 + "\n") * 9000 + german * 200, encoding="utf-8")
    (corpus / "small.txt").write_text(french * 3 + english, encoding="utf-8")
    allowed, other = serve_folder(corpus), serve_folder(corpus)
    subprocess.run([sys.executable, example / "model.py", site.folder / "model.json"], check=True)
    worker = start_worker(site, "long_jobs", MODEL="model.json", ALLOWED_ORIGIN=allowed.origin)
    listed = subprocess.check_output([sys.executable, example / "list_inputs.py", corpus, allowed.origin], text=True)
    big, small = map(json.loads, listed.splitlines())
    refused = [
        small | {"sha256": big["sha256"]},
        small | {"url": f"{other.origin}/small.txt"},
        small | {"url": f"{allowed.origin}/moved"},
    ]
    (site.folder / "in.jsonl").write_text(listed + "".join(json.dumps(row) + "\n" for row in refused))

    options = ("--reward", "0.5", "--timeout", "2h", "--max-retries", "0")
    site.run("map", "languages", "in.jsonl", *options, "-o", "out.jsonl", expect=1)

    lines = lines_of(site.folder / "out.jsonl")
    assert [line["result"] for line in lines[:2]] == [{"english": 300, "german": 200}, {"french": 3, "english": 1}]
    for line, cause in zip(lines[2:], ("does not match the hash", "fetches only from", "answered 301"), strict=True):
        assert cause in line["error"]
    assert other.asked == []
    assert worker.output.count("Loaded a model of 3 languages.") == 1
