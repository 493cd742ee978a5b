"""How a state looks. Each has its own mark, so that none is told by colour alone."""

from textual.content import Content

from sparkconsole.text import printable
from worker.protocol import State

_LOOKS: dict[State | None, tuple[str, str]] = {
    "stopped": ("○", "$text-muted"),
    "starting": ("◐", "$text-warning"),
    "serving": ("●", "$text-success"),
    "stalled": ("▲", "$text-warning"),
    "failed": ("✗", "$text-error"),
    "stopping": ("◑", "$text-warning"),
    None: ("?", "$text-error"),
}


def marked(state: State | None, text: str) -> Content:
    mark, colour = _LOOKS[state]
    return Content.styled(f"{mark} {printable(text)}", colour)


def plain(text: str, style: str = "") -> Content:
    """Never read as markup."""
    return Content.styled(printable(text), style)
