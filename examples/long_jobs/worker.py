"""Counts the lines in each language of a text that is too big to be a payload.

MODEL is the file that model.py wrote. ALLOWED_ORIGIN, such as https://data.example.org, is the one place that this
worker fetches from: a creator must not be able to point it at whatever else its machine can reach.
"""

import hashlib
import http.client
import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from model import Model, language_of

import piecework

MODEL = Path(os.environ["MODEL"])
ORIGIN = os.environ["ALLOWED_ORIGIN"].rstrip("/")
MOST_BYTES = 1 << 30
LONGEST_LINE = 1 << 16

worker = piecework.Worker()
model: Model = {}


@worker.setup
def load_model() -> None:
    model.update(json.loads(MODEL.read_text()))
    print(f"Loaded a model of {len(model)} languages.", file=sys.stderr, flush=True)


@worker.handler("languages")
def languages(source: dict[str, str]) -> dict[str, int]:
    with tempfile.TemporaryFile() as file:
        if download(source["url"], file) != source["sha256"]:
            raise ValueError("what the URL serves does not match the hash")
        file.seek(0)
        lines = (line.decode(errors="replace") for line in iter(lambda: file.readline(LONGEST_LINE), b""))
        return dict(Counter(language_of(model, line) for line in lines if line.strip()))


def download(url: str, file: IO[bytes]) -> str:
    """Returns the SHA-256 of what it wrote. Only the path is the creator's, and no redirect is followed."""
    if not url.startswith(f"{ORIGIN}/"):
        raise ValueError(f"this worker fetches only from {ORIGIN}")
    origin, digest = urlsplit(ORIGIN), hashlib.sha256()
    connect = http.client.HTTPSConnection if origin.scheme == "https" else http.client.HTTPConnection
    with closing(connect(origin.netloc, timeout=30)) as connection:
        connection.request("GET", url.removeprefix(ORIGIN))
        with connection.getresponse() as response:
            if response.status != 200:
                raise ValueError(f"the URL answered {response.status}")
            while chunk := response.read(1 << 20):
                if file.tell() + len(chunk) > MOST_BYTES:
                    raise ValueError(f"the input has more than {MOST_BYTES:,} bytes")
                digest.update(chunk)
                file.write(chunk)
    return digest.hexdigest()


if __name__ == "__main__":
    worker.run()
