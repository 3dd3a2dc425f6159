"""`piecework dashboard`, and the rights that it gives a browser."""

import msgspec
import pytest
from playwright.sync_api import expect

from piecework.dashboard.links import browser_rights
from piecework.protocol.errors import Refused
from piecework.protocol.limits import HOUR
from tests.dashboard.harness import CR
from tests.dashboard.steps import PHONE, paid, press, sign, submit_many


def test_the_command_grants_a_capped_key_and_exits_and_the_browser_signs_without_it(harness, site):
    submit_many(harness, 3)
    key_file = harness.write_key("alice", site.folder)
    where = ("--url", harness.listener.url, "--key", key_file)
    command = site.start("dashboard", "--no-open", "--cap", "2", "--expires", "1h", *where)
    command.wait_for("Waiting for a browser")
    page = harness.new_page(**PHONE)
    page.goto(next(word for word in command.output.split() if word.startswith(harness.url)))
    assert command.wait(60) == 0, command.output
    (grant,) = harness.alice.grants()
    assert (sorted(grant.can), grant.cap) == (["read", "review"], 2 * CR)
    assert round((grant.expires_ms - harness.box.now) / HOUR) == 1 and f"revoke {grant.key}" in command.output

    page.get_by_role("link", name="Review", exact=True).click()
    page.wait_for_url("**/review*")
    page.get_by_label("Select all").check()
    press(page, "Approve selected")
    expect(page.get_by_role("dialog")).to_contain_text("can spend only 2 CR more, which leaves out job #1")
    sign(page, "Approved jobs #3, #2.")
    assert paid(harness) == [2, 3]


def test_a_browser_gets_no_right_to_rule_in_a_market_backed_by_a_chain(harness):
    harness.submitted().dispute()
    judge = harness.client("judge")
    connection, market = judge._inner.session.connection, harness.node.service().engine.market
    assert "rule" in harness.box.run(browser_rights(connection, judge.account))
    unbacked = connection.genesis
    backed = connection.genesis = msgspec.structs.replace(unbacked, vault=harness.address("vault"))
    rights = harness.box.run(browser_rights(connection, judge.account))
    connection.genesis = unbacked
    visitor = harness.visitor("judge", signs=True, can=rights)
    assert "needs the right to rule" in visitor.post("/confirm", data={"action": "for_worker", "jobs": "1"}).text
    market.genesis = backed
    assert "a browser gets no right to rule" in visitor.read("/review") and rights == ["read", "review"]
    # The command has not been told of the vault.
    with pytest.raises(Refused, match="no key gets both review and rule"):
        harness.grant("judge", harness.address("another browser"))
