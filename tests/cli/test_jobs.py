import base64
import os
import pty
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import piecework
from piecework.protocol.instructions import CreateJob
from piecework.protocol.limits import MAX_PAGE
from tests.support.processes import PIECEWORK, eventually


def answer_one(queue, result, *, reason=None):
    """As alice, while the test waits in `post`."""
    with piecework.connect(key="alice") as market:
        (id,) = eventually(lambda: market.send("claim_job", queue=queue)["jobs"])
    action = ["fail", str(id), "--reason", reason] if reason else ["submit", str(id), "--file", "-"]
    subprocess.run([*PIECEWORK, "job", *action, "--key", "alice"], input=result, check=True, capture_output=True)


def test_wait_prints_the_exact_result_and_pays(cli):
    cli.register("alice")
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(answer_one, cli.queue, b"\xff\x1b[2J\r\n")
        assert cli.in_queue("post", "echo", "hi", "--reward", "1", "--wait").raw == b"\xff\x1b[2J\r\n"
        worker.result()
    assert cli.wallet("alice") == "81"


def test_wait_reports_the_workers_error(cli):
    cli.register("alice")
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(answer_one, cli.queue, b"", reason="no \x1b[2Jdisk")
        failed = cli.in_queue("post", "echo", "--reward", "1", "--max-retries", "0", "--wait", expect=1)
        worker.result()
    assert failed.out == ""
    assert "no \\x1b[2Jdisk" in failed.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_wait_says_that_nobody_is_there_and_a_signal_cancels(cli, site, stop):
    posting = site.start("post", "echo", "--reward", "1", "--queue", cli.queue, "--wait")
    posting.wait_for("No worker for echo is online")
    posting.send_signal(stop)
    assert posting.wait() == 128 + stop
    assert "Traceback" not in posting.output
    assert [job["state"] for job in cli.in_queue("job", "list", "--json").json] == ["cancelled"]


def test_needs_are_read_also_where_pydantic_is_loaded(cli):
    pytest.importorskip("pydantic")
    assert cli.job(cli.post("--needs", "gpu=a100", "--needs", "vram_gb=40"))["needs"] == {"gpu": "a100", "vram_gb": 40}


def test_ctrl_c_leaves_a_job_that_a_worker_holds(cli, site):
    cli.register("alice")
    # Only a claim on the whole queue shows that a worker is there.
    cli.post()
    cli.in_queue("job", "claim", key="alice")
    posting = site.start("post", "echo", "--reward", "1", "--queue", cli.queue, "--wait")
    posting.wait_for("is busy")
    id = int(cli.in_queue("job", "claim", key="alice").out)
    posting.send_signal(signal.SIGINT)
    assert posting.wait() == 130
    assert f"Job {id} is claimed, so it cannot be cancelled" in posting.output


def test_a_terminal_gets_no_escape_from_a_result(cli):
    cli.register("alice")
    id = cli.submitted("a\x1b[2Jb")
    assert cli("job", "result", id).raw == b"a\x1b[2Jb"
    screen, terminal = pty.openpty()
    subprocess.run([*PIECEWORK, "job", "result", str(id)], stdout=terminal, check=True)
    assert os.read(screen, 100) == b"a\\x1b[2Jb\r\n"
    os.close(screen)
    os.close(terminal)
    assert "\x1b" not in cli("job", "show", id).out


def test_payloads(cli, tmp_path):
    (file := tmp_path / "input").write_bytes(b'\xef\xbb\xbf{"n": [1]}')

    def sent(*arguments):
        job = cli.job(cli.post(*arguments))
        return job.get("payload_type"), job.get("payload")

    assert sent() == (None, None)
    assert sent('{"n": 1}') == ("text", '{"n": 1}')
    assert sent("--payload-json", '{"n": 1}') == ("json", {"n": 1})
    assert sent("--file", file, "--payload-json") == ("json", {"n": [1]})
    assert sent("--file", file) == ("bytes", base64.b64encode(file.read_bytes()).decode())
    assert cli("job", "payload", cli.post("--file", file)).raw == file.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{", "--payload-json"], "is not JSON"),
        (["--file", "/dev/zero"], "over the limit of 8 MiB"),
        (["--file", "missing.txt"], "missing.txt: No such file"),
        (["\udcff"], "cannot be sent"),
        (["--timeout", "1s"], "at least 10s"),
        (["--priority", "256"], "priority"),
    ],
)
def test_a_bad_job_costs_nothing(cli, arguments, cause):
    assert cause in cli.in_queue("post", "echo", *arguments, "--reward", "1", expect=1).err
    assert cli.wallet() == "100"


def test_posts_options_reach_the_job(cli):
    options = ["--timeout", "90s", "--review", "1h", "--priority", "7", "--not-before", "2h", "--idempotency-key", "k"]
    job = cli.job(id := cli.post(*options))
    assert (job["timeout_ms"], job["review_ms"], job["priority"], job["reward"]) == (90_000, 3_600_000, 7, "1")
    assert job["not_before"] - job["created_ms"] > 7_000_000
    assert cli.post(*options) == id


