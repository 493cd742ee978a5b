"""What there is to know about one family's tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from worker.engine.api.chat.json_calls import dumps
from worker.engine.api.chat.scanner import Parse, Scanner

Call = tuple[str, Any]  # a tool's name, and its arguments
Spell = Callable[[str], str]  # from a marker to its token or its text, in Lark


@dataclass(frozen=True)
class Offer:
    """What a request lets the model call."""

    names: Container[str]
    many: bool


class ToolFormat(ABC):
    sign: str  # a chat template that holds this has the format
    openers: tuple[str, ...]  # the first is the usual one
    closers: tuple[str, ...] = ()
    arguments_key = "arguments"
    needs_opener = True  # If not, calls can only start an answer.

    def parse(self, scanner: Scanner, offer: Offer) -> Parse[None]:
        """Whatever only looks like a call stays content."""
        while (yield from scanner.emit_until("content", self.openers)):
            start = scanner.at
            yield from scanner.take(*self.openers)
            after_opener = scanner.at
            if not (yield from self.parse_calls(scanner, offer)):
                scanner.emit("content", scanner.text[start:after_opener])
                scanner.at = after_opener
            elif not offer.many:
                return
            else:
                yield from scanner.skip_space()

    def write_call(self, call: Call) -> str:
        return dumps({"name": call[0], self.arguments_key: call[1]})

    @abstractmethod
    def parse_calls(self, scanner: Scanner, offer: Offer) -> Parse[bool]:
        """Reads what follows an opener, and returns whether it held a call."""

    @abstractmethod
    def grammar(self, spell: Spell, many: bool) -> str:
        """What follows the first opener, in Lark, where `call` is one call's JSON."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Earlier calls, for a template that cannot write them."""
