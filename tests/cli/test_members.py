"""Names, grants, removal and the catalogue."""

import os

import pytest

from piecework.local.home import create_key, key_path


@pytest.fixture
def ann(cli):
    """The name of a member whose key is in a file outside the home, at `cli.ann_key`."""
    name, address = f"ann-{os.urandom(3).hex()}", create_key("guest").address
    cli.address["ann"], cli.ann_key = address, str(key_path("guest").rename(key_path("guest").parents[2] / "ann.json"))
    assert f"{address} ({name}) is a member" in cli("invite", address, "--name", name, "--credit", 50).err
    return name


def test_a_name_works_wherever_an_address_does_and_json_keeps_the_address(cli, ann):
    cli("transfer", ann, 1)
    cli("mint", ann, 1)
    cli.register(cli.ann_key)
    id = cli.post("--workers", ann)
    cli("job", "claim", id, key=cli.ann_key)
    cli("block", ann)
    cli("queue", "create", f"{cli.queue}-2", "--arbiter", ann)
    for command in (
        f"balance {ann}",
        f"job show {id}",
        f"job list --worker {ann}",
        f"stake show {ann} --queue {cli.queue}",
        f"stake list --queue {cli.queue}",
        f"queue show {cli.queue}-2",
        "statement",
        "block",
        "member list",
    ):
        assert ann in cli(*command.split()).out, command
        assert cli.address["ann"] in cli(*command.split(), "--json").out, command
    assert cli("balance", ann, "--json").json["total"] == "52"
    assert ann in cli("unblock", ann).err


def test_a_name_that_is_also_another_local_key_is_refused(cli, ann):
    local = create_key(ann).address
    cli("invite", local)
    refusal = cli("transfer", ann, 1, expect=1).err
    assert local in refusal
    assert cli.address["ann"] in refusal
    assert cli.wallet() == "100"
    assert ann not in cli("balance", local).out


def test_a_name_that_cannot_be_given_invites_nobody(cli, ann):
    address = create_key("carl").address
    assert "Choose another" in cli("invite", "carl", "--name", ann, "--credit", 5, expect=1).err
    assert "a-z" in cli("invite", "carl", "--name", "Carl", expect=2).err
    cli("invite", "carl", "--name", "operator", expect=1)
    assert address not in cli("member", "list").out


def test_renaming(cli, ann):
    cli("member", "rename", ann, expect=2)
    cli("member", "rename", ann, f"{ann}.b")
    cli("balance", ann, expect=1)
    cli("member", "rename", f"{ann}.b", "--no-name")
    assert {"address": cli.address["ann"], "name": None, "removed": False} in cli("member", "list", "--json").json


def test_a_removed_member_finishes_and_leaves_with_its_money(cli, ann):
    cli.register(cli.ann_key)
    id = cli.post()
    cli("job", "claim", id, key=cli.ann_key)
    undo = cli("member", "remove", ann).err.split("piecework ")[1]
    assert "removed" in cli.in_queue("post", "echo", "--reward", 1, key=cli.ann_key, expect=1).err
    cli("balance", "alice", key=cli.ann_key, expect=1)
    cli("job", "submit", id, "done", key=cli.ann_key)
    cli("job", "approve", id)
    cli("job", "show", id, key=cli.ann_key)
    cli.in_queue("stake", "deregister", key=cli.ann_key)
    assert "was removed" in cli("balance", key=cli.ann_key).err
    assert "by their addresses" in cli("transfer", "somebody", 1, key=cli.ann_key, expect=1).err
    cli("transfer", "alice", 50, key=cli.ann_key)
    assert cli.wallet(cli.ann_key) == "1"
    cli(*undo.split())
    cli.in_queue("post", "echo", "--reward", "0.5", key=cli.ann_key)


def test_a_revoked_key_is_told_so_and_not_that_a_name_is_unknown(cli, ann):
    create_key("script")
    cli("grant", "script", "--can", "post")
    cli("revoke", "script")
    assert "revoked" in cli("block", ann, key="script", expect=1).err


def test_revoking_says_what_the_key_may_still_hold(cli):
    cli.register("alice")
    create_key("machine")
    cli("grant", "machine", "--can", "work", key="alice")
    cli("job", "claim", id := cli.post(), key="machine")
    said = cli("revoke", "machine", key="alice").err
    assert "holds 1 job" in said
    assert [job["id"] for job in cli(*said.split("See: piecework ")[1].split(), "--json").json] == [int(id)]
    cli("job", "fail", id, key="alice")


