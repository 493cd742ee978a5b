"""Taking secrets out of what is to be shared."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from worker.spec.layout import Layout

REMOVED = "<secret>"
SHORTEST, WHOLE_WORD_BELOW = 4, 12
_WORD = (
    r"(?:token(?!s|iz)|secret|passw|credential|(?:api|access|[-_])key(?!s)"
    r"|(?<![a-z])(?:auth(?:orization)?|pass)(?![a-z]))"
)
_SECRET_NAME = re.compile(_WORD, re.IGNORECASE)
_SWITCH = re.compile("true|false|none|null|auto", re.IGNORECASE)
_VALUE = r"""("[^"]{1,500}"|'[^']{1,500}'|(?:Basic |Bearer )?[^\s"',&]{4,})"""
# Each has what stays, and then the secret.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""({_WORD}[\w-]{{0,20}}["']? ?[=:] ?){_VALUE}""",
        rf"(--[\w-]{{0,30}}?{_WORD}[\w-]{{0,20}} |\bBearer )(?!-){_VALUE}",
        r"""(://)([^/\s@"']{1,500})(?=@)""",
        r"""( (?:-u|--user) ["']?[^\s:]{1,100}:)([^\s"']+)""",
        r"(\b)((?:hf_(?=[a-z0-9]{16})|sk-|nvapi-|gh[pous]_)[\w-]{16,})",
    )
]


class Redactor:
    """Knows the layout's secrets and the environment's, which an engine may print under any name."""

    def __init__(self, layout: Layout, api_key: str | None) -> None:
        found = {
            api_key or "",
            *_secrets_in(layout.model_dump()),
            *_secrets_in(dict(os.environ), by_name_only=True),
        }
        secrets = sorted(
            (each for each in found if len(each) >= SHORTEST and not _SWITCH.fullmatch(each)),
            key=len,
            reverse=True,
        )
        self._known = re.compile("|".join(map(_pattern_of, secrets)) or "(?!)")

    def text(self, text: str) -> str:
        text = self._known.sub(REMOVED, text)
        for pattern in _PATTERNS:
            text = pattern.sub(
                lambda match: match[0] if _SWITCH.match(match[2]) else match[1] + REMOVED, text
            )
        return text

    def data(self, value: Any) -> Any:
        """Only text changes, so what is written from it still parses."""
        if isinstance(value, dict):
            return {
                name: REMOVED if _is_secret(name, each) else self.data(each) for name, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def _is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET_NAME.search(name)) and not _SWITCH.fullmatch(value)


def _secrets_in(value: Any, by_name_only: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from [each] if _is_secret(name, each) else () if by_name_only else _secrets_in(each)
    elif isinstance(value, list):
        yield from _after_secret_flags(map(str, value))
        yield from (secret for each in value for secret in _secrets_in(each))
    elif isinstance(value, str):
        yield from (match[2].strip("\"'") for pattern in _PATTERNS for match in pattern.finditer(value))


def _after_secret_flags(words: Iterable[str]) -> Iterator[str]:
    is_secret = False
    for word in words:
        if word.startswith("--"):
            is_secret = bool(_SECRET_NAME.search(word)) and "=" not in word
        elif is_secret:
            yield word


def _pattern_of(secret: str) -> str:
    """Also as JSON would escape it. A short one may be part of an innocent word."""
    spellings = "|".join(map(re.escape, dict.fromkeys([json.dumps(secret)[1:-1], secret])))
    return rf"(?<!\w)(?:{spellings})(?!\w)" if len(secret) < WHOLE_WORD_BELOW else spellings
