"""Answering a job without a worker."""

from piecework.protocol.attachments import digest, pack
from piecework.protocol.instructions import FailJob, SubmitResult


def answer(client, job, value, instruction=SubmitResult):
    """Submit a result, or give a job back, with a real attachment."""
    attachment = pack(value)
    field = "reason_hash" if instruction is FailJob else "hash"
    client._thread.run(client._inner.session.do(instruction(job, **{field: digest(attachment)}), attachment))
