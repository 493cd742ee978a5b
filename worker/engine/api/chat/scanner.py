"""Reads an answer as it arrives.

A parser is a generator that reads the text from start to end, as if all of it were there. It is suspended
wherever it needs more, and so has no states to keep.
"""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Literal, TypeVar

from worker.engine.api.text import unfinished_from

T = TypeVar("T")
Parse = Generator[None, None, T]
Kind = Literal["content", "reasoning", "call", "arguments"]


@dataclass(frozen=True)
class Part:
    """The text of a `call` is its tool's name, and the `arguments` that follow belong to it."""

    kind: Kind
    text: str


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.is_closed = False
        self.is_reasoning = False
        self.has_whole_call = False
        self.parts: list[Part] = []

    def emit(self, kind: Kind, text: str) -> None:
        if self.parts and self.parts[-1].kind == kind != "call":
            text = self.parts.pop().text + text
        if text:
            self.parts.append(Part(kind, text))

    def peek(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.is_closed:
            yield
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Parse[str]:
        """Returns the character after it."""
        while (character := (yield from self.peek())).isspace():
            self.at += 1
        return character

    def take(self, *markers: str) -> Parse[bool]:
        """Passes any space and one of `markers`, or else stays where it is."""
        start = self.at
        yield from self.skip_space()
        for marker in markers:
            while self._may_yet_be(marker):
                yield
            if self.text.startswith(marker, self.at):
                self.at += len(marker)
                return True
        self.at = start
        return False

    def emit_until(self, kind: Kind, markers: Collection[str]) -> Parse[bool]:
        """Returns whether a marker came. It is left unread, and so is the space before it."""
        while True:
            unread = self.text[self.at :]
            found = [at for marker in markers if (at := unread.find(marker)) >= 0]
            if found or not self.is_closed:
                unread = unread[: min(found, default=unfinished_from(unread, markers))].rstrip()
            self.emit(kind, unread)
            self.at += len(unread)
            if found or self.is_closed:
                return bool(found)
            yield

    def emit_rest(self) -> Parse[None]:
        while (yield from self.peek()):
            self.emit("content", self.text[self.at :])
            self.at = len(self.text)

    def _may_yet_be(self, marker: str) -> bool:
        begun = self.text[self.at : self.at + len(marker)]
        return not self.is_closed and begun != marker and marker.startswith(begun)


class Parser:
    """Runs a parsing generator over pieces of text. One that returns early ends the answer."""

    def __init__(self, parse: Callable[[Scanner], Parse[None]] = Scanner.emit_rest) -> None:
        self.scanner = Scanner()
        self.is_done = False
        self._parsing = parse(self.scanner)
        self.add("", is_last=False)

    def add(self, text: str, is_last: bool) -> list[Part]:
        self.scanner.text += text
        self.scanner.is_closed = is_last
        try:
            next(self._parsing)
        except StopIteration:
            self.is_done = True
        parts, self.scanner.parts = self.scanner.parts, []
        return parts
