"""Real processes whose standard streams are closed, full, or a pipe that nobody reads."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import PIECEWORK, eventually, free_port

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="this needs /dev/full and /proc")


@pytest.fixture(autouse=True)
def _buffered(monkeypatch):
    """As by default, so that a write fails only when it is flushed, which may be at exit."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def redirected(redirections, *arguments):
    return ["sh", "-c", f'exec "$@" {redirections}', "sh", *PIECEWORK, *map(str, arguments)]


def finish(site, redirections, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": site.env, "text": True} | options
    return subprocess.run(redirected(redirections, *arguments), timeout=60, **options)


@needs_linux
@pytest.mark.parametrize(("redirection", "cause"), [(">&-", "it is closed"), (">/dev/full", "No space left on device")])
@pytest.mark.parametrize("command", ["balance", "statement --csv", "keys --json", "--help"])
def test_output_that_cannot_be_written_is_one_error(cli, site, redirection, cause, command):
    done = finish(site, redirection, *command.split())
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert done.stderr.startswith(f"error: cannot write to stdout: {cause}.")


@pytest.mark.parametrize("command", ["balance", "--help"])
def test_a_closed_pipe_ends_a_command_quietly(cli, site, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = finish(site, "", command, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@needs_linux
@pytest.mark.parametrize("redirections", ["2>&-", "2>/dev/full", "<&- >&- 2>&-"])
def test_lost_messages_change_neither_the_exit_code_nor_the_output(cli, site, redirections):
    for arguments, code in [(("transfer", "bob", 1), 0), (("transfer", "bob", 1000), 1), (("transfer",), 2)]:
        done = finish(site, redirections, *arguments)
        assert (done.returncode, done.stdout) == (code, "")
    assert cli.wallet("bob") == "101"


@needs_linux
def test_an_error_keeps_its_exit_code_when_earlier_output_is_lost_too(cli, site):
    done = finish(site, ">/dev/full", "job", "show", cli.post(), 2**62)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr


@pytest.mark.parametrize("command", ["post echo --file -", "map echo -"])
def test_a_closed_stdin_is_not_an_empty_input(cli, site, command):
    done = finish(site, "<&-", *command.split(), "--reward", 1, "--queue", cli.queue)
    assert (done.returncode, done.stderr) == (1, "error: cannot read stdin: it is closed.\n")
    assert cli.wallet() == "100"


def test_a_large_result_gets_through_a_non_blocking_pipe(cli, site):
    cli.register("alice")
    id = cli.submitted("x" * 1_000_000)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    process = site.start("job", "result", id, stdout=writer)
    os.close(writer)
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        assert sum(map(len, iter(lambda: pipe.read(64), b""))) == 1_000_000
    assert process.wait() == 0


@needs_linux
def test_a_server_and_a_worker_with_no_streams_give_their_numbers_to_no_socket_or_database(site):
    (site.folder / "app.py").write_text(
        "import os, piecework\n"
        "worker = piecework.Worker()\n"
        "print('loaded', flush=True)\n"
        "@worker.handler('noisy')\n"
        "def noisy(payload):\n"
        "    print('noise', flush=True)\n"
        "    return os.write(1, b'noise') + os.write(2, b'noise')\n"
    )
    port = free_port()
    site.url = f"http://127.0.0.1:{port}"
    server = site.spawn(*redirected("<&- >&- 2>&-", "serve", "--port", port))
    eventually(lambda: server.poll() is not None or site.run("balance", expect=None).returncode == 0)
    worker = site.spawn(*redirected("<&- >&- 2>&-", "worker", "app:worker"))
    with site.connect() as market:
        assert market.post("noisy", reward=1).result(timeout=30) == 10
    for process in (worker, server):
        assert {os.path.realpath(f"/proc/{process.pid}/fd/{number}") for number in range(3)} == {os.devnull}
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
