"""Blobs in S3, Google Cloud Storage or Azure. The credentials come from the environment, as obstore reads it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Final

from obstore.exceptions import BaseError
from obstore.store import from_url

from piecework.protocol.limits import MIB
from piecework.store.blobs import Blobs
from piecework.store.database import FormatError, StoreError

_SCHEMES: Final = ("s3://", "gs://", "az://")
_READ_BYTES: Final = 8 * MIB
_PART_BYTES: Final = 8 * MIB
# S3 takes no more parts than this for one object.
_MOST_PARTS: Final = 10_000


class BucketBlobs(Blobs):
    def __init__(self, url: str) -> None:
        if not url.startswith(_SCHEMES) or "@" in url or "?" in url:
            raise FormatError(
                "files go in a folder, or in a bucket named like s3://BUCKET/PREFIX (or gs:// or az://). "
                "Its credentials go in the environment."
            )
        self.name = url
        with self._errors():
            # Clients try again themselves, and should not wait for minutes to hear of a failure.
            self._store = from_url(url, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)})

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            said = str(error).splitlines()[0]
            # obstore refuses an endpoint without TLS in words that do not say so.
            if "http://" in said and "builder error" in said:
                said += ". The endpoint has no TLS. If its network is private, set AWS_ALLOW_HTTP=true."
            raise StoreError(f"{self.name}: {said}") from error

    def read(self, blob: str, start: int) -> bytes:
        with self._errors():
            return bytes(self._store.get_range(blob, start=start, length=_READ_BYTES))

    def write(self, blob: str, pieces: Iterable[bytes], size: int) -> None:
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS + 1)
        with self._errors():
            content = iter(pieces) if size > _PART_BYTES else b"".join(pieces)
            self._store.put(blob, content, chunk_size=part_bytes, max_concurrency=3)

    def exists(self, blob: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            self._store.head(blob)
            return True
        return False

    def delete(self, blob: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._store.delete(blob)

    def _times_written(self, folder: str) -> list[float]:
        with self._errors():
            return [found["last_modified"].timestamp() for found in self._store.list(folder).collect()]
