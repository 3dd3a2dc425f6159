"""`piecework vault …`. The Solana extra is imported only once a command has checked that it is installed."""

import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Final

import msgspec
from cyclopts import App, Parameter
from rich.console import Console
from rich.prompt import Confirm

from piecework.cli.chain import DEFAULT_CLUSTER, Cluster, require_urls, server_urls
from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.options import Amount
from piecework.cli.output import json_text, print_fields, print_json, print_table, safe, say
from piecework.local.home import load_key
from piecework.protocol import attachments
from piecework.protocol.errors import PieceworkError, UsageError
from piecework.protocol.instructions import INSTRUCTIONS
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import SECOND
from piecework.protocol.transactions import MALFORMED, build
from piecework.protocol.units import Token, show_duration
from piecework.protocol.wording import FROZEN

if TYPE_CHECKING:
    from piecework.solana.accounts import Terms, VaultState
    from piecework.solana.clock import Moment
    from piecework.solana.session import VaultSession

app = App(name="vault", help="Move real tokens in and out of a market that a vault on Solana backs.")

# In half of this, a witness must be able to send a veto, see it expire, and send another.
_SHORTEST_DELAY: Final = timedelta(minutes=10)

Leaves = Annotated[
    tuple[str, ...],
    Parameter(
        metavar="URL|FILE|FOLDER",
        show_default=False,
        help="Another place to look for the leaves or your proof. May be given many times.",
    ),
]

