"""`piecework vault deposit`, `withdraw`, `relay` and `escape`."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Final

import msgspec
from cyclopts import Parameter
from rich.console import Console
from rich.prompt import Confirm

from piecework.cli.chain import DEFAULT_CLUSTER, Cluster, require_urls
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import UsageError, print_json, safe, say
from piecework.cli.vault.opening import Leaves, Opened, VaultAddress, opened
from piecework.cli.vault.status import describe_terms, witness_doubts
from piecework.protocol import attachments
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import INSTRUCTIONS
from piecework.protocol.limits import SECOND
from piecework.protocol.transactions import MALFORMED, build, sign
from piecework.protocol.units import show_duration

Tokens = Annotated[str, Parameter(metavar="AMOUNT")]

# A witness that has just started, or just seen a new root, needs a few rounds to be sure.
_ROUNDS_FOR_WITNESSES: Final = 5


async def deposit(
    amount: Tokens,
    /,
    *,
    trust: Annotated[tuple[str, ...], Parameter(metavar="ADDRESS", show_default=False)] = (),
    yes: bool = False,
    vault: VaultAddress = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Move tokens from your token account to your wallet in the market. If it is cut short, run it again.

    First checks the program's bytes, that nobody can upgrade it, that the vault is this market's, and that every
    witness vouches for it.

    Parameters
    ----------
    amount
        How many tokens.
    trust
        Ask only this witness to vouch, as when another is down. May be given many times.
    yes
        Do not ask before a first deposit.
    """
    async with opened(client, cluster, vault, needs_server=True) as at:
        units = _units(at, amount)
        if not at.holder.is_depositing:
            await at.vault.verify()
            await _require_vouched(at, trust, cluster.poll_s)
            is_first = not (await at.vault.receipt(at.key.address, final=False)).deposited
            question = f"Deposit {safe(at.token.show(units))} on these terms?"
            console = Console(stderr=True, markup=False)
            if is_first and not yes and sys.stdin.isatty() and not Confirm.ask(question, console=console):
                raise PieceworkError("nothing was deposited.")
        async with at.holder.deposit(units) as account:
            await at.keep_proofs()
            _report(
                at, json, "Deposited {deposited}. Your wallet has {wallet}.", deposited=units, wallet=account.wallet
            )


async def _require_vouched(at: Opened, trusted: Sequence[str], poll_s: float) -> None:
    terms = at.vault.terms
    if strangers := set(trusted) - set(terms.witnesses):
        raise UsageError(f"{min(strangers)} is not a witness of this vault. See: piecework vault status")
    for rounds_left in reversed(range(_ROUNDS_FOR_WITNESSES)):
        state = await at.vault.state(final=False)
        if state.frozen:
            raise PieceworkError("the vault is frozen for good, and takes no deposit.")
        doubts = await witness_doubts(at, state)
        if (vouched := not any(doubts[witness] for witness in trusted or doubts)) or not rounds_left:
            break
        await asyncio.sleep(max(poll_s, 0.5))
    for name, value in {"vault": at.vault.address, **describe_terms(terms)}.items():
        say(f"{name}: {value}")
    for witness, doubt in doubts.items():
        say(f"witness {witness}: {safe(doubt or 'all is well')}")
    if not vouched:
        raise PieceworkError(
            "not every witness vouches for the vault, so nothing was deposited. "
            "To rely on some of them alone, name each with --trust."
        )
    say("Your tokens are safe only while one of these witnesses is honest and running. The program is unaudited.")


async def withdraw(
    amount: Tokens | None = None,
    /,
    *,
    no_wait: bool = False,
    via: Annotated[str | None, Parameter(metavar="URL")] = None,
    vault: VaultAddress = None,
    leaves: Leaves = (),
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Debit your wallet, wait for a root that shows it, and collect the tokens. If it is cut short, run it again.

    Parameters
    ----------
    amount
        How many tokens. Without it, this only finishes earlier withdrawals.
    no_wait
        Collect what can be had now, and leave the rest for a later run.
    via
        Hand the debit to this witness, because the server ignores you. Collect with a later run.
    """
    async with opened(client, cluster, vault, leaves) as at:
        units = None if amount is None else _units(at, amount)
        if via is not None:
            require_urls("--via", via)
            async with at.holder.withdraw_via(units, at.peers, via) as id:
                _report_relay(id, json)
            say("Collect it, once a root has it, with: piecework vault withdraw")
            return
        async with at.holder.withdraw(units, wait=not no_wait) as done:
            await at.keep_proofs()
            later = " {waiting} awaits a root: collect it with `piecework vault withdraw`." if done.waiting else ""
            held = await at.vault.token_balance(at.key.address)
            text = "Collected {collected}. Your token account has {token_account}." + later
            _report(at, json, text, collected=done.collected, waiting=done.waiting, token_account=held)


async def relay(
    witness: Annotated[str, Parameter(metavar="WITNESS_URL")],
    instruction: Annotated[str, Parameter(metavar="INSTRUCTION")],
    /,
    *,
    attach: Annotated[str | None, Parameter(metavar="JSON")] = None,
    vault: VaultAddress = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Hand a witness an instruction that the server ignores. The server must then log it, or the vault freezes.

    The transaction has no expiry, and cannot be taken back.

    Parameters
    ----------
    witness
        Where the witness listens.
    instruction
        Its JSON form, such as '{"op": "cancel_job", "job": 7}'. Amounts are base units in strings.
    attach
        The payload, result or reason that goes with it. The witness can read this.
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
    order = build(op, fields, amounts_as_text=True)
    async with opened(client, cluster, vault) as at:
        envelope = sign(at.key, at.vault.terms.market.hex(), None, [order])
        envelope.attachments = attached
        _report_relay((await at.peers.relay(witness, envelope)).id, json)


async def escape(
    *,
    vault: VaultAddress = None,
    leaves: Leaves = (),
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Take all that a frozen vault owes you. It needs no server and no witness, only your proof or the leaves."""
    async with opened(client, cluster, vault, leaves) as at:
        state = await at.vault.state(final=False)
        if not state.frozen:
            left = show_duration((state.freezes_at_s - state.now_s) * SECOND)
            raise PieceworkError(
                f"the vault is not frozen. It freezes in {left} unless a root takes effect. "
                "Until then: piecework vault withdraw"
            )
        collected = await at.vault.escape(at.key, await at.proofs.under(state.root))
        held = await at.vault.token_balance(at.key.address, final=False)
        text = "Collected {collected}. Your token account has {token_account}, and the vault owes you nothing."
        _report(at, json, text, collected=collected, token_account=held)


def _units(at: Opened, amount: str) -> int:
    if not (units := at.token.to_units(amount)):
        raise UsageError("the amount must be above 0.")
    return units


def _parse(name: str, text: str, form: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=form)
    except MALFORMED as error:
        raise UsageError(f"{name} is not the JSON that is needed: {error}.") from None


def _report(at: Opened, json: bool, text: str, **amounts: int) -> None:
    if json:
        print_json({name: at.token.to_text(units) for name, units in amounts.items()})
    else:
        print(safe(text.format_map({name: at.token.show(units) for name, units in amounts.items()})))
    # The note of what was under way goes next, so the user must have been told by then.
    sys.stdout.flush()


def _report_relay(id: str, json: bool) -> None:
    if json:
        print_json({"transaction": id})
    else:
        print(safe(id))
    sys.stdout.flush()
    say(f"The witness holds the server to this transaction. See what became of it: piecework transaction {id}")
