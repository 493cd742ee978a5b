"""Granite 3: a JSON list of calls after `<|tool_call|>`, which 3.1 may spell `<tool_call>`."""

from worker.engine.api.chat.formats.inline import InlineFormat
from worker.engine.api.chat.history import Call
from worker.engine.api.chat.json_calls import read_call
from worker.engine.api.chat.scanner import Parse, Scanner
from worker.engine.api.chat.turn import Turn
from worker.engine.api.grammar import Spell

OPENER = "<|tool_call|>"


class Granite(InlineFormat):
    signs = (OPENER,)
    openers = (OPENER, "<tool_call>")

    def parse_calls(self, scanner: Scanner, turn: Turn) -> Parse[bool]:
        yield from scanner.take("[")
        if not (yield from read_call(scanner)):
            return False
        while turn.many and (yield from scanner.take(",")) and (yield from read_call(scanner)):
            pass
        yield from scanner.take("]")
        return True

    def calls_rule(self, spell: Spell, many: bool) -> str:
        return '"[" call (", " call)* "]"' if many else '"[" call "]"'

    def write(self, calls: list[Call]) -> str:
        return f"{OPENER}[{', '.join(map(self.write_call, calls))}]"
