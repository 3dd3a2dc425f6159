"""The place where files are kept is down, or cannot be used."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from piecework import File
from piecework.engine.file_outages import FileOutages
from piecework.protocol.errors import Unavailable
from piecework.protocol.queries import ListWorkers
from piecework.store.buckets import BucketBlobs
from piecework.store.database import StoreError
from tests.support.processes import eventually
from tests.support.relay import Relay


def test_a_worker_keeps_its_job_through_an_outage_of_the_bucket(bucket, site, tmp_path, monkeypatch):
    with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        site.serve("--files", bucket)
        script = "touch started; until [ -e go ]; do sleep 0.05; done; echo done > $0"
        site.start("worker", "--kind", "do", "--", "sh", "-c", script, "{output}")
        (tmp_path / "in").write_text("x")
        with site.connect() as market:
            job = market.post("do", File(tmp_path / "in"), reward=1, timeout=10, max_retries=0)
            eventually((site.folder / "started").exists)
            relay.silence(new_ones_too=True)
            (site.folder / "go").touch()
            eventually(lambda: market.read(ListWorkers()).outage_ms > 10_000, 60)
            relay.restore()
            relay.drop()
            assert Path(job.result(60)).read_bytes() == b"done\n"
            assert market.read(ListWorkers()).workers[0].given_back == 0


def down():
    raise StoreError("down")


@pytest.mark.parametrize(("probe", "is_outage"), [(down, True), (time.time, False)])
async def test_a_failed_transfer_is_an_outage_only_if_a_probe_fails_too(caplog, probe, is_outage):
    probes, told = [], []
    outages = FileOutages(lambda: probes.append(1) or probe(), told.append)
    watching = asyncio.create_task(outages.watch())
    failures = 0
    while len(probes) < 2:
        with suppress(Unavailable):
            await outages.call(down)
        failures += 1
        await asyncio.sleep(0.05)
    watching.cancel()
    assert bool(told) is is_outage and 0 < caplog.text.count("stored files: down") < failures


def test_an_endpoint_without_tls_is_refused_with_the_way_out(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(StoreError, match="AWS_ALLOW_HTTP=true"):
        BucketBlobs(bucket).exists("a")
