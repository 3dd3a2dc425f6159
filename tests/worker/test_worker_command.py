"""`piecework worker`, with programs and with modules, and `piecework demo`."""

import shutil
import signal
from decimal import Decimal

import pytest

from piecework import JobFailed
from tests.support.processes import eventually
from tests.support.worker_harness import is_running


def test_a_program_gets_the_payload_as_it_is_and_no_shell(harness):
    harness.command("--kind", "cat", "--output", "bytes", "--", "sh", "-c", 'printf %s "$0"; cat', "$HOME;")
    large = bytes(range(256)) * 8000
    for payload, stdin in [("é\r\n", "é\r\n".encode()), (large, large), ({"a": [1]}, b'{"a":[1]}'), (None, b"")]:
        assert harness.post("cat", payload).result(60) == b"$HOME;" + stdin


def test_what_goes_wrong_in_a_program_reaches_the_creator(harness):
    harness.command("--kind", "sh", "--output", "json", "--", "sh")
    for script, reason in {
        "seq 100000 >&2; echo last words >&2; exit 7": r"(?s)exited with status 7: .*100000\nlast words$",
        "yes": "limit of 256 MiB",
        "echo '{'": "not json",
        "kill -9 $$": "killed by signal 9",
        "sleep 600 & echo $! > sleeper; wait": "still running",
    }.items():
        with pytest.raises(JobFailed, match=reason) as raised:
            harness.post("sh", script, max_retries=0, timeout=3 if "sleep" in script else 60).result(60)
        assert len(raised.value.error) <= 2000
        job = harness.post("sh", 'echo "[$PIECEWORK_JOB_ID, null]"; exit\n' + "#" * 200_000)
        assert job.result(60) == [job.id, None]
    eventually(lambda: not any(map(is_running, harness.marks("sleeper"))))
    assert harness.record().slashed == 0


def test_a_program_is_done_when_it_exits_whatever_it_leaves_running(harness):
    harness.command("--kind", "sh", "--", "sh")
    for script, output in {
        "sleep 600 >/dev/null & echo done": "done\n",
        "exec 3<&0; sleep 600 <&3 >/dev/null & echo unread; exit\n" + "#" * 200_000: "unread\n",
        "echo early; exec >&-; sleep 0.1; seq 100000 >&2": "early\n",
        "(sleep 0.1; echo late) &": "late\n",
    }.items():
        assert harness.post("sh", script, timeout=10, max_retries=0).result(60) == output
    with pytest.raises(JobFailed, match="status 3: last words"):
        harness.post("sh", "sleep 600 >&- & echo last words >&2; exit 3", timeout=10, max_retries=0).result(60)


def test_a_failing_program_that_prints_only_to_stdout_is_heard(harness):
    harness.command("--kind", "sh", "--", "sh")
    with pytest.raises(JobFailed, match="status 2: no such model"):
        harness.post("sh", "echo no such model; exit 2", max_retries=0).result(60)


def test_a_module_is_loaded_and_options_override_it(harness):
    harness.write("""
        @worker.handler("double")
        def double(number):
            return 2 * number
    """)
    cheap = harness.post("double", 1, reward="0.1")
    worker = harness.command("handlers:worker", "--stake", "33", "--min-reward", "0.5", "--bid", "0.3")
    assert harness.post("double", 2, reward="0.5").result(60) == 4
    task = harness.auction("double", 3)
    assert eventually(lambda: task.bids)[0].price == Decimal("0.3")
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert (harness.record().stake, harness.job_record(cheap).state) == (33_000_000, "open")
    assert harness.operator.address in worker.output and "10% of the stake" in worker.output


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["wc", "-w"], 2, "--help"),
        (["nowhere:worker"], 2, "no module 'nowhere'"),
        (["json:loads"], 2, "no piecework.Worker"),
        (["--kind", "k", "--", "wc -w"], 1, "No shell"),
        (["--kind", "k", "--stake", "1", "--", "cat"], 1, "asks a stake of 10 CR"),
        (["--kind", "k", "--stake", "99999", "--", "cat"], 1, "the stake"),
    ],
)
def test_mistakes_are_explained(harness, arguments, code, said):
    worker = harness.command(*arguments, wait=False)
    assert worker.wait(60) == code
    assert said in worker.output and "Traceback" not in worker.output


def test_reload_starts_the_changed_code_and_ends_on_a_signal(harness):
    script = harness.write("worker.handler('say')(lambda _: ['old', os.getppid()])")
    worker = harness.command(f"{script}:worker", "--reload")
    assert harness.post("say").result(60)[0] == "old"
    # The edit keeps the file's size and time, which is all that Python compares before it runs cached bytecode.
    source, edited = harness.site.folder / script, harness.site.folder / "edited"
    edited.write_text(source.read_text().replace("'old'", "'new'"))
    shutil.copystat(source, edited)
    edited.replace(source)
    eventually(lambda: worker.output.count("Working on") == 2)
    said, pid = harness.post("say").result(60)
    worker.send_signal(signal.SIGTERM)
    assert (said, worker.wait(60)) == ("new", 0) and "Traceback" not in worker.output
    eventually(lambda: not is_running(pid))


def test_the_demo_pays_the_honest_and_slashes_the_others(site):
    output = site.run("demo").stdout
    rows = {line.split()[0]: line.split() for line in output.partition("WHO")[2].splitlines()[1:7]}
    assert "The answer is 348,513." in output and "16 of 16" in output
    assert "written no check" in output and "The run blocked liar." in output
    assert Decimal(rows["honest"][-1]) > 0 == Decimal(rows["honest"][3])
    assert Decimal(rows["mortal"][3]) > 0 > Decimal(rows["liar"][-1])
    assert sum(Decimal(row[-1]) for row in rows.values()) == 0
    assert not site.home.exists()
