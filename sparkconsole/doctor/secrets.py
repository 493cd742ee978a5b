"""Taking secrets out of text that is to be shared."""

import json
import os
import re
from collections.abc import Iterable

from worker.spec.layout import Layout

REMOVED = "<secret>"
SHORTEST = 4
_WORDS = r"(?:token|key|secret|passw(?:or)?d|pass|credentials?|auth(?:orization)?)"
_SECRET_NAME = re.compile(rf"(?:^|[-_]){_WORDS}$", re.IGNORECASE)
# After its name, as in `--api-key X`, `HF_TOKEN=X` and `"password": "X"`. Quotes may be escaped, as in JSON.
_FLAG = rf"--(?:[a-z]+-){{0,3}}{_WORDS}[ =]"
_NAMED = rf"""(?:{_FLAG}|(?<![a-z]){_WORDS}\\?["']?(?:=|(?<=["']): ?)|\bBearer )\\?["']?"""
_VALUE = rf"""[^\s"'\\,&]{{{SHORTEST},}}"""
_BY_NAME = re.compile(rf"({_NAMED})(?!null\b|None\b|true\b|false\b)({_VALUE})", re.IGNORECASE)
_IN_URL = re.compile(r"(://)([^/\s@\"]{1,500})(?=@)")
_BY_SHAPE = re.compile(r"()\b((?:hf_|sk-|nvapi-|gh[pous]_)[\w-]{16,})")


def secrets_of(layout: Layout, api_key: str | None) -> set[str]:
    """Those of the layout and of this console's environment, which an engine may print under any name."""
    runtime = layout.runtime
    named = [*runtime.env.items(), *os.environ.items(), *zip(runtime.args, runtime.args[1:], strict=False)]
    found = {value for name, value in named if _SECRET_NAME.search(name)}
    for text in (*runtime.args, *runtime.before, *runtime.after):
        found |= {match[2] for match in _BY_NAME.finditer(text)}
    return {
        secret for secret in (*found, layout.serve.api_key, api_key) if secret and len(secret) >= SHORTEST
    }


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REMOVED).replace(json.dumps(secret)[1:-1], REMOVED)
    for pattern in (_BY_NAME, _IN_URL, _BY_SHAPE):
        text = pattern.sub(rf"\1{REMOVED}", text)
    return text