def test_show_gives_each_key_what_it_may_see(cli):
    cli.register("alice")
    id = cli.submitted("the answer")
    assert cli.job(id)["result"] == "the answer"
    assert "result" not in cli.job(id, "judge")
    assert "result: not for this key to see" in cli("job", "show", id, key="bob").out

    cli("job", "dispute", id, "--reason", "wrong")
    seen = cli.job(id, "judge")
    assert (seen["payload"], seen["result"], seen["reason"]) == ("work", "the answer", "wrong")
    assert [event["what"] for event in seen["timeline"]] == ["posted", "claimed", "submitted", "disputed"]
    assert seen["due_ms"] > time.time() * 1000

    cli("job", "resolve", id, "--winner", "worker", key="judge")
    cli("job", "close", id)
    assert (cli.job(id)["state"], cli.job(id)["timeline"][-1]["what"]) == ("gone", "closed")
    assert "does not exist" in cli("job", "show", 10**9, expect=1).err


def test_a_worker_by_hand(cli):
    cli.register("alice")
    id = cli.post()
    cli.in_queue("job", "claim", "--kind", "other", key="alice", expect=1)
    assert cli.in_queue("job", "claim", "--kind", "echo", "--min-reward", "1", key="alice").out == f"{id}\n"
    deadline = cli.job(id)["due_ms"]
    cli("job", "extend", "--all", "--by", "1m")
    assert cli.job(id)["due_ms"] >= deadline + 60_000
    assert "to run" in cli("job", "reclaim", id, expect=1).err

    cli("job", "fail", "--all", "--reason", "tired", key="alice")
    assert cli.job(id)["error"] == "tired"
    cli("job", "claim", id, key="alice")
    cli("job", "submit", id, "[1]", "--attempt", "1", key="alice", expect=1)
    cli("job", "submit", id, "[1]", "--result-json", "--attempt", "2", key="alice")
    assert cli("job", "result", id).json == [1]
    cli("job", "dispute", id)
    assert "to run" in cli("job", "expire-dispute", id, expect=1).err


def test_an_arbiter_rules_on_many_at_once(cli):
    cli.register("alice")
    ids = [cli.submitted() for _ in range(3)]
    cli("job", "dispute", "--all", "--reason", "all wrong")
    cli("job", "resolve", "--all", "--winner", "worker", expect=1)
    cli("job", "resolve", ids[0], "--winner", "worker", key="judge")
    assert "2 jobs voted on" in cli("job", "resolve", "--all", "--winner", "creator", key="judge").err
    assert [cli.job(id)["state"] for id in ids] == ["completed", "expired", "expired"]


def test_one_refusal_stops_no_other(cli):
    mine, done = cli.post(), cli.post()
    cli("job", "cancel", done)
    outcomes = cli("job", "cancel", done, mine, "--json", expect=1).json
    assert [(outcome["job"], outcome["code"]) for outcome in outcomes] == [(done, "wrong_state"), (mine, None)]
    cli("job", "close", expect=2)
    cli("job", "close", mine, "--all", expect=2)
    cli("job", "close", "--all", "--queue", "misspelt", expect=1)


def test_lists_and_bulk_commands_go_past_one_page(cli):
    with piecework.connect() as market:
        ids = [outcome.job for outcome in market.send_all([CreateJob(cli.queue, "many", 1)] * 1500)]
    other = cli.post()

    first = cli("job", "list", "--mine", "--kind", "many", "--limit", "2")
    assert [int(line.split()[0]) for line in first.out.splitlines()[1:]] == [ids[-1], ids[-2]]
    assert f"--before {ids[-2]}" in first.err
    last = cli("job", "list", "--mine", "--before", ids[2], "--limit", "2", "--json")
    assert ([job["id"] for job in last.json], last.err) == ([ids[1], ids[0]], "")
    assert len(cli("job", "list", "--creator", "default", "--all", "--json").json) == 1501

    assert "1,500 jobs cancelled" in cli("job", "cancel", "--all", "--kind", "many").err
    assert [job["id"] for job in cli("job", "list", "--mine", "--state", "open", "--json").json] == [other]
    assert "1,500 jobs closed" in cli("job", "close", "--all").err
    assert cli.wallet() == "98.998"


def test_a_limit_holds_across_pages(cli):
    with piecework.connect() as market:
        posts = [CreateJob(cli.queue, "echo", 1)] * (MAX_PAGE + 2)
        newest_first = [outcome.job for outcome in reversed(market.send_all(posts))]
    for limit in range(MAX_PAGE - 1, MAX_PAGE + 4):
        listed = cli.in_queue("job", "list", "--json", "--limit", limit)
        assert [job["id"] for job in listed.json] == newest_first[:limit]
        more = f"There are more: add --before {listed.json[-1]['id']}, or --all.\n"
        assert listed.err == (more if limit < len(newest_first) else "")
