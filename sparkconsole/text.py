"""Other people's text, made safe for a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Keeps tabs and newlines. An escape sequence could otherwise redraw the screen or set the clipboard."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
