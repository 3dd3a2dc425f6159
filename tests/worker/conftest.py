import pytest

from tests.support.processes import serving
from tests.support.worker_harness import WorkerHarness


@pytest.fixture(scope="session")
def worker_host(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("host"))


@pytest.fixture
def harness(worker_host, tmp_path):
    harness = WorkerHarness(worker_host, tmp_path)
    yield harness
    harness.close()
