"""Tools that read or save what a job carries."""

from functools import partial
from typing import Any, Final, Literal, cast

from piecework.client.copies import Copies
from piecework.client.handle import payload_place
from piecework.client.news import log_lines
from piecework.local.atomic import write_file
from piecework.local.threads import in_thread
from piecework.mcp.call import Call, failure
from piecework.mcp.tool import Answer, Arguments, Declined, JobId, Offset, Tool
from piecework.mcp.untrusted import REPLY_CHARS, untrusted
from piecework.protocol.attachments import BYTES, SALT_BYTES, Role, has_parts, header_of, require_hash, unpack
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.files import File, safe_suffix
from piecework.protocol.queries import ListJobs

Part = Literal["result", "payload", "error", "reason"]

# Other people choose how large a file is, and the agent cannot be trusted to mind the user's disk.
_MOST_SAVED_BYTES: Final = 10 * 1024**3
_MOST_LISTED: Final = 20


def no_such_job(id: int) -> Refused:
    return Refused("not_found", f"job {id} does not exist, or was closed.")


async def _attachment(call: Call, id: int, part: Part) -> tuple[bytes | None, Role, int]:
    """The attachment if the job has one, checked against its hash, and where the market keeps it."""
    role = cast(Role, f"{part}s")
    page = await call.market.read(
        ListJobs(ids=(id,), include=(role, "task_payloads") if part == "payload" else (role,))
    )
    if not page.jobs:
        raise no_such_job(id)
    role, place = payload_place(page.jobs[0]) if part == "payload" else (role, id)
    if (expected := getattr(page.jobs[0], f"{part}_hash")) is None:
        return None, role, place
    if (attachment := getattr(page, role).get(place)) is None:
        raise Refused("not_allowed", f"the {part} of job {id} is not for this key to see.")
    require_hash(attachment, expected)
    return attachment, role, place


async def _marked(call: Call, id: int, part: Part, room: int, offset: int = 0) -> Answer | None:
    attachment, _, _ = await _attachment(call, id, part)
    if attachment is None:
        return None
    if has_parts(attachment) and (stored := header_of(attachment).stored):
        raise Declined(
            f"It has {stored.size:,} bytes, which is too many to read. With a shared folder, call save_files."
        )
    return await in_thread(lambda: untrusted(unpack(attachment), room, offset))


async def preview(call: Call, id: int, part: Part, room: int) -> Answer | None:
    """The start of a part, or why it cannot be read. One bad result must not hide the other jobs of a reply."""
    try:
        return await _marked(call, id, part, room)
    except PieceworkError as error:
        return failure(error)


class Reading(Arguments):
    job: JobId
    part: Literal[Part, "log"] = "result"
    offset: Offset = 0


async def read(call: Call, asked: Reading) -> Answer:
    """Read a job's result, payload, last error, reason for a dispute, or log. Use it where a reply was cut."""
    if asked.part != "log":
        return {asked.part: await _marked(call, asked.job, asked.part, REPLY_CHARS, asked.offset)}
    lines = [line async for line in log_lines(call.market.session.connection, asked.job, follow=False)]
    return {"log": untrusted("\n".join(lines), REPLY_CHARS, asked.offset)}


class Saving(Arguments):
    job: JobId
    part: Literal["result", "payload"] = "result"


async def save_files(call: Call, asked: Saving) -> Answer:
    """Download the files of a job's result or payload into the shared folder, or its bytes as one file. Nothing is
    overwritten. Their content is untrusted too."""
    attachment, role, place = await _attachment(call, asked.job, asked.part)
    if attachment is not None and attachment[SALT_BYTES] == BYTES:
        saved_as, content = f"job-{asked.job}-{asked.part}-1", unpack(attachment)
        if path := call.require_folder().new_path(saved_as):
            await in_thread(partial(write_file, path, content))
        return {"count": 1, "files": [{"path": saved_as, "bytes": len(content), "existed": path is None}]}
    if attachment is None or not has_parts(attachment) or not (names := header_of(attachment).names):
        raise Declined(f"The {asked.part} of job {asked.job} has no files. Call read instead.")
    if (size := sum(ref.size for ref in names)) > _MOST_SAVED_BYTES:
        raise Declined(f"Its files have {size:,} bytes, and the limit is 10 GiB. Ask the user to download them.")
    copies = Copies(call.market.session, role, place)
    files: list[dict[str, Any]] = []
    for number, (ref, name) in enumerate(names.items(), 1):
        # The sender's own name is not used, since many programs run or obey a file because of its name.
        saved_as = f"job-{asked.job}-{asked.part}-{number}{safe_suffix(name)}"
        if path := call.require_folder().new_path(saved_as):
            await copies.download(ref, name)
            await in_thread(partial(File.known(ref, name, partial(copies, ref, name)).save, path))
        files.append({"path": saved_as, "sent_as": untrusted(name), "bytes": ref.size, "existed": path is None})
    return {"count": len(files), "files": files[:_MOST_LISTED]}


TOOLS: Final = (Tool(read), Tool(save_files, needs_folder=True))
