"""Questions, each in a box of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from textual import events, on
from textual.app import App, ComposeResult
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static

from sparkconsole.cluster.prompter import Prompter
from sparkconsole.tui.widgets.states import plain


class Option(NamedTuple):
    name: str
    label: str
    keys: tuple[str, ...]


CANCEL = Option("cancel", "Cancel", ("escape", "n"))
YES = Option("yes", "Yes", ("y",))


class Question(ModalScreen[str]):
    """Ends with the chosen option's name. Cancel has the focus, so a stray Enter does no harm."""

    AUTO_FOCUS = "#cancel"

    def __init__(self, text: str, options: Sequence[Option]) -> None:
        super().__init__()
        self._text = text
        self._options = [*options, CANCEL]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._text))
            with Horizontal():
                for name, label, keys in self._options:
                    yield Button(f"{keys[0].replace('escape', 'esc')}  {label}", id=name, compact=True)

    def on_key(self, event: events.Key) -> None:
        for option in self._options:
            if event.key in option.keys:
                event.stop()
                self.dismiss(option.name)

    @on(Button.Pressed)
    def _choose(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id)


class SecretQuestion(ModalScreen[str | None]):
    AUTO_FOCUS = "Input"
    BINDINGS = [("escape", "dismiss", "Cancel")]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._text))
            yield Input(password=True)

    @on(Input.Submitted)
    def _answer(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)


class DialogPrompter(Prompter):
    """A login that was turned down is not asked about until `is_muted` is cleared, or each refresh would."""

    def __init__(self, app: App[Any]) -> None:
        self.is_muted = False
        self._app = app

    async def confirm(self, question: str) -> bool:
        return await self._app.push_screen_wait(Question(question, [YES])) == YES.name

    async def trust(self, question: str) -> bool:
        self.is_muted = self.is_muted or not await self.confirm(question)
        return not self.is_muted

    async def secret(self, question: str) -> str | None:
        answer = None if self.is_muted else await self._app.push_screen_wait(SecretQuestion(question))
        self.is_muted = not answer
        return answer
