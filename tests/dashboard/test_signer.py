"""The signer signs what its own page showed, for the browser that opened its link, and nothing else."""

import re

import pytest

from piecework.dashboard.signer import Signer
from piecework.protocol.attachments import pack
from piecework.server import serving
from tests.dashboard.harness import CR, Visitor, words
from tests.support.answers import answer


class SignerClient(Visitor):
    def __init__(self, harness, name):
        async def log_in():
            return "the market's link"

        listener = serving.listen(port=0)
        signer = Signer(
            harness.client(name)._inner, "http://market.test", listener.socket.getsockname()[1], log_in, print
        )
        harness.serve(signer.app(), listener)
        super().__init__(harness, listener.url)
        self.http.headers["origin"] = listener.url
        self.code = signer.new_link().partition("#")[2]
        self.http.headers["authorization"] = f"Bearer {self.send('/open', code=self.code).json()['secret']}"

    def send(self, path, headers=None, **form):
        return self.request("POST", path, data=form, headers=headers)

    def propose(self, **asked):
        page = self.send("/propose", **asked).text
        proposal = re.search(r'name="proposal" value="(.*?)"', page)
        return proposal and proposal[1], words(page)


def states(harness):
    return [job["state"] for job in harness.box.snapshot()["jobs"].values()]


def test_only_what_was_shown_is_signed_and_only_once(harness):
    for reward in ("1", "2.5", "4"):
        harness.submitted(reward=reward)
    signer = SignerClient(harness, "alice")
    proposal, page = signer.propose(action="approve", job=[1, 2, 2, 9])
    assert "This pays 3.5 CR" in page and "#9 does not exist" in page
    assert re.findall(r"\w+\(.*?\)", page) == ["approve_result(job=1)", "approve_result(job=2)"]
    assert states(harness) == ["submitted"] * 3
    assert "Approved 2 jobs" in signer.send("/sign", proposal=proposal, job=3, action="dispute").text
    assert states(harness) == ["completed", "completed", "submitted"]
    assert "signed already" in signer.send("/sign", proposal=proposal).text


def test_approving_all_leaves_out_what_arrives_after_the_page(harness):
    harness.submitted()
    harness.submitted()
    signer = SignerClient(harness, "alice")
    proposal, _ = signer.propose(action="approve", all="true")
    harness.submitted()
    harness.alice.send("dispute_result", job=1)
    outcome = words(signer.send("/sign", proposal=proposal).text)
    assert "Approved 1 job The market refused 1: #1:" in outcome
    assert states(harness) == ["disputed", "completed", "submitted"]


def test_approving_all_passes_over_the_jobs_of_tasks(harness):
    harness.submitted()
    task = harness.alice.auction("ask", "question", price="1", seats=1)
    harness.client("w2").send("place_bid", task=task.id, price=CR)
    harness.alice.send("close_bidding", task=task.id)
    answer(harness.client("w2"), 2, "unchecked")
    signer = SignerClient(harness, "alice")
    proposal, page = signer.propose(action="approve", all="true")
    assert f"#2 belongs to task {task.id}" in page
    signer.send("/sign", proposal=proposal)
    assert states(harness) == ["completed", "submitted"]


@pytest.mark.parametrize(
    "headers",
    [{"authorization": ""}, {"origin": "http://127.0.0.1:7420"}, {"origin": "null"}, {"host": "rebound.test:1"}],
)
def test_a_request_from_elsewhere_reads_and_signs_nothing(harness, headers):
    harness.submitted()
    signer = SignerClient(harness, "alice")
    proposal, _ = signer.propose(action="approve", job=1)
    assert signer.send("/propose", headers, action="approve", job=1).status_code == 403
    assert signer.send("/sign", headers, proposal=proposal).status_code == 403
    assert states(harness) == ["submitted"]


def test_the_link_works_once(harness):
    signer = SignerClient(harness, "alice")
    assert [signer.send("/open", code=code).status_code for code in (signer.code, "")] == [403, 403]


def test_nothing_else_can_be_proposed(harness):
    harness.submitted()
    signer = SignerClient(harness, "alice")
    for asked in ({"action": "transfer"}, {"reason": "the server's"}, {"back": "//elsewhere.test"}, {"job": "x"}):
        assert signer.send("/propose", **{"action": "dispute", "job": 1} | asked).status_code == 400
    for name, action, why in (("bob", "approve", "is not yours"), ("judge", "for_worker", "is submitted")):
        proposal, page = SignerClient(harness, name).propose(action=action, job=1)
        assert proposal is None and why in page


def test_evidence_that_does_not_match_its_hash_stops_the_signing(harness):
    harness.submitted(result="wrong")
    harness.node.service().engine.writer.loader.cache_attachments({"results": {1: pack("right")}})
    proposal, page = SignerClient(harness, "alice").propose(action="approve", job=1)
    assert proposal is None and "do not match the hash" in page
