import os
from contextlib import AsyncExitStack

import pytest

from tests.stored_files.served import Served


@pytest.fixture
async def serve(tmp_path):
    async with AsyncExitStack() as stack:

        async def serve(database=None, **options):
            return await stack.enter_async_context(Served(database or str(tmp_path / "market.db"), tmp_path, **options))

        yield serve


@pytest.fixture
async def market(serve):
    return await serve()


@pytest.fixture
def bucket(monkeypatch):
    """An empty bucket on a mock of S3. With all of these set, no client looks anywhere else for credentials."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint, name = f"http://127.0.0.1:{server.get_host_and_port()[1]}", f"b{os.urandom(6).hex()}"
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    for variable, value in (settings | {"ALLOW_HTTP": "true", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="test", aws_secret_access_key="test")
    s3.create_bucket(Bucket=name)
    yield f"s3://{name}/some/prefix"
    s3.close()
    server.stop()
