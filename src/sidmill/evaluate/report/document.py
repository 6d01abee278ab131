"""An HTML page in one file, which may run its own script and style and load nothing else."""

import base64
import hashlib
from collections.abc import Sequence
from html import escape
from importlib.resources import files


def document(package: str, title: str, body: str, style: str, scripts: Sequence[str], connect: str = "'none'") -> str:
    """`body` is markup. `style` and `scripts` are files of `package`, and the script may send requests to `connect`."""
    css = _read(__package__, "base.css") + _read(package, style)
    script = "\n".join(['"use strict";', _read(__package__, "base.js"), *(_read(package, name) for name in scripts)])
    sources = f"style-src {_pinned(css)}; script-src {_pinned(script)}; img-src data:; connect-src {connect}"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; {sources}; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<link rel="icon" href="data:,">
<style>{css}</style>
</head>
<body>
{body}
<script>{script}</script>
</body>
</html>
"""


def _read(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text("utf-8")


def _pinned(source: str) -> str:
    """The policy's name for `source`. The browser runs nothing else."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
