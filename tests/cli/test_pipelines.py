"""`post --after` and `schedule`."""

from tests.support.processes import eventually


def test_a_job_after_others_waits_for_them_and_falls_with_them(cli):
    cli.register("alice")
    first, second = cli.submitted(), cli.post()
    merge, other = cli.post("--after", first, second), cli.post("--after", first)
    assert cli.job(merge)["after"] == [first, second]
    cli("job", "claim", other, key="alice", expect=1)
    cli("job", "approve", first)
    cli("job", "claim", other, key="alice")
    cli("job", "cancel", second)
    eventually(lambda: cli.job(merge)["state"] == "cancelled")
    assert cli.wallet() == "97.992"


def test_a_schedule_posts_within_its_budget_and_gives_back_the_rest(cli):
    add = ("schedule", "add", "often", "echo", "hi", "--reward", 1, "--budget", "1.5", "--priority", 7, "--cron")
    assert "0 3 * * *" in cli.in_queue(*add, "nightly", expect=1).err
    assert "no time zone" in cli.in_queue(*add, "* * * * *", "--tz", "Oslo", expect=1).err
    assert cli.wallet() == "100"
    for _ in range(2):
        assert cli.in_queue(*add, "* * * * * *", "--json").json["budget"] == "1.5"
    id = eventually(lambda: cli("schedule", "list", "--json").json[0]["last_job"])
    assert (cli("job", "payload", id).out, cli.job(id)["priority"]) == ("hi", 7)
    assert cli.job(id)["timeline"][0]["cause"] == "the schedule often was due"
    assert "has spent its budget" in cli("schedule", "list", "default", key="bob").out
    cli("schedule", "remove", "often")
    assert (cli.wallet(), cli("schedule", "list").out) == ("98.998", "")
    assert "no schedule" in cli("schedule", "remove", "often", expect=1).err


def test_stages_are_cancelled_together_in_any_order(cli):
    first = cli.post()
    second = cli.post("--after", first)
    third = cli.post("--after", second)
    outcomes = cli("job", "cancel", first, third, second, "--json").json
    assert [(one["job"], one["code"]) for one in outcomes] == [(first, None), (third, None), (second, None)]
    assert cli.wallet() == "99.994"
    assert "is cancelled" in cli("job", "cancel", first, second, expect=1).err


def test_closing_all_passes_over_the_jobs_that_a_stage_needs(cli):
    cli.register("alice")
    needed, other = cli.submitted(), cli.submitted()
    cli("job", "approve", needed, other)
    stage = cli.in_queue("post", "merge", "--reward", 1, "--after", needed).out.strip()
    closed = cli("job", "close", "--all", "--kind", "echo", "--json")
    assert [one["job"] for one in closed.json] == [other] and "Passed over 1 that" in closed.err
    cli("job", "cancel", stage)
    assert "2 jobs closed" in cli("job", "close", "--all").err


def test_a_timeline_says_what_the_market_did_itself(cli):
    cli.queue += "-brief"
    cli("queue", "create", cli.queue, "--close-after", "1ms", key="operator")
    first = cli.post()
    second = cli.post("--after", first)
    cli("job", "cancel", first)
    eventually(lambda: cli.job(second)["state"] == "gone")
    shown = cli("job", "show", second).out
    assert f"cancelled, as job {first} has no result" in shown and "closed, as its queue keeps" in shown
    assert [" default " in line for line in shown.splitlines()[-3:]] == [True, False, False]
    assert "cancelled, as" not in cli("job", "show", first).out


def test_a_value_out_of_range_is_refused_in_plain_words(cli):
    add = ("schedule", "add", "often", "echo", "--cron", "* * * * *")
    for words, complaint in (
        ((*add, "--reward", 0, "--budget", 1), "reward has to be above 0."),
        ((*add, "--reward", 1, "--budget", 0), "budget has to be above 0."),
        ((*add, "--reward", 2, "--budget", 1), "the budget must cover at least one reward"),
        (("post", "echo", "--reward", 0), "reward has to be above 0."),
        (("post", "echo", "--reward", 1, "--priority", 256), "priority has to be at most 255."),
        (("post", "echo", "--reward", 1, "--timeout", "31d"), "timeout has to be at most 30d."),
        (("post", "echo", "--reward", 1, "--idempotency-key", "k" * 999), "idempotency_key has to have at most"),
        (("post", "echo", "--reward", 1, "--needs", "a b=1"), "each name in needs has to be made of letters"),
        (("auction", "echo", "--price", 1, "--seats", 0), "seats has to be at least 1."),
    ):
        assert complaint in cli.in_queue(*words, expect=1).err
