"""Files in payloads and results, for functions and for programs, and the cache that they pass through."""

import asyncio
import hashlib
import os
import shutil
import signal
import wave
from contextlib import closing
from pathlib import Path

import pytest

from piecework import File, JobFailed, PieceworkError
from piecework.local.home import SCRATCH
from piecework.protocol.files import FileRef
from piecework.protocol.limits import MIB
from piecework.worker.failures import Failure
from piecework.worker.file_cache import FileCache
from piecework.worker.scratch import Scratch, remove_abandoned
from tests.support.processes import eventually

HANDLERS = """
    def work(payload):
        folder, given = piecework.current_job().folder, pathlib.Path(payload["file"])
        content = given.read_bytes()
        match payload["do"]:
            case "reverse":
                (folder / "out.bin").write_bytes(content[::-1])
                return {"file": piecework.File(folder / "out.bin"), "name": payload["file"].name, "at": str(given)}
            case "change":
                given.write_bytes(content + b"!")
                return payload["file"]
            case "delete":
                given.unlink()
                return content * (4 << 20)
            case "reuse":
                pathlib.Path("same").write_bytes(content * payload["times"])
                return piecework.File("same")

    worker.handler("plain")(work)

    @worker.handler("async")
    async def not_plain(payload):
        return work(payload)

    @worker.handler("count", bid=lambda task: task.payload.open().read().decode() if task.payload.size < 9 else None)
    def count(payload: bytes):
        return len(payload)
"""


def content_of(file):
    return Path(file).read_bytes()


def test_handlers_take_and_return_files(harness, tmp_path):
    harness.script(HANDLERS)
    (tmp_path / "in").write_bytes(b"0.5")
    file = File(tmp_path / "in", name="-rf $(x).mp4")
    for kind in ("plain", "async"):
        assert content_of(harness.post(kind, {"file": file, "do": "change"}).result(60)) == b"0.5!"
        assert harness.post(kind, {"file": file, "do": "delete"}).result(60) == b"0.5" * (4 << 20)
        result = harness.post(kind, {"file": file, "do": "reverse"}).result(60)
        assert (content_of(result["file"]), result["file"].name, result["name"]) == (b"5.0", "out.bin", file.name)
        assert result["at"].endswith(".mp4") and "$" not in result["at"]
        eventually(lambda result=result: not Path(result["at"]).exists())
    counts = range(100_000, 100_008)
    jobs = harness.map("plain", [{"file": file, "do": "reuse", "times": times} for times in counts], verify=False)
    assert [job.result().size for job in jobs] == [3 * times for times in counts]
    assert harness.record().given_back == 0

    task = harness.auction("count", file, seats=1, agree=1)
    assert str(eventually(lambda: task.bids)[0].price) == "0.5"
    task.close_bidding()
    assert task.result(60) == 3


def test_a_worker_that_leaves_in_the_middle_of_a_job_keeps_no_more_than_its_cache_allows(harness, tmp_path):
    worker = harness.script('worker.handler("wait")(lambda file: mark("a") or hold("a.go"))', cache_gb=0)
    (tmp_path / "in").write_bytes(bytes(123_456))
    harness.post("wait", File(tmp_path / "in"))
    harness.wait_for_marks("a")

    def copies():
        return [path for path in (harness.site.home / SCRATCH).rglob("*") if path.stat().st_size == 123_456]

    assert copies()
    worker.send_signal(signal.SIGINT)
    eventually(lambda: "Draining" in worker.output)
    worker.send_signal(signal.SIGINT)
    worker.wait(60)
    assert not copies()


def test_a_program_takes_and_returns_files(harness, tmp_path):
    script = 'tr a-z A-Z < "$0" > "$1"; basename "$0" >> "$1"; echo "$2" >> "$1"; echo ignored'
    harness.command("--kind", "named", "--", "sh", "-c", script, "{input}", "{output}.txt", "{{input}} ${input}")
    harness.command("--kind", "piped", "--output", "file", "--", "cat")
    (tmp_path / "in").write_text("abc\n")
    file = File(tmp_path / "in", name="my clip.mov")
    for payload, name, given in ((file, "my clip.txt", b"input.mov"), ("abc\n", "output.txt", b"input")):
        result = harness.post("named", payload).result(60)
        assert (result.name, content_of(result)) == (name, b"ABC\n" + given + b"\n{input} ${input}\n")
    assert harness.post("piped", file).result(60) == file
    assert content_of(harness.post("piped", {"clip": file}).result(60)).endswith(b'.mov"}')
    large = os.urandom(9 * MIB)
    assert content_of(harness.post("piped", large).result(60)) == large


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_ffmpeg_converts_a_file(harness, tmp_path):
    with wave.open(str(tmp_path / "my tone.wav"), "wb") as tone:
        tone.setparams((1, 2, 16_000, 0, "NONE", ""))
        tone.writeframes(bytes(32_000))
    harness.command("--kind", "halve", "--", "ffmpeg", "-f", "wav", "-i", "{input}", "-ar", "8000", "{output}")
    result = harness.post("halve", File(tmp_path / "my tone.wav")).result(60)
    with wave.open(os.fspath(result)) as halved:
        assert (result.name, halved.getframerate(), halved.getnframes()) == ("my tone.wav", 8000, 8000)


