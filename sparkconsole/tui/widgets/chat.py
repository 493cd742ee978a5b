"""The chat pane."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Input, Static

from sparkconsole.client import Delta, Speed
from sparkconsole.text import printable
from sparkconsole.tui.widgets.states import marked, plain
from worker.errors import SparkError

Ask = Callable[[list[dict[str, str]], Speed], AsyncGenerator[Delta]]

REDRAW_S = 0.15
MOST_BLOCKS = 300


class Answer(Static):
    """Drawn on a timer, so that the rate of tokens does not set the rate of frames."""

    def __init__(self) -> None:
        super().__init__(plain("…", "$text-muted"))
        self.text = ""
        self._reasoning = ""
        self._is_stale = False

    def on_mount(self) -> None:
        self._timer = self.set_interval(REDRAW_S, self._draw)

    def add(self, delta: Delta) -> None:
        if delta.is_reasoning:
            self._reasoning += delta.text
        else:
            self.text += delta.text
        self._is_stale = True

    def finish(self) -> None:
        self._timer.stop()
        self._draw()
        self.display = bool(self.text or self._reasoning)

    def _draw(self) -> None:
        if self._is_stale:
            self._is_stale = False
            self.update(plain(self._reasoning, "italic $text-muted") + plain(self.text))


class Prompt(Input):
    def on_paste(self, event: events.Paste) -> None:
        """A plain input would keep the first line and drop the rest."""
        event.prevent_default()
        event.stop()
        self.replace(printable(" ".join(event.text.splitlines())), *self.selection)


class ChatPane(Vertical):
    BORDER_TITLE = "Chat"
    BINDINGS = [
        Binding("ctrl+n", "new_chat", "New chat", tooltip="forgetting this one"),
        Binding("ctrl+t", "cut_answer", "Cut answer", tooltip="short while it streams"),
    ]

    def __init__(self, ask: Ask) -> None:
        super().__init__()
        self._ask = ask
        self._messages: list[dict[str, str]] = []
        self._transcript = VerticalScroll(id="transcript", can_focus=False)
        self._is_answering = False
        self.input = Prompt(placeholder="Press c, type, then Enter", compact=True, select_on_focus=False)

    def compose(self) -> ComposeResult:
        yield self._transcript
        yield self.input

    @on(Input.Submitted)
    def _send(self, event: Input.Submitted) -> None:
        if self._is_answering:
            self.notify("Wait for this answer, or cut it with ctrl+t.")
        elif prompt := event.value.strip():
            self._is_answering = True
            self.input.clear()
            self._converse(prompt)

    def action_cut_answer(self) -> None:
        self.workers.cancel_group(self, "answer")

    def action_new_chat(self) -> None:
        self.action_cut_answer()
        self._messages = []
        self._transcript.remove_children()

    @work(group="answer")
    async def _converse(self, prompt: str) -> None:
        messages, question = self._messages, {"role": "user", "content": prompt}
        answer, speed = Answer(), Speed()
        try:
            await self._transcript.remove_children(self._transcript.children[:-MOST_BLOCKS])
            await self._transcript.mount(Static(plain(prompt), classes="question"), answer)
            self._transcript.anchor()
            async with aclosing(self._ask([*messages, question], speed)) as deltas:
                async for delta in deltas:
                    answer.add(delta)
            self._transcript.mount(Static(plain(str(speed)), classes="speed"))
        except SparkError as error:
            self._transcript.mount(Static(marked("failed", str(error))))
            if not answer.text and not self.input.value:
                self.input.insert_text_at_cursor(prompt)
        finally:
            self._is_answering = False
            if answer.is_mounted:
                answer.finish()
            if answer.text:
                messages += [question, {"role": "assistant", "content": answer.text}]
