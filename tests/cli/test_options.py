"""No option is passed over in silence."""


def test_mine_goes_with_no_other_creator(cli):
    id = cli.post()
    for noun in ("job", "task"):
        assert "--mine or --creator" in cli(noun, "list", "--mine", "--creator", "bob", expect=2).err
    assert [job["id"] for job in cli("job", "list", "--mine", "--creator", "default", "--json").json] == [id]


def test_all_lifts_a_limit_and_says_so(cli):
    cli.post(), cli.post()
    assert "or --all" in cli.in_queue("job", "list", "--limit", 1).err
    listed = cli.in_queue("job", "list", "--limit", 1, "--all", "--json")
    assert len(listed.json) == 2 and "--limit does not apply" in listed.err
    assert cli.in_queue("job", "list", "--all").err == ""


def test_a_link_that_only_reads_takes_no_limits(cli):
    for limit in (("--cap", 5), ("--expires", "1h")):
        assert "with --read-only" in cli("dashboard", "--read-only", *limit, expect=2).err


def test_a_queue_that_does_not_exist_is_refused(cli):
    for command in ("job list", "task list --json", "kinds", "online", "stake list --json", "stake show", "report"):
        refused = cli(*command.split(), "--queue", "defualt", expect=1)
        assert "no queue 'defualt'" in refused.err and refused.out == "", command
