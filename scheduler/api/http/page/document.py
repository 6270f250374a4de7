"""Puts the page's files into one response, so that it needs no other route and works under any path prefix."""

import base64
import functools
import hashlib
from importlib import resources
from string import Template
from typing import Literal

from starlette.responses import HTMLResponse

Role = Literal["scheduler", "gateway"]
"""Each has a script, and a file of HTML with its figures, a blank line, and its details."""


def page_response(needs_key: bool, role: Role = "scheduler") -> HTMLResponse:
    html, policy = _assemble(needs_key, role)
    headers = {
        "content-security-policy": policy,
        "cache-control": "no-cache",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
    }
    return HTMLResponse(html, headers=headers)


@functools.cache
def _assemble(needs_key: bool, role: Role) -> tuple[str, str]:
    style, script = (
        _read("page.css"),
        "\n".join(_read(f"{name}.js") for name in ("runs", "chart", "view", role, "poll")),
    )
    figures, details = _read(f"{role}.html").split("\n\n")
    html = Template(_read("page.html")).substitute(
        style=style, script=script, figures=figures, details=details, role=role, access="key" if needs_key else "open"
    )
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return html, policy


def _read(name: str) -> str:
    return resources.files("phalanx.scheduler.api.http.page").joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
