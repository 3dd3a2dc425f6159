"""A key's balance, and the commands that move money between wallets."""

from typing import TYPE_CHECKING

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.names import Names
from piecework.cli.options import Amount, Member, Name, Quantity, Text, Who, as_operator
from piecework.cli.output import counted, print_fields, print_json, say
from piecework.client.bonds import bonds_to_review
from piecework.local.home import address_of
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import GetBalance
from piecework.protocol.wording import describe_disputes, has_disputes

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket


async def balance(address: Member | None = None, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show a key's wallet, stakes and escrow, and what waits for its review or ruling."""
    async with client.connect_async() as market:
        found = await market.read(GetBalance(address_of(address) if address else market.address))
        bonds = await bonds_to_review(market.session, found.account)
    account, token = found.account, market.token
    amounts = {"wallet": account.wallet, "staked": found.staked, "escrowed": account.escrowed}
    amounts["total"] = sum(amounts.values())
    if json:
        print_json(
            to_json(account, token.to_text)
            | {name: token.to_text(amount) for name, amount in amounts.items()}
            | {"token": token.symbol, "disputes_to_rule": found.disputes_to_rule}
            | {"bonds_to_review": token.to_text(bonds), "blocked": found.blocked}
        )
        return
    print_fields(
        {
            "address": Names().full(account.address),
            **{name: token.show(amount) for name, amount in amounts.items()},
            "to review": _waiting(account.unreviewed, "result", "--mine --state submitted"),
            "to rule on": _waiting(found.disputes_to_rule, "dispute", "--state disputed"),
            "disputes": describe_disputes(account) if has_disputes(account) else None,
            "blocked": f"{counted(len(found.blocked), 'worker')}: piecework block" if found.blocked else None,
        }
    )
    if bonds > account.wallet:
        say(
            f"The wallet is {token.show(bonds - account.wallet)} short of the bonds for disputing every result that "
            f"waits for review, which come to {token.show(bonds)}. A result is paid unless it is disputed in time."
        )
    if not account.member:
        say(f"This key is not a member yet. Ask the operator to run: piecework invite {account.address}")


def _waiting(count: int, noun: str, filters: str) -> str | None:
    return f"{counted(count, noun)}: piecework job list {filters}" if count else None


async def invite(
    address: Who, /, *, credit: Amount | None = None, queue: Name = "default", client: Client = DEFAULT_CLIENT
) -> None:
    """For the operator: make a key a member, with access to a queue.

    Args:
        address: The address that `piecework keygen` printed, or a local key's name.
        credit: Mint this much for it too. A worker needs enough for its stake.
        queue: The queue that it may work in, even if that is invite-only.
    """
    guest = address_of(address)
    async with as_operator(client).connect_async() as market:
        units = market.token.to_units(credit or 0)
        await market.send("set_access", queue=queue, worker=guest, allowed=True)
        say(f"{Names().full(guest)} is a member, with access to queue {queue}.")
        if units:
            await _mint(market, guest, units)


async def mint(to: Who, amount: Quantity, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: make new credit, which also makes its holder a member.

    Args:
        to: An address, or a local key's name.
    """
    holder = address_of(to)
    async with as_operator(client).connect_async() as market:
        await _mint(market, holder, market.token.to_units(amount))


async def _mint(market: "AsyncMarket", holder: str, units: int) -> None:
    await market.send("mint", to=holder, amount=units)
    say(f"Minted {market.token.show(units)} for {Names().full(holder)}.")


async def transfer(to: Who, amount: Quantity, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Pay another member from this key's wallet.

    Args:
        to: A member's address, or a local key's name.
    """
    payee = address_of(to)
    async with client.connect_async() as market:
        await market.transfer(payee, amount)
        say(f"Sent {market.token.show(market.token.to_units(amount))} to {Names().full(payee)}.")


async def burn(amount: Quantity, /, *, memo: Text | None = None, client: Client = DEFAULT_CLIENT) -> None:
    """Destroy this key's own credit, for a cash-out that the operator pays elsewhere.

    Args:
        memo: A note for the statement, such as an invoice's number. Every member can read it.
    """
    async with client.connect_async() as market:
        await market.burn(amount, memo)
        say(f"Burned {market.token.show(market.token.to_units(amount))}.")
        say(f"The operator can check it with: piecework statement {market.address}")
