"""`piecework crank`."""

from contextlib import suppress

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import counted, json_text, say
from piecework.client.bulk import subject_of
from piecework.client.crank import send_due


def crank(*, follow: bool = False, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Send whatever has fallen due, and print a line for each.

    That is missed deadlines, reviews and arbitrations that have passed, and tasks that can move on. The server does the
    same by itself, so this is for those who would rather not rely on it.

    Args:
        follow: Keep going until Ctrl-C.
    """
    sent = 0
    with client.connect() as market, suppress(*[KeyboardInterrupt] * follow):
        for instruction in send_due(market, follow=follow):
            op, noun = instruction.op(), subject_of(instruction.op())
            id = getattr(instruction, noun)
            print(json_text({"op": op, noun: id}) if json else f"{op} {noun} {id}", flush=True)
            sent += 1
    say(f"Sent {counted(sent, 'instruction')}." if sent else "Nothing was due.")
