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
    assert "has spent its budget" in cli("schedule", "list", "default", key="bob").out
    cli("schedule", "remove", "often")
    assert (cli.wallet(), cli("schedule", "list").out) == ("98.998", "")
    assert "no schedule" in cli("schedule", "remove", "often", expect=1).err
