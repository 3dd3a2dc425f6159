"""Embeds texts: a whole file of any size in one long job, or one text in each job, many jobs at a time."""

from collections.abc import Iterator
from itertools import islice

import numpy
from encoder import WIDTH, Encoder

import piecework

BATCH = 32
LONGEST_LINE = 1 << 16

worker = piecework.Worker(offers={"model": "all-MiniLM-L6-v2"})
encoder: Encoder


@worker.setup
def load_model() -> None:
    global encoder
    encoder = Encoder()


@worker.handler("embed", batch=BATCH)
def embed(texts: list[str]) -> numpy.ndarray:
    return encoder.encode(texts)


@worker.handler("embed-file")
def embed_file(texts: piecework.File) -> piecework.File:
    """A .npy file with a row for each line."""
    job, count = piecework.current_job(), sum(1 for _ in lines_of(texts))
    job.log(f"{count:,} lines")
    path, lines = job.folder / "vectors.npy", lines_of(texts)
    vectors = numpy.lib.format.open_memmap(path, "w+", "float32", (count, WIDTH))
    for start in range(0, count, BATCH):
        job.progress(start / count, f"{start:,} of {count:,} lines")
        vectors[start : start + BATCH] = encoder.encode(list(islice(lines, BATCH)))
    vectors.flush()
    return piecework.File(path)


def lines_of(texts: piecework.File) -> Iterator[str]:
    with texts.open() as file:
        while line := file.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise piecework.Reject(f"a line has {LONGEST_LINE:,} bytes or more.")
            yield line.decode(errors="replace").strip()


if __name__ == "__main__":
    worker.run()
