"""The HTML file: the data, and the script and style that show it."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

_SCRIPTS = ("uplot/uPlot.iife.min.js", *(f"assets/{name}.js" for name in "dom charts summary groups main".split()))
_STYLES = ("uplot/uPlot.min.css", "assets/report.css")


def write(data: Mapping[str, Any], path: Path) -> None:
    """Replaces the file at once, so that a reload never finds half of it."""
    before, after = _frame()
    # Without a "<", no text can end the element that holds it.
    payload = json.dumps(data, separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")
    draft = path.with_name(f".{path.name}.{os.getpid()}")  # a run and `covey report` may write at the same time
    try:
        draft.write_bytes((before + payload + after).encode(errors="backslashreplace"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _frame() -> tuple[str, str]:
    script = f"/*\n{_read('uplot/LICENSE')}*/\n{_read(*_SCRIPTS)}"
    style = _read(*_STYLES)
    # Only this script and this style may run, nothing may be fetched, and no string may become markup.
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    before = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>covey report</title>
<style>{style}</style>
</head>
<body>
<noscript>This report needs JavaScript. It uses no network.</noscript>
<script type="application/json" id="data">"""
    return before, f"</script>\n<script>{script}</script>\n</body>\n</html>\n"


def _read(*names: str) -> str:
    return "\n".join((Path(__file__).parent / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
