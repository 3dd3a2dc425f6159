import pytest

from tests.support.processes import serving
from tests.support.yard import Yard


@pytest.fixture(scope="session")
def worker_host(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("host"))


@pytest.fixture
def yard(worker_host, tmp_path):
    yard = Yard(worker_host, tmp_path)
    yield yard
    yard.close()
