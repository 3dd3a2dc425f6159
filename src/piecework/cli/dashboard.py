"""`piecework dashboard`."""

import os
import sys
from datetime import timedelta
from typing import Final

import segno

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration
from piecework.cli.options import Amount
from piecework.cli.output import say
from piecework.client.market import AsyncMarket
from piecework.dashboard.links import LoginLink, browser_rights, is_on_this_machine, why_no_signing
from piecework.local.threads import in_thread
from piecework.protocol.errors import PieceworkError, UsageError
from piecework.protocol.units import show_duration, to_ms

_DEFAULT_CAP: Final = "100"
_DEFAULT_EXPIRY: Final = timedelta(hours=12)


async def dashboard(
    *,
    cap: Amount = _DEFAULT_CAP,
    expires: Duration = _DEFAULT_EXPIRY,
    no_open: bool = False,
    read_only: bool = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Open the dashboard, logged in as your key.

    It prints a link that works once, within 5 minutes. The browser that opens it makes a key of its own, which this
    command lets approve, dispute and cancel for you, and then it exits. Your own key stays here.

    Parameters
    ----------
    cap
        How many tokens the browser may pay out for work and put up as bonds, in all.
    expires
        How long the browser's key lasts, unless you log out first.
    no_open
        Only print the link, to open on any device that reaches the market.
    read_only
        Print a link whose session cannot sign, and exit at once.
    """
    if not expires:
        raise UsageError("--expires has to be longer than 0.")
    if read_only and (cap, expires) != (_DEFAULT_CAP, _DEFAULT_EXPIRY):
        raise UsageError("--cap and --expires limit the browser's key, and with --read-only it gets none.")
    async with client.connect_async() as market:
        connection = market.session.connection
        if (url := connection.url) is None:
            raise UsageError("the dashboard needs a server. Run `piecework serve`, and give its http:// URL.")
        cap_text = market.token.show(market.token.to_units(cap))
        obstacle = None if read_only else why_no_signing(url, connection.identity)
        link = await LoginLink.make(connection, signs=not (read_only or obstacle))
        _show(link.url)
        if not (no_open or read_only):
            link.open_browser()
        if obstacle:
            say(f"That session only reads: {obstacle}")
        elif not read_only:
            try:
                await _grant(market, link, cap, cap_text, expires)
            except BaseException:
                await link.withdraw()
                raise


def _show(url: str) -> None:
    print(url, flush=True)
    if is_on_this_machine(url):
        say("This link works once, within 5 minutes, on this machine. For a phone, give the market's https:// --url.")
        return
    if sys.stderr.isatty():
        segno.make_qr(url).terminal(sys.stderr, compact=sys.stderr.encoding.lower() == "utf-8")
    say("This link works once, within 5 minutes, on any device that reaches the market.")


async def _grant(market: AsyncMarket, link: LoginLink, cap: str, cap_text: str, expires: timedelta) -> None:
    rights = await browser_rights(market.session.connection, market.account)
    say("Waiting for a browser to open it.")
    key, is_own_browser = await link.offered_key()
    # Anyone who saw the printed link could have opened it first.
    if not is_own_browser and sys.stdin.isatty():
        say(f"A browser has made the key {key}\nDoes your browser show that key? [y/N]")
        # Not through `sys.stdin`, whose lock the thread would still hold when Ctrl-C ends the process.
        answer = await in_thread(lambda: os.read(sys.stdin.fileno(), 1024))
        if answer.strip().lower() not in (b"y", b"yes"):
            raise PieceworkError("that browser got nothing, and the link no longer works. Run this again for another.")
    await market.grant(key, can=rights, cap=cap, expires=expires)
    may = "approve, dispute, cancel and rule" if "rule" in rights else "approve, dispute and cancel"
    say(f"The browser can now {may} for {show_duration(to_ms(expires))}, spending up to {cap_text}.")
    say(f"To end that sooner, log out there, or run: piecework revoke {key}")