def test_a_granted_key_acts_as_its_account_up_to_its_cap(cli):
    agent = create_key("agent").address
    limits = ("--cap", "2.5", "--per", "1d", "--expires", "7d")
    assert "2.5 CR per 1d" in cli("grant", "agent", "--can", "post,review", *limits).out
    post = ("post", "echo", "--reward", 1)
    ids = [int(cli.in_queue(*post, key="agent").out) for _ in range(2)]
    assert "cap" in cli.in_queue(*post, key="agent", expect=1).err
    cli("transfer", "alice", "0.1", key="agent", expect=1)

    found = cli("balance", "--json", key="agent").json
    assert (found["address"], found["wallet"], found["grant"]["left"]) == (cli.address["default"], "97.996", "0.496")
    assert "cap left  0.496 CR" in cli("balance", key="agent").out
    assert cli("grants", "--json").json == [found["grant"]]
    assert "secret" not in found["grant"]
    assert [job["id"] for job in cli("job", "list", "--mine", "--json", key="agent").json] == ids[::-1]
    assert cli("statement", "--json", key="agent").json == cli("statement", "--json").json
    assert f"the key {agent}" in cli("job", "show", ids[0]).out
    cli("block", "bob", key="agent")
    assert cli("block", "--json", key="agent").json == [cli.address["bob"]]
    assert "2 jobs cancelled" in cli("job", "cancel", "--all", key="agent").err

    cli.in_queue(
        "schedule", "add", "yearly", "k", "--cron", "0 0 1 1 *", "--reward", "0.1", "--budget", "0.1", key="agent"
    )
    assert "is back: yearly" in cli("revoke", "agent").err
    assert "revoked" in cli.in_queue(*post, key="agent", expect=1).err
    assert cli("grants").out == ""
    assert "revoked" in cli("grants", "--all").out


def test_a_machines_key_works_on_its_owners_stake_and_can_revoke_itself(cli):
    cli.register("alice")
    cli("grant", create_key("machine").address, "--can", "work", key="alice")
    cli("job", "approve", cli.submitted(key="machine"))
    assert cli.in_queue("stake", "show", "--json", key="machine").json["earned"] == "1"
    cli.in_queue("stake", "update", "--max-active", 3, key="machine")
    cli.in_queue("stake", "withdraw", 1, key="machine", expect=1)
    assert cli.wallet("alice") == "81"
    cli("revoke", "machine", key="machine")
    cli("balance", key="machine", expect=1)


def test_the_catalogue_shows_demand_and_keeps_published_text_as_text(cli, ann, tmp_path):
    kind, schema = f"kind-{cli.queue}", tmp_path / "schema.json"
    schema.write_text('{"type":\n"string"}')
    for reward in ("0.5", "2"):
        cli.in_queue("post", kind, "--reward", reward)
    description = "Counts.\x1b[2J\n\nPublished by operator\r\u202e"
    cli("kind", "publish", kind, "--description", description, "--payload-schema", schema, key=cli.ann_key)

    (row,) = [line.split() for line in cli.in_queue("kinds").out.splitlines() if kind in line]
    assert (row[:8], row[-2:]) == ([kind, cli.queue, "2", "0", "0", "0.5", "to", "2"], ["0", ann])
    heading, *text = cli("kind", "show", kind).out.split("\n\n", 1)[1].splitlines()
    assert heading.startswith(f"Published by {cli.address['ann']} ({ann})")
    assert text == [
        *("description:", "  | Counts.\\x1b[2J", "  | ", "  | Published by operator\\r\\u202e"),
        *("payload schema:", '  | {"type": "string"}'),
    ]
    assert cli("kind", "show", kind, "--json").json[0]["published"][0]["published"]["description"] == description

    schema.write_text("[1]")
    assert "no JSON Schema" in cli("kind", "publish", kind, "--result-schema", schema, expect=1).err
    cli("kind", "unpublish", kind, key=cli.ann_key)
    assert "Published" not in cli("kind", "show", kind).out
    cli("kind", "show", f"no-{kind}", expect=1)