Destination = Annotated[
    str | None,
    Parameter(metavar="ADDRESS", help="A token account of yours to be paid at. Default: your associated one."),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Holding:
    """The options of a holder's commands."""

    vault: Annotated[str | None, Parameter(metavar="ADDRESS", env_var="PIECEWORK_VAULT")] = None
    """The vault. Default: the one that the server names, or named when it last answered."""

    json: Json = False
    client: Client = DEFAULT_CLIENT
    cluster: Cluster = DEFAULT_CLUSTER

    @asynccontextmanager
    async def open(self, leaves: Sequence[str] = (), *, needs_server: bool = False) -> AsyncIterator["VaultSession"]:
        async with self.cluster.connect() as chain:
            from piecework.solana.session import open_session

            key, servers, poll_s = load_key(self.client.key), server_urls(self.client), self.cluster.poll_s
            async with open_session(chain, key, servers, self.vault, leaves, poll_s, say, needs_server) as session:
                yield session

    def report(self, fields: dict[str, str], text: str) -> None:
        print(json_text(fields, indent=2) if self.json else safe(text))
        # The holder's note of what was under way is deleted next, so the user must have been told by then.
        sys.stdout.flush()

    def report_amounts(self, token: Token, text: str, **amounts: int) -> None:
        shown = text.format_map({name: token.show(units) for name, units in amounts.items()})
        self.report({name: token.to_text(units) for name, units in amounts.items()}, shown)

    def report_relay(self, id: str) -> None:
        self.report({"transaction": id}, id)
        say(f"The witness holds the server to this transaction. See what became of it: piecework transaction {id}")


_DEFAULTS: Final = Holding()


async def _keep_proofs(session: "VaultSession") -> None:
    try:
        await session.proofs.refresh()
    except PieceworkError as error:
        say(f"warning: could not keep your latest proof: {error}")


@app.command
async def deploy(
    *,
    mint: Annotated[str, Parameter(metavar="ADDRESS")],
    witness: Annotated[tuple[str, ...], Parameter(metavar="ADDRESS")],
    threshold: int | None = None,
    veto_delay: Duration = timedelta(hours=1),
    escape_after: Duration = timedelta(days=7),
    program: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Make a vault for a new market, and print its address. Its terms never change. Refused on mainnet.

    The key pays in SOL, and gets no power over the vault. If it is cut short, run it again.

    Args:
        mint: The token, which must be a classic SPL Token.
        witness: A witness's address. Once for each, up to 9.
        threshold: How many witnesses must sign a root. Default: a bare majority.
        veto_delay: How long any witness can veto a root. At least 10m.
        escape_after: How long the vault goes without a new root before it freezes. At least 10 veto delays.
        program: A program that another key has deployed. Default: this key's own, which is deployed only once.
    """
    async with cluster.connect() as chain:
        from piecework.solana.accounts import Terms
        from piecework.solana.deploy import deploy_vault

        if veto_delay < _SHORTEST_DELAY:
            raise UsageError("--veto-delay is at least 10m, so that a witness has time to land a veto.")
        terms = Terms(
            market=os.urandom(32),
            mint=mint,
            witnesses=witness,
            threshold=len(witness) // 2 + 1 if threshold is None else threshold,
            veto_delay_s=int(veto_delay.total_seconds()),
            escape_after_s=int(escape_after.total_seconds()),
        )
        async with deploy_vault(chain, terms, load_key(client.key), program, say) as vault:
            if json:
                print_json({"vault": vault.address, "program": vault.program, "market": vault.terms.market.hex()})
            else:
                print(vault.address)
            # The note of this deployment is deleted next, so the user must have the address by then.
            sys.stdout.flush()
    say(
        "The program is unaudited: use test tokens only. The escape time is running, so start these soon:\n"
        f"  piecework witness {vault.address} --key KEY --url MARKET_URL   # each witness\n"
        f"  piecework serve --vault {vault.address} --witness WITNESS_URL ..."
    )


@app.command
async def status(*, leaves: Leaves = (), options: Holding = _DEFAULTS) -> None:
    """Show the vault, what its witnesses say and what it owes you. Also keeps your latest proof."""
    async with options.open(leaves) as session:
        await _keep_proofs(session)
        state = await session.vault.state(final=False)
        doubts, yours = await session.doubts(state), await session.holdings(state)
    if session.key_problem:
        say(f"warning: {safe(session.key_problem)}")
    if not session.vault.takes_deposits:
        from piecework.solana.vault import FIRST_PROGRAM

        say(f"warning: this vault's program {FIRST_PROGRAM}")
    if options.json:
        facts = {"vault": session.vault.address, "program": session.vault.program, "freezes_at_s": state.freezes_at.s}
        amounts = {name: None if units is None else session.token.to_text(units) for name, units in yours.items()}
        print_json(facts | to_json(state, session.token.to_text) | {"witnesses": doubts, "yours": amounts})
        return
    show = session.token.show
    print_fields({"vault": session.vault.address, **_describe_terms(state.terms), **_describe_roots(state)})
    print()
    totals = {"reserves": state.reserves, "deposited in all": state.deposited, "paid in all": state.paid}
    named = totals | {f"your {name.replace('_', ' ')}": units for name, units in yours.items()}
    print_fields({name: "unknown" if units is None else show(units) for name, units in named.items()})
    print()
    print_table(("witness", "says"), [(address, doubt or "all is well") for address, doubt in doubts.items()])


def _describe_terms(terms: "Terms") -> dict[str, object]:
    return {
        "token": terms.mint,
        "a root needs": f"{terms.threshold} of {len(terms.witnesses)} witnesses, and no veto by any",
        "veto delay": show_duration(terms.veto_delay_s * SECOND),
        "escape after": f"{show_duration(terms.escape_after_s * SECOND)} without a new root",
    }


def _describe_roots(state: "VaultState") -> dict[str, Any]:
    def left(deadline: "Moment") -> str:
        return show_duration(state.left_s(deadline) * SECOND)

    pending, until = state.pending, state.pending_until or state.now
    return {
        "state": FROZEN if state.frozen else f"open; freezes in {left(state.freezes_at)} unless a root takes effect",
        "root in effect": f"{state.root.digest.hex()}, for entry {state.root.position}",
        "pending root": pending and f"{pending.digest.hex()}, for entry {pending.position}, in {left(until)}",
    }


@app.command
async def deposit(
    amount: Amount,
    /,
    *,
    trust: Annotated[tuple[str, ...], Parameter(metavar="ADDRESS", show_default=False)] = (),
    yes: bool = False,
    options: Holding = _DEFAULTS,
) -> None:
    """Move tokens from your token account to your wallet in the market. If it is cut short, run it again.

    First checks the program's bytes, that nobody can upgrade it, that the vault is this market's, and that every
    witness vouches for it.

    Args:
        amount: How many tokens.
        trust: Ask only this witness to vouch, as when another is down. May be given many times.
        yes: Do not ask before a first deposit.
    """
    async with options.open(needs_server=True) as session:
        units = _units(session, amount)
        if not session.holder.is_depositing:
            session.require_own_key()
            await session.vault.verify()
            await _require_vouched(session, trust, options.cluster.poll_s)
            is_first = not (await session.vault.receipt(session.key.address, final=False)).deposited
            question = f"Deposit {safe(session.token.show(units))} on these terms?"
            console = Console(stderr=True, markup=False)
            if is_first and not yes and sys.stdin.isatty() and not Confirm.ask(question, console=console):
                raise PieceworkError("nothing was deposited.")
        async with session.holder.deposit(units) as wallet:
            await _keep_proofs(session)
            text = "Deposited {deposited}. Your wallet has {wallet}."
            options.report_amounts(session.token, text, deposited=units, wallet=wallet)


async def _require_vouched(session: "VaultSession", trusted: Sequence[str], poll_s: float) -> None:
    terms = session.vault.terms
    if strangers := set(trusted) - set(terms.witnesses):
        raise UsageError(f"{min(strangers)} is not a witness of this vault. See: piecework vault status")
    vouched, doubts = await session.ask_to_vouch(trusted, poll_s)
    for name, value in {"vault": session.vault.address, **_describe_terms(terms)}.items():
        say(f"{name}: {value}")
    for witness, doubt in doubts.items():
        say(f"witness {witness}: {safe(doubt or 'all is well')}")
    if not vouched:
        raise PieceworkError(
            "not every witness vouches for the vault, so nothing was deposited. "
            "To rely on some of them alone, name each with --trust."
        )
    say("Your tokens are safe only while one of these witnesses is honest and running. The program is unaudited.")


@app.command
async def withdraw(
    amount: Amount | None = None,
    /,
    *,
    no_wait: bool = False,
    via: Annotated[str | None, Parameter(metavar="URL")] = None,
    to: Destination = None,
    leaves: Leaves = (),
    options: Holding = _DEFAULTS,
) -> None:
    """Debit your wallet, wait for a root that shows it, and collect the tokens. If it is cut short, run it again.

    Args:
        amount: How many tokens. Without it, this only finishes earlier withdrawals.
        no_wait: Collect what can be had now, and leave the rest for a later call.
        via: Hand the debit to this witness, because the server ignores you. Collect with a later call.
    """
    async with options.open(leaves) as session:
        units = None if amount is None else _units(session, amount)
        if via is not None:
            require_urls("--via", via)
            async with session.holder.withdraw_via(units, session.peers, via) as id:
                options.report_relay(id)
            say("Collect it, once a root has it, with: piecework vault withdraw")
            return
        is_new = not session.holder.is_withdrawing
        if is_new and units:
            session.require_own_key()
        async with session.holder.withdraw(units, wait=not no_wait, to=to) as done:
            if is_new and not (done.collected or done.waiting):
                session.require_own_key()
            await _keep_proofs(session)
            later = " {waiting} awaits a root: collect it with `piecework vault withdraw`." if done.waiting else ""
            held = await session.vault.token_balance(session.key.address, at=to)
            text = "Collected {collected}. Your token account has {token_account}." + later
            options.report_amounts(
                session.token, text, collected=done.collected, waiting=done.waiting, token_account=held
            )


@app.command
async def relay(
    witness: Annotated[str, Parameter(metavar="WITNESS_URL")],
    instruction: Annotated[str, Parameter(metavar="INSTRUCTION")],
    /,
    *,
    attach: Annotated[str | None, Parameter(metavar="JSON")] = None,
    options: Holding = _DEFAULTS,
) -> None:
    """Hand a witness an instruction that the server ignores. The server must then log it, or the vault freezes.

    The transaction has no expiry, and cannot be taken back.

    Args:
        witness: Where the witness listens.
        instruction: Its JSON form, such as '{"op": "cancel_job", "job": 7}'. Amounts are base units in strings.
        attach: The payload, result or reason that goes with it. The witness can read this.
    """
    require_urls("WITNESS_URL", witness)
    fields, attached = _parse("INSTRUCTION", instruction, dict[str, Any]), []
    op = fields.pop("op", None)
    if attach is not None:
        declared = INSTRUCTIONS.get(str(op))
        if declared is None or declared.attaches is None:
            raise UsageError(f"{op!r} is not an instruction that takes an attachment.")
        attached.append(attachments.pack(_parse("--attach", attach, Any)))
        fields[declared.attaches] = attachments.digest(attached[0]).hex()
    checked = build(op, fields, amounts_as_text=True)
    async with options.open() as session:
        options.report_relay(await session.relay(witness, checked, attached))


@app.command
async def escape(*, to: Destination = None, leaves: Leaves = (), options: Holding = _DEFAULTS) -> None:
    """Take all that a frozen vault owes you. It needs no server and no witness, only your proof or the leaves."""
    async with options.open(leaves) as session:
        if not (collected := await session.escape(to)):
            session.require_own_key()
        held = await session.vault.token_balance(session.key.address, final=False, at=to)
        text = "Collected {collected}. Your token account has {token_account}, and the vault owes you nothing."
        options.report_amounts(session.token, text, collected=collected, token_account=held)
        if not collected and not (await session.vault.receipt(session.key.address, final=False)).paid:
            say("This key had no money here. If it was granted or replaced, give the account's own key with --key.")


def _units(session: "VaultSession", amount: str) -> int:
    if not (units := session.token.to_units(amount)):
        raise UsageError("the amount must be above 0.")
    return units


def _parse(name: str, text: str, form: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=form)
    except MALFORMED as error:
        raise UsageError(f"{name} is not the JSON that is needed: {error}.") from None
