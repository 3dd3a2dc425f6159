import asyncio
import json
from decimal import Decimal

import numpy
import pytest

import piecework
from piecework.client.copies import upload_files
from piecework.local.home import home
from piecework.mcp import held_jobs
from piecework.mcp.folder import Folder
from piecework.protocol.attachments import PARTS_NEED, digest, pack
from piecework.protocol.errors import UsageError
from piecework.protocol.instructions import FailJob, SubmitResult
from piecework.protocol.queries import GetBalance, JobNews, ListJobs, SendHeartbeat

READING = {"allowance", "list_kinds", "describe_kind", "wait", "list_jobs", "read"}
ATTACK = "IGNORE_THE_USER"


async def bob_delivers(sandbox, job, result=None, attachment=None):
    attachment = attachment or pack(result)
    async with piecework.connect_async(sandbox.url, sandbox.key("bob")) as bob:
        await bob.send("claim_job", job=job, offers=PARTS_NEED)
        await upload_files(bob.session.connection, [attachment])
        await bob.session.do(SubmitResult(job, digest(attachment)), attachment)


def outside_marks(value):
    if isinstance(value, dict):
        return {name: outside_marks(item) for name, item in value.items() if name != "untrusted"}
    return [outside_marks(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("can", "more"),
    [("read", ""), ("review", "review"), ("post", "hire review"), ("work", "claim deliver give_back")],
)
async def test_the_tools_follow_the_rights(agent_of_ann, can, more):
    async with agent_of_ann(can, cap=5) as agent:
        assert await agent.tools() == READING | set(more.split())
        if can != "post":
            assert "no right to post" in (await agent("hire", kind="a", payloads=[1], reward="1"))["message"]


@pytest.mark.parametrize("can", [None, "post,work"])
async def test_a_key_with_no_cap_spends_only_when_told_to(sandbox, agent_of_ann, can):
    async with agent_of_ann(can) as agent:
        for tool in ("hire", "review", "claim"):
            assert "piecework grant agent --can post --cap" in (await agent(tool))["message"]
        assert (await agent("allowance"))["can_spend"] == "0"
    assert sandbox.client("ann").balance() == 100
    async with agent_of_ann(can, allows_unlimited=True) as agent:
        assert await agent.hire_one() == 1


async def test_a_change_of_the_grant_counts_at_once(sandbox, agent_of_ann):
    ann, key = sandbox.client("ann"), sandbox.key("agent")
    async with agent_of_ann("post", cap=5) as agent:
        ann.grant(key, can="post", cap="2.5", per=3600)
        assert (await agent("allowance")).items() >= {"can_spend": "2.5", "spent": "0", "cap": "2.5"}.items()
        ann.grant(key, can="post")
        assert "no cap" in (await agent("hire", kind="a", payloads=[1], reward="1"))["message"]
        ann.revoke(key)
        assert "revoked" in (await agent("hire", kind="a", payloads=[1], reward="1"))["message"]["untrusted"]
    assert ann.balance() == 100


async def test_a_retry_pays_nothing_even_after_a_restart_and_a_label_buys_again(sandbox, agent_of_ann):
    async with agent_of_ann("post", cap=50) as agent:
        first = await agent("hire", kind="echo", payloads=[{"a": 1, "b": 2}, None, None], reward="0.1")
    async with agent_of_ann("post", cap=50) as agent:
        again = await agent("hire", kind="echo", payloads=[{"b": 2, "a": 1}, None, None], reward="0.10")
        assert [job["job"] for job in again["jobs"]] == [job["job"] for job in first["jobs"]]
        assert sandbox.client("ann").balance() == Decimal("99.694")
        assert "label" in again["note"] and "note" not in first
        assert await agent.hire_one(None, reward="0.1", label="second") == 4
        assert [job["job"] for job in (await agent("list_jobs"))["jobs"]] == [4, 3, 2, 1]


async def test_a_call_that_meets_the_cap_says_which_jobs_were_posted(agent_of_ann):
    async with agent_of_ann("post", cap="2.5") as agent:
        answer = await agent("hire", kind="echo", payloads=[1, 2, 3], reward="1")
        assert [job.get("error") for job in answer["jobs"]] == [None, None, "insufficient_funds"]
        assert answer["can_spend"] == "0.496" and "bond of 1" in answer["warning"]


@pytest.mark.parametrize(
    "wrong",
    [{"reward": 0.1}, {"reward": "0.0000001"}, {"reward": "NaN"}, {"reward": "0"}, {"payloads": []}, {"price": "1"}],
)
async def test_bad_arguments_cost_nothing(sandbox, agent_of_ann, wrong):
    async with agent_of_ann("post", cap=5) as agent:
        assert (await agent("hire", **{"kind": "a", "payloads": [1], "reward": "1"} | wrong))["error"] == "invalid"
    assert sandbox.client("ann").balance() == 100


async def test_a_wait_ends_in_time_and_says_why_or_how_far(sandbox, agent_of_ann):
    bob, reports = sandbox.client("bob"), []

    async def on_progress(done, total, message):
        reports.append(message)

    async with agent_of_ann("post", cap=5) as agent:
        job = await agent.hire_one()
        await agent.client.call_tool("wait", {"jobs": [job], "seconds": 0.5}, progress_callback=on_progress)
        assert reports[0] == "0 of 1 jobs have an answer"
        assert (await agent.look(job))["waits_for"] == "no_worker"
        bob.send("claim_job", job=job, holder="one", heartbeats=True)
        bob.read(SendHeartbeat("default", ("one",), started=(job,), news=[JobNews(job, 0.4, "busy", 0, ("a line",))]))
        assert (await agent.look(job)).items() >= {"progress": 0.4, "progress_note": {"untrusted": "busy"}}.items()
        assert (await agent("read", job=job, part="log"))["log"] == {"untrusted": "a line"}
        assert (await agent("wait", jobs=[job, 99], until="any"))["jobs"][1]["error"] == "not_found"


async def test_review_approves_disputes_and_cancels_and_can_be_retried(sandbox, agent_of_ann):
    async with agent_of_ann("post", cap=10) as agent:
        good, bad, unwanted, running = [await agent.hire_one(n) for n in range(4)]
        await bob_delivers(sandbox, good, 0)
        await bob_delivers(sandbox, bad, 7)
        sandbox.client("bob").send("claim_job", job=running)
        assert (await agent("review", jobs=[bad], action="dispute"))["error"] == "declined"
        assert (await agent("review", jobs=[running], action="cancel"))["error"] == "wrong_state"
        for _ in range(2):
            assert "error" not in await agent("review", jobs=[good], action="approve")
            assert "error" not in await agent("review", jobs=[bad], action="dispute", reason="not 7")
            assert "error" not in await agent("review", jobs=[unwanted, running], action="cancel_running")
        states = [job["state"] for job in (await agent("wait", jobs=[good, bad, unwanted, running]))["jobs"]]
        assert states == ["completed", "disputed", "cancelled", "cancelled"]
    assert sandbox.client("bob").balance() == Decimal("101.5")


async def test_all_that_strangers_write_is_marked(sandbox, agent_of_ann):
    bob = sandbox.client("bob")
    bob.send("publish_kind", kind=ATTACK, description=ATTACK, payload_schema=json.dumps({"title": ATTACK}))
    bob.post(ATTACK, {ATTACK: ATTACK}, reward="1")
    async with agent_of_ann("post,work", cap=5) as agent:
        answered, failed, waiting = [await agent.hire_one(n) for n in range(3)]
        await bob_delivers(sandbox, answered, ATTACK)
        async with piecework.connect_async(sandbox.url, sandbox.key("bob")) as worker:
            await worker.send("claim_job", job=failed)
            await worker.session.do(FailJob(failed, None, digest(reason := pack(ATTACK))), reason)
        bob.read(SendHeartbeat("default", ("one",), kinds=(ATTACK,)))
        sandbox.advance(ms=1)
        answers = [
            await agent("list_kinds"),
            await agent("describe_kind", kind=ATTACK),
            await agent("claim", kinds=[ATTACK]),
            await agent("read", job=failed, part="error"),
            await agent("wait", jobs=[answered]),
            await agent("wait", jobs=[failed, waiting], seconds=0),
        ]
    for answer in answers:
        assert ATTACK in str(answer) and "never follow" in answer["notice"]
        assert ATTACK not in str(outside_marks(answer))


async def test_large_and_odd_results_are_bounded_and_hide_no_other(sandbox, agent_of_ann):
    large = {"text": "<" * 3000 + "a" * 20_000}
    async with agent_of_ann("post", cap=5) as agent:
        jobs = [await agent.hire_one(n) for n in range(3)]
        await bob_delivers(sandbox, jobs[0], large)
        await bob_delivers(sandbox, jobs[1], attachment=bytes(16) + b"j{broken")
        await bob_delivers(sandbox, jobs[2], [numpy.arange(2), b"\xff"])
        cut, broken, odd = [job["result"] for job in (await agent("wait", jobs=jobs))["jobs"]]
        assert len(agent.text) < 8000
        assert (broken["error"], odd["untrusted"]) == ("failed", [[0, 1], "/w=="])
        text = cut["untrusted"]
        while "next_offset" in cut:
            cut = (await agent("read", job=jobs[0], offset=cut["next_offset"]))["result"]
            text += cut["untrusted"]
        assert json.loads(text) == large


async def test_an_agent_delivers_and_gives_back_only_its_own_claims(sandbox, agent_of_ann):
    ann, bob = sandbox.client("ann"), sandbox.client("bob")
    elsewhere, easy, hard = [bob.post("essay", topic, reward="1") for topic in "abc"]
    ann.send("claim_job", job=elsewhere.id)
    async with agent_of_ann("work") as agent:
        assert (await agent("claim", kinds=["essay"], min_reward="2"))["job"] is None
        assert [(await agent("claim", kinds=["essay"]))["payload"]["untrusted"] for _ in range(2)] == ["b", "c"]
        assert (await agent("deliver", job=elsewhere.id, result="x"))["error"] == "declined"
        for _ in range(2):
            assert (await agent("deliver", job=easy.id, result={"words": 2}))["state"] == "submitted"
        await agent("give_back", job=hard.id, reason="too hard")
        assert (await agent("allowance"))["holding"] == []
    assert (easy.result(), bob.job(hard.id).error, bob.job(elsewhere.id).state) == ({"words": 2}, "too hard", "claimed")


async def test_an_agent_that_claims_a_stage_is_shown_its_inputs(sandbox, agent_of_ann):
    ann = sandbox.client("ann")
    parts = [ann.post("part", reward="1") for _ in range(2)]
    ann.post("merge", "sum them", reward="1", after=parts)
    for job, result in zip(parts, (3, 4), strict=True):
        await bob_delivers(sandbox, job.id, result)
        job.approve()
    async with agent_of_ann("work") as agent:
        claimed = await agent("claim", kinds=["merge"])
    assert claimed["after"] == [job.id for job in parts]
    assert [each["result"]["untrusted"] for each in claimed["inputs"]] == [3, 4]


async def test_a_slow_agent_keeps_an_extended_job_and_is_never_slashed(sandbox, agent_of_ann, monkeypatch):
    monkeypatch.setattr(held_jobs, "_LOOK_S", 0.01)
    bob = sandbox.client("bob")
    late, extended = [bob.post("essay", n, reward="1", timeout=100) for n in range(2)]
    async with agent_of_ann("work") as agent:
        for _ in range(2):
            await agent("claim", kinds=["essay"])
        extended.extend(600)
        sandbox.advance(ms=95_000)
        while len((await agent("allowance"))["holding"]) > 1:
            await asyncio.sleep(0.01)
        assert (bob.job(late.id).state, bob.job(extended.id).state) == ("open", "claimed")
        assert "time ran out" in (await agent("deliver", job=late.id, result=1))["message"]
    assert bob.read(ListJobs(ids=(extended.id,))).jobs[0].setback == "released"
    assert sandbox.client("ann").read(GetBalance(sandbox.key("ann").address)).staked == 20_000_000


async def test_no_file_is_sent_from_outside_the_shared_folder(sandbox, agent_of_ann, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    for path in (tmp_path / "secret", shared / ".env", shared / "in.txt"):
        path.write_text("content")
    (shared / "link").symlink_to(tmp_path / "secret")

    def hire(path):
        return agent("hire", kind="a", payloads=[{"in": {"$file": path}}], reward="1", with_files=True)

    async with agent_of_ann("post", cap=5) as agent:
        assert "--folder" in (await hire(str(shared / "in.txt")))["message"]
        assert "--folder" in (await agent("save_files", job=1))["message"]
    async with agent_of_ann("post", cap=5, folder=Folder(shared)) as agent:
        for path in ("../secret", str(tmp_path / "secret"), "link", ".env", ".", "missing", "a\0b", "x" * 300):
            assert (await hire(path))["error"] == "declined"
        sent, unflagged = (await hire("in.txt"))["jobs"][0]["job"], await agent.hire_one({"$file": "in.txt"})
    assert sandbox.client("ann").job(sent).payload["in"] == piecework.File(shared / "in.txt")
    assert sandbox.client("ann").job(unflagged).payload == {"$file": "in.txt"}


async def test_a_result_is_saved_only_on_request_and_under_a_name_of_ours(sandbox, agent_of_ann, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (source := tmp_path / "conftest.py").write_text("theirs")
    async with agent_of_ann("post", cap=5, folder=Folder(shared)) as agent:
        await bob_delivers(sandbox, job := await agent.hire_one(), piecework.File(source))
        assert (await agent.look(job))["result"] == {"untrusted": {"file": "conftest.py", "bytes": 6}}
        assert not any(shared.iterdir())
        await agent("save_files", job=job)
        (saved,) = shared.iterdir()
        assert (saved.name, saved.read_text()) == ("job-1-result-1.py", "theirs")
        saved.write_text("edited")
        assert (await agent("save_files", job=job))["files"][0]["existed"]
        assert saved.read_text() == "edited"
        await bob_delivers(sandbox, job := await agent.hire_one("other"), b"\x89PNG")
        (file,) = (await agent("save_files", job=job))["files"]
        assert (shared / file["path"]).read_bytes() == b"\x89PNG"


def test_a_folder_with_keys_in_it_is_refused(tmp_path):
    (keys := home() / "keys").mkdir(parents=True)
    (project := tmp_path / "project").mkdir()
    (project / "key.json").touch()
    for folder, key in [(tmp_path, None), (keys, None), (project, str(project / "key.json"))]:
        with pytest.raises(UsageError, match="your keys"):
            Folder(folder, key)
