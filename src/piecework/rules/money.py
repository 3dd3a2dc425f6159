"""Money that enters, leaves or goes from wallet to wallet."""

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Burn, CreditDeposit, MarkRoot, Mint, Transfer, Withdraw
from piecework.protocol.limits import MAX_INTEGER
from piecework.rules.grants import end_grant
from piecework.rules.guards import require_accounts, require_node, require_operator, require_own_key
from piecework.rules.market import Market


def mint(market: Market, operator: str, order: Mint) -> None:
    require_operator(market, operator)
    _require_credit_market(market, "piecework vault deposit")
    _require_room(market, market.totals.supply, order.amount)
    require_own_key(market, order.to)

    account = market.account(order.to)
    account.member = True
    market.totals.supply += order.amount
    market.credit("minted", account, order.amount)


def burn(market: Market, holder: str, order: Burn) -> None:
    _require_credit_market(market, "piecework vault withdraw")
    market.require_funds(holder, order.amount, "the burn")

    market.totals.supply -= order.amount
    market.debit("burned", market.account(holder), order.amount, detail=order.memo)


def transfer(market: Market, holder: str, order: Transfer) -> None:
    require_own_key(market, order.to)
    if not market.is_member(order.to):
        raise Refused("not_found", f"{order.to} is not a member, so nothing was sent. Check the address.")
    market.require_funds(holder, order.amount, "the transfer")

    market.debit("sent", market.account(holder), order.amount, detail=order.to)
    market.credit("received", market.account(order.to), order.amount, detail=holder)


def credit_deposit(market: Market, node: str, order: CreditDeposit) -> None:
    require_node(market, node)
    _require_vault(market, "piecework mint")
    credited = market.accounts[order.to].credited if order.to in market.accounts else 0
    if order.total <= credited:
        raise Refused("already_exists", f"{market.who(order.to)} has been credited {market.show(credited)} already.")
    amount = order.total - credited
    _require_room(market, market.totals.credited, amount)
    require_accounts(market, order.to)

    # A deposit cannot be refused, and anyone can grant an unused key, so the depositor gets an account of its own.
    if (grant := market.grants.get(order.to)) is not None:
        end_grant(market, grant)
        market.put("grants", grant.key, None)
    market.account(order.to).credited = order.total
    # A key that replaced the operator's or the node's can spend only from that one's wallet.
    account = market.account(market.owner_of(order.to))
    account.member = True
    market.totals.credited += amount
    market.totals.supply += amount
    market.credit("deposited", account, amount)


def withdraw(market: Market, holder: str, order: Withdraw) -> None:
    _require_vault(market, "piecework burn")
    market.require_funds(holder, order.amount, "the withdrawal")
    # The vault pays keys, so this is counted for the present one, and not for one that was replaced.
    key = market.key_of(holder)
    _require_room(market, market.accounts[key].withdrawn if key in market.accounts else 0, order.amount)
    require_accounts(market, key)

    market.account(key).withdrawn += order.amount
    market.totals.supply -= order.amount
    market.debit("withdrew", market.account(holder), order.amount)


def mark_root(market: Market, node: str, order: MarkRoot) -> None:
    require_node(market, node)
    _require_vault(market, "piecework audit")

    market.totals.marks += 1


def _require_room(market: Market, total: int, amount: int) -> None:
    if total + amount > MAX_INTEGER:
        raise Refused("overflow", f"there is room for {market.show(MAX_INTEGER - total)}, not {market.show(amount)}.")


def _require_credit_market(market: Market, instead: str) -> None:
    if market.genesis.vault is not None:
        raise Refused("not_allowed", f"this market's tokens are backed by a vault on a chain. Use: {instead}")


def _require_vault(market: Market, instead: str) -> None:
    if market.genesis.vault is None:
        raise Refused("not_allowed", f"this market runs on the operator's credit, with no chain. Use: {instead}")
