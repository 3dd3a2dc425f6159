"""Templates, assets and the headers that go with every page."""

import mimetypes
import re
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from piecework.dashboard import wording
from piecework.dashboard.page_request import ROOT
from piecework.protocol.keys import short
from piecework.protocol.text import visible
from piecework.protocol.units import show_duration
from piecework.protocol.wording import describe_disputes, ending
from piecework.rules.workers import has_access

_STATIC: Final = Path(__file__).with_name("static")
_ASSETS: Final = {str(path.relative_to(_STATIC)): path.read_bytes() for path in sorted(_STATIC.rglob("*.*"))}
# Part of every asset's URL, so that browsers can cache assets for good and still get new ones after an upgrade.
_ASSETS_VERSION: Final = sha256(b"".join(_ASSETS.values())).hexdigest()[:12]
_LAST_DATE_MS: Final = 253_402_300_799_000
_TYPED: Final = re.compile(r"(`[^`]*`|(?<=: )piecework .*?(?=\. |\.?$))")


def assets_route() -> web.RouteDef:
    async def asset(request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in _ASSETS:
            raise web.HTTPNotFound
        content_type = mimetypes.guess_type(name)[0] or "text/plain"
        headers = {"cache-control": "max-age=31536000, immutable"}
        return web.Response(body=_ASSETS[name], headers=headers, content_type=content_type, charset="utf-8")

    return web.get(ROOT + "/static/{version}/{name:.+}", asset)


def security_headers() -> dict[str, str]:
    """Only the package's own scripts and styles run, nothing frames the page, and forms go only here."""
    policy = (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; "
        "connect-src 'self'; base-uri 'none'; frame-ancestors 'none'; form-action 'self'"
    )
    return {
        "content-security-policy": policy,
        "cross-origin-opener-policy": "same-origin",
        "cross-origin-resource-policy": "same-origin",
        "x-content-type-options": "nosniff",
        "x-frame-options": "DENY",
        "referrer-policy": "same-origin",
        "cache-control": "no-store",
    }


def html(template: str, context: dict[str, Any], status: int = 200) -> web.Response:
    body = _templates.get_template(f"{template}.html").render(context)
    return web.Response(text=body, status=status, content_type="text/html", headers=security_headers())


def redirect(path: str) -> web.Response:
    return web.Response(status=303, headers={**security_headers(), "location": path})


@pass_context
def _number(context: Context, units: int) -> str:
    return wording.money(context["genesis"].token, units)


@pass_context
def _amount(context: Context, units: int) -> Markup:
    markup = Markup('<span class="amount">{} <small>{}</small></span>')
    return markup.format(_number(context, units), context["genesis"].token.symbol)


@pass_context
def _who(context: Context, address: str, *, link: bool = True) -> Markup:
    genesis = context["genesis"]
    role = {genesis.node: "node", genesis.operator: "operator", context["me"]: "you"}.get(address)
    named = context["name_of"](address)
    role = None if role == named else role
    style, text = ("member", named) if named else ("address", short(address))
    name = Markup('<span class="{}" title="{}">{}</span>').format(style, address, text)
    if link:
        name = Markup('<a href="{}/keys/{}">{}</a>').format(ROOT, address, name)
    return Markup('<span class="who">{} <span class="tag">{}</span></span>').format(name, role) if role else name


def _utc(ms: int) -> str:
    return f"{datetime.fromtimestamp(min(ms, _LAST_DATE_MS) // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _time(ms: int) -> Markup:
    """In UTC, which the page's script turns into the reader's own time."""
    return Markup('<time datetime="{0}">{0}</time>').format(_utc(ms))


@pass_context
def _relative(context: Context, ms: int) -> str:
    ahead_ms = ms - context["now_ms"]
    return ("in {}" if ahead_ms > 0 else "{} ago").format(wording.rough_duration(ahead_ms))


def _advice(message: str) -> Markup:
    """A message of the market's, with what is to be typed set apart."""
    pieces = _TYPED.split(visible(message))
    return Markup().join(
        Markup("<code>{}</code>").format(piece.strip("`")) if at % 2 else piece for at, piece in enumerate(pieces)
    )


def _url(path: str = "", **params: object) -> str:
    query = urlencode({name: value for name, value in params.items() if value})
    return f"{ROOT}{path}?{query}" if query else f"{ROOT}{path}"


_templates = Environment(
    loader=PackageLoader("piecework.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "amount": _amount,
    "number": _number,
    "who": _who,
    "time": _time,
    "utc": _utc,
    "relative": _relative,
    "duration": show_duration,
    "disputes": describe_disputes,
    "visible": visible,
    "advice": _advice,
    "deed": wording.deed,
    "rough": wording.rough_duration,
    "short": short,
    "size": wording.size,
    "count": "{:,}".format,
    "words": lambda name: name.replace("_", " "),
}
_templates.globals |= {
    "url": _url,
    "asset": lambda name: f"{ROOT}/static/{_ASSETS_VERSION}/{name}",
    "caused_events": wording.CAUSED_EVENTS,
    "ending": ending,
    "has_access": has_access,
    "percent": wording.percent,
    "state_label": wording.state_label,
}
