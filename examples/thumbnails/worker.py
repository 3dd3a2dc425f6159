"""Turns the bytes of an image into those of its thumbnail, in the same format."""

import io
import os

from PIL import Image, ImageOps

import piecework

SIZE = (128, 128)
# A payload is a stranger's file, so only these decoders get to see it.
FORMATS = ("JPEG", "PNG", "WEBP")

worker = piecework.Worker(concurrency=os.cpu_count() or 1)


@worker.handler("thumbnail")
def thumbnail(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        image.thumbnail(SIZE)
        result = io.BytesIO()
        ImageOps.exif_transpose(image).save(result, image.format)
    return result.getvalue()


if __name__ == "__main__":
    worker.run()