def test_a_result_whose_file_is_missing_or_over_the_quota_is_computed_once(site):
    site.serve("--file-quota", "0.001")
    script = 'echo >> runs; read size; [ "$size" = none ] || head -c "$size" /dev/zero > "$0"'
    site.start("worker", "--kind", "do", "--", "sh", "-c", script, "{output}")
    with site.connect() as market:
        for payload, reason in (("none", "wrote no file"), ("2000000", "cannot be stored.*quota")):
            with pytest.raises(JobFailed, match=reason):
                market.post("do", payload, reward="0.01").result(60)
    assert (site.folder / "runs").read_text() == "\n\n"


class Jobs:
    """Jobs of one worker that use the home's cache."""

    def __init__(self, downloads, most_bytes=100 * MIB):
        self.scratch, self._downloads = Scratch(), downloads
        self.cache = FileCache(self.scratch, "market", most_bytes)

    async def get(self, content, size=None):
        async def download(to):
            self._downloads.append(content)
            await asyncio.sleep(0.01)
            to.write_bytes(content)

        path = self.scratch.new_folder().made("job") / "input"
        await self.cache.place(FileRef(hashlib.sha256(content).digest(), size or len(content)), path, download)
        await self.cache.trim()
        return path


@pytest.fixture
def workers():
    made = []

    def make(*arguments):
        made.append(Jobs(*arguments))
        return made[-1]

    yield make
    for each in made:
        each.scratch.close()


async def test_a_file_is_downloaded_once_and_no_job_can_spoil_it_for_another(workers):
    downloads = []
    one, other = workers(downloads), workers(downloads)
    first, second, third = await asyncio.gather(one.get(b"model"), other.get(b"model"), one.get(b"model"))
    first.write_bytes(b"spoil")
    inode = second.stat().st_ino
    second.unlink()
    fourth, fifth = await other.get(b"model"), await one.get(b"model")
    assert [path.read_bytes() for path in (third, fourth, fifth)] == [b"model"] * 3
    assert (fourth.stat().st_ino, downloads) == (inode, [b"model"])
    for path in (third, fourth, fifth):
        path.write_bytes(b"spoil")
    assert (await one.get(b"model")).read_bytes() == b"model"


async def test_the_cache_drops_the_idle_files_that_were_used_longest_ago(workers):
    downloads = []
    jobs = workers(downloads, 3 * MIB)
    await jobs.get(b"busy")
    for content in (b"a", b"b", b"a", b"c", b"a", b"b", b"busy"):
        (await jobs.get(content)).unlink()
        await asyncio.sleep(0.01)
    assert downloads == [b"busy", b"a", b"b", b"c", b"b"]
    with pytest.raises(PieceworkError, match="no room on its disk"):
        await jobs.get(b"vast", shutil.disk_usage(jobs.scratch.shared).total)
    await jobs.get(b"b")
    assert len(downloads) == 5


def test_only_the_folders_of_dead_workers_are_removed(workers):
    live = workers([]).scratch
    used, abandoned = live.new_folder().made(1), live.shared / "worker-dead" / "0"
    abandoned.mkdir(parents=True)
    remove_abandoned()
    assert used.exists() and not abandoned.parent.exists()


def test_an_error_about_a_jobs_file_does_not_tell_the_creator_where_the_home_is(tmp_path):
    with closing(Scratch()) as scratch, pytest.raises(FileNotFoundError) as missing:
        (scratch.shared / "input.mp4").read_bytes()
    reason = Failure.of(missing.value).reason
    assert "scratch/input.mp4" in reason and str(tmp_path) not in reason
