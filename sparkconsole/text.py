"""Other people's text, made safe for a terminal or a spreadsheet."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Keeps tabs and newlines. An escape sequence could otherwise redraw the screen or set the clipboard."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value
