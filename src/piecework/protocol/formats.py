"""Telling what bytes are from their start."""

import re
from typing import Final, Literal, NamedTuple

SNIFFED_BYTES: Final = 1024


class Format(NamedTuple):
    name: str
    extension: str
    shown_as: Literal["text", "hex", "numbers", "image", "audio", "video"]
    # Only formats that cannot hold a script have a type of their own. So SVG and HTML are text.
    content_type: str = "application/octet-stream"


JSON: Final = Format("JSON", "json", "text")
TEXT: Final = Format("text", "txt", "text")
BINARY: Final = Format("bytes", "bin", "hex")

_SIGNATURES: Final = {
    rb"\x89PNG\r\n\x1a\n": Format("PNG image", "png", "image", "image/png"),
    rb"\xff\xd8\xff": Format("JPEG image", "jpg", "image", "image/jpeg"),
    rb"GIF8[79]a": Format("GIF image", "gif", "image", "image/gif"),
    rb"RIFF....WEBP": Format("WebP image", "webp", "image", "image/webp"),
    rb"BM....\0\0\0\0": Format("BMP image", "bmp", "image", "image/bmp"),
    rb"....ftypavi[fs]": Format("AVIF image", "avif", "image", "image/avif"),
    rb"....ftyp(hei|mif1)": Format("HEIC image", "heic", "hex"),
    rb"II\*\0|MM\0\*": Format("TIFF image", "tiff", "hex"),
    rb"RIFF....WAVE": Format("WAV audio", "wav", "audio", "audio/wav"),
    rb"ID3[\x02-\x04]|\xff[\xe3\xf2\xf3\xfa\xfb]": Format("MP3 audio", "mp3", "audio", "audio/mpeg"),
    rb"fLaC": Format("FLAC audio", "flac", "audio", "audio/flac"),
    rb"OggS\0": Format("Ogg audio", "ogg", "audio", "audio/ogg"),
    rb"....ftypM4A ": Format("MP4 audio", "m4a", "audio", "audio/mp4"),
    rb"....ftypqt  ": Format("QuickTime video", "mov", "video", "video/mp4"),
    rb"....ftyp": Format("MP4 video", "mp4", "video", "video/mp4"),
    rb"\x1a\x45\xdf\xa3.{0,60}webm": Format("WebM video", "webm", "video", "video/webm"),
    rb"\x1a\x45\xdf\xa3": Format("Matroska video", "mkv", "video", "video/x-matroska"),
    rb"PK\x03\x04": Format("ZIP archive", "zip", "hex"),
    rb"\x1f\x8b\x08": Format("gzip archive", "gz", "hex"),
}
_PDF: Final = Format("PDF document", "pdf", "hex")
_NOT_IN_TEXT: Final = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def format_of(head: bytes) -> Format:
    head = head[:SNIFFED_BYTES]
    if head.startswith(b"%PDF-"):
        return _PDF
    # A few bytes that are not UTF-8 are an older encoding, or a character that `head` cuts in two.
    if not _NOT_IN_TEXT.search(head) and 5 * head.decode(errors="replace").count("\ufffd") <= len(head):
        return TEXT
    return next((found for start, found in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), BINARY)
