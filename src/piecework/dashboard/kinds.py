"""The catalogue: what work is wanted and offered, and what members have said about it."""

from piecework.dashboard.evidence.display import indented
from piecework.dashboard.page_request import Context, PageRequest, checked
from piecework.protocol.queries import ListKinds, ListPresence


async def kinds(request: PageRequest) -> Context:
    return {"catalogue": await request.read(ListKinds(limit=500)), "changes_unlogged": True}


async def kind(request: PageRequest) -> Context:
    name = request.params["kind"]
    rows = (await request.read(checked(ListKinds, {"kind": name}))).kinds
    processes = (await request.read(ListPresence())).workers
    return {
        "name": name,
        "rows": [row for row in rows if row.queue],
        "descriptions": [one.published for one in rows[0].published] if rows else [],
        "processes": [one for one in processes if one.online and (one.kinds is None or name in one.kinds)],
        "indented": lambda text: indented(text.encode()).decode(),
        "changes_unlogged": True,
    }
