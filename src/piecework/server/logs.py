"""The server's logs, for people or as JSON Lines. Nothing is logged for a job, so no payload can reach them."""

import logging
from typing import Final, Literal

from pythonjsonlogger.msgspec import MsgspecFormatter

from piecework.engine.commit import Commit
from piecework.protocol.limits import SECOND

LogFormat = Literal["text", "json"]

log = logging.getLogger("piecework.server")

_SLOW_S: Final = 1.0


def configure(format: LogFormat) -> None:
    """Send every library's logs and warnings to stderr."""
    handler = logging.StreamHandler()
    if format == "json":
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        formatter = MsgspecFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
        handler.setFormatter(formatter)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)


def warn_if_slow(commit: Commit) -> None:
    if commit.write_s > _SLOW_S:
        write_ms = round(commit.write_s * SECOND)
        fields = {"event": "slow_commit", "position": commit.position, "write_ms": write_ms}
        log.warning("entry %d took %d ms to reach the disk", commit.position, write_ms, extra=fields)
