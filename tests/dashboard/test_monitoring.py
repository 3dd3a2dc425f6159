import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from piecework.engine.reserves import Reserves
from piecework.engine.service import Service
from tests.dashboard.harness import CR
from tests.support.answers import answer
from tests.support.processes import eventually


def parse(text):
    families = text_string_to_metric_families(text)
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value for each in families for sample in each.samples
    }


def test_metrics_follow_the_queues(harness):
    def scrape():
        token = harness.box.key("node").derive("metrics token").hex()
        return parse(harness.guest().request("GET", "/metrics", headers={"authorization": f"Bearer {token}"}).text)

    harness.submitted(reward="2.5").approve()
    lost = harness.submitted()
    lost.dispute()
    harness.client("judge").send("resolve_dispute", job=lost.id, worker_wins=False)
    oldest = harness.alice.post("ask", reward="1")
    harness.box.advance(ms=4000)
    newest = harness.alice.post("ask", reward="9")
    harness.box.advance(ms=1500)
    harness.node.reserves = Reserves(tokens=CR, supply=3 * CR, uncollected=0, uncredited=0, frozen=False, read_ms=0)
    expected = {
        "piecework_shortfall_tokens": 2,
        "piecework_jobs default open": 2,
        "piecework_oldest_open_job_age_seconds default": 5.5,
        "piecework_settlements_total default": 1,
        "piecework_settled_tokens_total default": 2.5,
        "piecework_slashes_total default": 1,
        "piecework_slashed_tokens_total default": 2,
        "piecework_writer": 1,
    }
    metrics = scrape()
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["piecework_commit_seconds_count"] == metrics["piecework_log_position"] - 1
    assert metrics[f"piecework_logged_bytes_total {harness.alice.address}"] > 1000
    for job, age_s in ((oldest, 1.5), (newest, 0)):
        job.cancel()
        assert scrape()["piecework_oldest_open_job_age_seconds default"] == age_s


def test_a_real_server_guards_its_metrics_and_logs_json_without_secrets(site):
    server = site.serve("--log-format", "json", "--public")
    token = site.run("metrics-token").stdout.strip()

    def scrape(token):
        return httpx.get(f"{site.url}/metrics", headers={"authorization": f"Bearer {token}"}, trust_env=False)

    assert httpx.get(f"{site.url}/metrics", trust_env=False).status_code == scrape(token[:-1]).status_code == 401
    with site.connect() as market:
        market.send("register_worker", queue="default", stake=10**7)
        job = market.post("ask", "private question", reward="1", review=0)
        market.send("claim_job", job=job.id)
        answer(market, job.id, "private answer")
    eventually(lambda: parse(scrape(token).text)["piecework_crank_lag_seconds_count"] == 1)
    code = site.run("dashboard", "--read-only").stdout.strip().partition("#")[2]
    session = httpx.post(f"{site.url}/dashboard/login", data={"code": code}, trust_env=False).cookies

    lines = [json.loads(line) for line in server.output.splitlines()]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    assert {"serving", "login"} <= {line.get("event") for line in lines}
    assert not any(secret in server.output for secret in ("private", token, code, *session.values()))


def test_a_standby_is_alive_but_not_ready(site, postgres):
    database = postgres.new_market()
    writer, standby = site.serve("--db", database), site.serve("--db", database)
    with httpx.Client(headers={"authorization": f"Bearer {site.run('metrics-token').stdout.strip()}"}) as http:

        def state(node):
            health = [http.get(f"{node.url}/{path}").status_code for path in ("healthz", "readyz")]
            return [*health, parse(http.get(f"{node.url}/metrics").text)["piecework_writer"]]

        assert [state(writer), state(standby)] == [[200, 200, 1], [200, 503, 0]]
        assert f'href="{writer.url}/dashboard"' in http.get(f"{standby.url}/dashboard").text
    assert site.run("dashboard", "--read-only", "--url", standby.url).stdout.startswith(writer.url)


def test_a_fault_in_an_api_route_is_logged_with_its_route(harness, monkeypatch, caplog):
    monkeypatch.setattr(Service, "authenticate", lambda *_: 1 / 0)
    assert harness.guest().request("GET", "/v1/jobs?kind=private").status_code == 500
    assert caplog.records[0].exc_info[0] is ZeroDivisionError
    assert [(record.event, record.route) for record in caplog.records] == [("request_failed", "/v1/jobs")]
