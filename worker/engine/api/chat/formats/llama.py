"""Llama 3: an answer that is a call's JSON, perhaps after `<|python_tag|>`. Semicolons part several."""

from worker.engine.api.chat.formats.base import Call, Offer, Spell, ToolFormat
from worker.engine.api.chat.json_calls import read_call
from worker.engine.api.chat.scanner import Parse, Scanner

OPENER = "<|python_tag|>"


class Llama(ToolFormat):
    sign = "<|start_header_id|>"
    openers = (OPENER,)
    arguments_key = "parameters"
    needs_opener = False

    def parse(self, scanner: Scanner, offer: Offer) -> Parse[None]:
        if not (yield from self.parse_calls(scanner, offer)) or offer.many:
            yield from super().parse(scanner, offer)

    def parse_calls(self, scanner: Scanner, offer: Offer) -> Parse[bool]:
        names = None if scanner.text.endswith(OPENER, 0, scanner.at) else offer.names
        if not (yield from read_call(scanner, names)):
            return False
        while offer.many:
            yield from scanner.take(";", ",")
            yield from scanner.skip_space()
            if not (yield from read_call(scanner, names)):
                break
        return True

    def grammar(self, spell: Spell, many: bool) -> str:
        return 'call ("; " call)*' if many else "call"

    def write(self, calls: list[Call]) -> str:
        return "; ".join(map(self.write_call, calls))
