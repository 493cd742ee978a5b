"""Granite 3: a JSON list of calls after `<|tool_call|>`, which 3.1 may spell `<tool_call>`."""

from worker.engine.api.chat.formats.base import Call, Offer, Spell, ToolFormat
from worker.engine.api.chat.json_calls import read_call
from worker.engine.api.chat.scanner import Parse, Scanner

OPENER = "<|tool_call|>"


class Granite(ToolFormat):
    sign = OPENER
    openers = (OPENER, "<tool_call>")

    def parse_calls(self, scanner: Scanner, offer: Offer) -> Parse[bool]:
        yield from scanner.take("[")
        if not (yield from read_call(scanner)):
            return False
        while offer.many and (yield from scanner.take(",")) and (yield from read_call(scanner)):
            pass
        yield from scanner.take("]")
        return True

    def grammar(self, spell: Spell, many: bool) -> str:
        return '"[" call (", " call)* "]"' if many else '"[" call "]"'

    def write(self, calls: list[Call]) -> str:
        return f"{OPENER}[{', '.join(map(self.write_call, calls))}]"
