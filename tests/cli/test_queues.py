def test_a_queue_gets_the_terms_that_were_given(cli):
    name = f"{cli.queue}-gpu"
    terms = "--min-stake 2.5 --fee-bps 125 --review 2h --job-rent 0 --no-slash-cap --arbiter judge --arbiter bob"
    cli("queue", "create", name, *terms.split(), "--close-after", "30d", "--cancel-pay-bps", "2500")
    found = cli("queue", "show", name, "--json").json["terms"]
    assert found["arbiters"] == [cli.address["judge"], cli.address["bob"]]
    assert (found["min_stake"], found["job_rent"], found["review_ms"]) == ("2.5", "0", 7_200_000)
    assert (found["slash_cap_bps"], found["slash_rate_bps"], found["arbiter_threshold"]) == (None, 1000, 2)
    assert (found["close_after_ms"], found["cancel_pay_bps"]) == (30 * 86_400_000, 2500)
    assert "are deleted after 30d" in cli("queue", "show", name).out
    assert "1.25% of each payment" in cli("queue", "show", name).out
    assert name in cli("queue", "list").out
    assert "no queue" in cli("queue", "show", "missing", expect=1).err


def test_pausing(cli):
    cli("queue", "pause", cli.queue)
    assert "paused" in cli.in_queue("post", "echo", "--reward", "1", expect=1).err
    cli("queue", "unpause", cli.queue)
    cli.post()


def test_an_invite_only_queue_keeps_out_workers_and_creators_until_they_are_allowed(cli):
    cli.queue += "-closed"
    cli("queue", "create", cli.queue, "--invite-only")
    for command, key in (("stake register 20", "alice"), ("post echo --reward 1", "bob")):
        refusal = cli.in_queue(*command.split(), key=key, expect=1).err
        cli(*refusal.split("piecework ")[1].split())
        cli.in_queue(*command.split(), key=key)

    cli.queue += "-to-workers"
    cli("queue", "create", cli.queue, "--invite-only", "--anyone-posts")
    cli.in_queue("stake", "register", "20", expect=1)
    cli.post()


def test_denying_does_what_it_says(cli):
    cli.register("alice")
    id, post = cli.post(), ("post", "echo", "--reward", "1")
    assert "no longer post or work" in cli.in_queue("queue", "deny", "alice").err
    cli("job", "claim", id, key="alice", expect=1)
    cli.in_queue(*post, key="alice", expect=1)
    assert "denied" in cli.in_queue("stake", "list").out

    assert "no longer work" in cli.in_queue("queue", "deny", "alice", "--work-only").err
    cli("job", "claim", id, key="alice", expect=1)
    cli.in_queue(*post, key="alice")
    cli.in_queue("queue", "allow", "alice")
    cli("job", "claim", id, key="alice")


def test_a_stake_from_registering_to_leaving(cli):
    cli.in_queue("stake", "show", key="alice", expect=1)
    cli.register("alice", "bob")
    cli.in_queue("stake", "add", "10", key="alice")
    cli.in_queue("stake", "update", "--max-active", "2", key="alice")
    id = cli.submitted()
    found = cli.in_queue("stake", "show", "alice", "--json").json
    assert (found["stake"], found["withdrawable"], found["max_active"]) == ("30", "27", 2)
    assert "withdrawable   27 CR" in cli.in_queue("stake", "show", key="alice").out

    cli.in_queue("stake", "withdraw", "27.1", key="alice", expect=1)
    cli.in_queue("stake", "withdraw", "27", key="alice")
    cli.in_queue("stake", "deregister", key="alice", expect=1)
    cli("job", "approve", id)
    assert "The wallet has 101 CR" in cli.in_queue("stake", "deregister", key="alice").err
    assert [worker["earned"] for worker in cli("stake", "list", "--mine", "--json", key="alice").json] == ["1"]
