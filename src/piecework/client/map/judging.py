"""What several workers' answers to one payload prove."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from piecework.client.agreement import Same

# Two against one happens by chance whenever answers vary among a few values, so the majority has to repeat its answer.
ANSWERS_TO_CONVICT: Final = 4


class Answer(NamedTuple):
    worker: str
    value: Any


class Agreed(NamedTuple):
    """Two accounts, or the creator's own, stand behind one answer. `liar` gave another."""

    liar: str | None = None


class AskAnother(NamedTuple):
    """One more answer is needed, from none of `but_not`."""

    but_not: set[str]
    workers_differ: bool


class Varied(NamedTuple):
    """No further answer could show who is right."""


def judge(answers: Sequence[Answer], same: Same, creator: str) -> Agreed | AskAnother | Varied:
    groups: list[list[Answer]] = []
    for answer in answers:
        if group := next((group for group in groups if same(group[0].value, answer.value)), None):
            group.append(answer)
        else:
            groups.append([answer])
    workers = {answer.worker for answer in answers}
    if len(groups) == 1:
        return Agreed() if len(workers) > 1 or creator in workers else AskAnother(workers, False)
    majority, minority, *others = sorted(groups, key=len, reverse=True)
    if others or len(minority) > 1:
        return Varied()
    if len(majority) == 1:
        # The creator trusts its own worker, so that one may break the tie by repeating itself.
        return AskAnother(workers - {creator}, True)
    accused = minority[0].worker
    if accused == creator or any(answer.worker == accused for answer in majority):
        return Varied()
    return Agreed(accused) if len(majority) >= ANSWERS_TO_CONVICT else AskAnother({accused}, True)
