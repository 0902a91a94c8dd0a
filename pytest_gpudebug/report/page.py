"""A record as one HTML page, which needs no server and no network. Its scripts draw it from the data inside it."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import groups
from .page_evidence import START as START
from .page_evidence import Evidence

NAME = "index.html"

_SCRIPTS = ("dom", "model", "code", "evidence", "run", "test", "list", "app")
_STYLE = re.compile(r"<style>(.*?)</style>", re.DOTALL)


def fragment(nodeid: str) -> str:
    """The link to one test, to be put after the page's address. `address` in page_model.js gives the same."""
    return "#test=" + quote(nodeid, safe="/:", errors="surrogatepass")


def render(record: dict[str, Any], folder: Path) -> str:
    """`folder` has the record's evidence, and is where the page must lie for its links to work."""
    found = groups.of(record["tests"])
    evidence = Evidence(folder, record["tests"], [group["nodeids"][0] for group in found])
    tests = [{**entry, "artifacts": files} for entry, files in zip(record["tests"], evidence.files, strict=True)]
    data = {**record, "groups": found, "tests": tests, "bodies": evidence.bodies}
    style = _asset("page.css")
    script = '"use strict";\n' + "".join(_asset(f"page_{name}.js") for name in _SCRIPTS)
    # A framed memory page is under this page's policy.
    framed = (text for body in evidence.bodies for text in _STYLE.findall(body.get("page", ""))[:1])
    policy = (
        f"default-src 'none'; script-src {_hashes([script])}; style-src {_hashes([style, *framed])}; "
        "img-src 'self' file: data:; frame-src 'self' file:; base-uri 'none'; form-action 'none'"
    )
    parts = [
        START,
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f"<title>gpudebug report</title><style>{style}</style>",
        _asset("page.html"),
        f'<script type="application/json" id="record">{_json(data)}</script>',
        f"<script>{script}</script>\n",
    ]
    return "\n".join(parts)


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _hashes(texts: Iterable[str]) -> str:
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in dict.fromkeys(texts))
    return " ".join(f"'sha256-{digest}'" for digest in digests)


def _json(data: object) -> str:
    """ASCII with no `<`, so that nothing in it can end its element."""
    try:
        text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    except ValueError:
        # A browser's JSON has no NaN or Infinity.
        text = json.dumps(json.loads(json.dumps(data), parse_constant=str), separators=(",", ":"))
    return text.replace("<", "\\u003c")
