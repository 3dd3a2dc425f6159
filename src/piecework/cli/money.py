"""An account's balance, and the commands that move money between wallets."""

from typing import TYPE_CHECKING

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.grants import grant_fields, grant_json
from piecework.cli.options import Member, Quantity, Text, as_operator
from piecework.cli.output import counted, print_fields, print_json, say
from piecework.client.bonds import bonds_to_review
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import GetBalance
from piecework.protocol.wording import describe_disputes, has_disputes

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket


async def balance(address: Member | None = None, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show an account's wallet, stakes and escrow, and what waits for its review or ruling.

    Under a granted key, it also shows what the key may do, and how much of its cap is left.
    """
    async with client.connect_async() as market:
        found = await market.read(GetBalance(await market.address_of(address) if address else market.account))
        bonds = await bonds_to_review(market.session, found.account)
        await market.names.load()
    account, token = found.account, market.token
    grant = market.session.connection.identity.grant if account.address == market.account else None
    amounts = {"wallet": account.wallet, "staked": found.staked, "escrowed": account.escrowed}
    amounts["total"] = sum(amounts.values())
    if json:
        print_json(
            to_json(account, token.to_text)
            | {name: token.to_text(amount) for name, amount in amounts.items()}
            | {"token": token.symbol, "disputes_to_rule": found.disputes_to_rule}
            | {"bonds_to_review": token.to_text(bonds), "blocked": found.blocked}
            | {"grant": grant and grant_json(grant, token, found.now_ms)}
        )
        return
    print_fields(
        {
            "address": market.names.full(account.address),
            **{name: token.show(amount) for name, amount in amounts.items()},
            **({"key": market.names.full(grant.key)} | grant_fields(grant, token, found.now_ms) if grant else {}),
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
    if account.removed:
        say("This account was removed from the market. It can still finish its jobs, and take its money out.")
    elif not account.member:
        say(f"This key is not a member yet. Ask the operator to run: piecework invite {account.address}")


def _waiting(count: int, noun: str, filters: str) -> str | None:
    return f"{counted(count, noun)}: piecework job list {filters}" if count else None


async def mint(to: Member, amount: Quantity, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: make new credit, which also makes its holder a member."""
    async with as_operator(client).connect_async() as market:
        await mint_for(market, await market.address_of(to), market.token.to_units(amount))


async def mint_for(market: "AsyncMarket", holder: str, units: int) -> None:
    await market.send("mint", to=holder, amount=units)
    await market.names.load()
    say(f"Minted {market.token.show(units)} for {market.names.full(holder)}.")


def transfer(to: Member, amount: Quantity, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Pay another member from your wallet. A granted key cannot."""
    with client.connect() as market:
        payee, names = market.address_of(to), market.names
        market.transfer(payee, amount)
        say(f"Sent {market.token.show(market.token.to_units(amount))} to {names.full(payee)}.")


async def burn(amount: Quantity, /, *, memo: Text | None = None, client: Client = DEFAULT_CLIENT) -> None:
    """Destroy your own credit, for a cash-out that the operator pays elsewhere.

    Args:
        memo: A note for the statement, such as an invoice's number. Every member can read it.
    """
    async with client.connect_async() as market:
        await market.burn(amount, memo)
        say(f"Burned {market.token.show(market.token.to_units(amount))}.")
        say(f"The operator can check it with: piecework statement {market.account}")
