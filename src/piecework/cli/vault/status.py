"""`piecework vault status`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from piecework.cli.chain import DEFAULT_CLUSTER, Cluster
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import print_fields, print_json, print_table
from piecework.cli.vault.opening import Leaves, Opened, VaultAddress, opened
from piecework.protocol.errors import PieceworkError
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import SECOND
from piecework.protocol.units import show_duration

if TYPE_CHECKING:
    from piecework.solana.accounts import Terms, VaultState


async def status(
    *,
    vault: VaultAddress = None,
    leaves: Leaves = (),
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Show the vault, what its witnesses say and what it owes you. Also keeps your latest proof."""
    async with opened(client, cluster, vault, leaves) as at:
        await at.keep_proofs()
        state = await at.vault.state(final=False)
        doubts, yours = await witness_doubts(at, state), await _yours(at, state)
    if json:
        facts = {"vault": at.vault.address, "program": at.vault.program, "freezes_at_s": state.freezes_at_s}
        amounts = {name: None if units is None else at.token.to_text(units) for name, units in yours.items()}
        print_json(facts | to_json(state, at.token.to_text) | {"witnesses": doubts, "yours": amounts})
        return
    show = at.token.show
    print_fields({"vault": at.vault.address, **describe_terms(state.terms), **_describe_roots(state)})
    print()
    totals = {"reserves": state.reserves, "deposited in all": state.deposited, "paid in all": state.paid}
    named = totals | {f"your {name.replace('_', ' ')}": units for name, units in yours.items()}
    print_fields({name: "unknown" if units is None else show(units) for name, units in named.items()})
    print()
    print_table(("witness", "says"), [(address, doubt or "all is well") for address, doubt in doubts.items()])


def describe_terms(terms: "Terms") -> dict[str, object]:
    return {
        "token": terms.mint,
        "a root needs": f"{terms.threshold} of {len(terms.witnesses)} witnesses, and no veto by any",
        "veto delay": show_duration(terms.veto_delay_s * SECOND),
        "escape after": f"{show_duration(terms.escape_after_s * SECOND)} without a new root",
    }


async def witness_doubts(at: Opened, state: "VaultState", more_urls: Sequence[str] = ()) -> dict[str, str | None]:
    """For each witness, why it does not vouch for the vault, or None if it does."""
    reports = await at.peers.reports([*more_urls, *at.witness_urls], at.vault)
    recent_s = state.now_s - state.terms.veto_delay_s / 2
    doubts: dict[str, str | None] = dict.fromkeys(state.terms.witnesses, "it does not answer.")
    for witness, report in reports.items():
        doubts[witness] = report.alarm or (None if report.now_s >= recent_s else "its word is out of date.")
    return doubts


def _describe_roots(state: "VaultState") -> dict[str, Any]:
    def left(until_s: int) -> str:
        return show_duration((until_s - state.now_s) * SECOND)

    pending, until_s = state.pending, state.pending_until_s or 0
    return {
        "state": "FROZEN for good. Get your tokens out: piecework vault escape"
        if state.frozen
        else f"open; freezes in {left(state.freezes_at_s)} unless a root takes effect",
        "root in effect": f"{state.root.digest.hex()}, for entry {state.root.position}",
        "pending root": pending and f"{pending.digest.hex()}, for entry {pending.position}, in {left(until_s)}",
    }


async def _yours(at: Opened, state: "VaultState") -> dict[str, int | None]:
    receipt = await at.vault.receipt(at.key.address, final=False)
    try:
        balance = (await at.proofs.under(state.root)).balance
    except PieceworkError:
        balance = None
    return {
        "token_account": await at.vault.token_balance(at.key.address, final=False),
        "deposits": receipt.deposited,
        "payouts": receipt.paid,
        "collectable": receipt.withdrawable(balance) if balance else None,
        "escape_value": receipt.escapable(balance) if balance else None,
    }
