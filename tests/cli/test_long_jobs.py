"""Files, progress, logs, cancelling and needs, with a real worker."""

import json
import os
import signal

from piecework.protocol.limits import MAX_ATTACHMENT_BYTES

HANDLERS = """
import pathlib, time
import piecework

worker = piecework.Worker(offers={"gpu": "a100", "vram_gb": 80})

@worker.handler("reverse")
def reverse(payload):
    file = payload["video"] if isinstance(payload, dict) else payload
    if isinstance(file, bytes):
        return file[::-1]
    path = piecework.current_job().folder / "out.bin"
    path.write_bytes(pathlib.Path(file).read_bytes()[::-1])
    return {"video": piecework.File(path)} if isinstance(payload, dict) else piecework.File(path)

@worker.handler("endless")
def endless(payload):
    piecework.current_job().progress(0.4, "first\\x1b pass")
    piecework.current_job().log("begun\\x1b[2J")
    time.sleep(600)
"""


def start_worker(cli, site):
    (site.folder / "handlers.py").write_text(HANDLERS)
    return site.start("worker", "handlers:worker", "--queue", cli.queue)


def test_large_files_go_both_ways_in_post_and_in_a_folder(cli, site, monkeypatch):
    start_worker(cli, site)
    monkeypatch.chdir(site.folder)
    (inputs := site.folder / "in").mkdir()
    (inputs / "large.bin").write_bytes(large := os.urandom(MAX_ATTACHMENT_BYTES + 1))
    (inputs / "small.txt").write_text("abc")
    post = ("post", "reverse", "--reward", 1, "--wait")

    assert cli.in_queue(*post, "--file", "in/large.bin").raw == large[::-1]
    id = cli.in_queue(*post, "--attach", "video=in/small.txt", "-o", "saved", "--json").json["id"]
    name = json.loads((site.folder / "saved" / "value.json").read_text())["video"]
    assert (site.folder / "saved" / name).read_text() == "cba"
    assert "(the file small.txt, 3 bytes)" in cli("job", "show", id).out

    for spent in ("2", "0"):
        assert f"spent {spent} CR" in cli.in_queue("map", "reverse", "in", "--reward", 1, "-o", "out").err
    assert (site.folder / "out" / "large.bin").read_bytes() == large[::-1]
    assert (site.folder / "out" / "small.txt").read_text() == "cba"


def test_a_job_says_why_it_waits_then_how_far_it_is_and_is_cancelled_while_it_runs(cli, site):
    options = ("--reward", 1, "--queue", cli.queue, "--heartbeat", "30s", "--needs", "vram_gb=40")
    waiting = site.start("post", "endless", "--wait", *options)
    waiting.wait_for("Still waiting")
    (id,) = (job["id"] for job in cli.in_queue("job", "list", "--json").json)
    worker, following = start_worker(cli, site), site.start("job", "logs", id, "--follow")
    waiting.wait_for("40% first\\x1b pass")
    waiting.wait_for("  | begun\\x1b[2J")

    shown = " ".join(cli("job", "show", id).out.split())
    assert "heartbeat 30s needs vram_gb=40 progress 40% first\\x1b pass" in shown
    (online,) = cli.in_queue("online").out.splitlines()[1:]
    assert online.split()[1:] == ["default", "online", "1/1", "0", "reverse,", "endless", "gpu=a100", "vram_gb=80"]
    too_large = cli.in_queue("post", "endless", "--reward", 1, "--needs", "vram_gb=81").out.strip()
    assert "lacks vram_gb=81" in cli.job(too_large)["waiting"]

    waiting.send_signal(signal.SIGINT)
    assert waiting.wait() == 130
    cli("job", "cancel", id, expect=1)
    cli(*waiting.output.splitlines()[-1].split("piecework ")[1].split())
    worker.wait_for(f"Stopped job {id}")
    assert (following.wait(), following.output) == (0, "begun\\x1b[2J\n")
    assert "cancelled while running" in cli("job", "show", id).out
    assert cli.in_queue("stake", "show", "--json").json["earned"] == "0.5"


def test_cancelling_all_takes_running_jobs_only_when_asked(cli):
    cli.register("alice")
    cli("job", "claim", running := cli.post(), key="alice")
    cli.post()
    assert "1 job cancelled" in cli("job", "cancel", "--all").err
    assert cli.job(running)["state"] == "claimed"
    assert "1 job cancelled" in cli("job", "cancel", "--all", "--running").err
    assert cli.job(running)["state"] == "cancelled"
