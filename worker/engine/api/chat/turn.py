"""The assistant's turn that a chat asks for: its prompt, how to read it, and the grammar that binds it."""

from worker.engine.api.chat.formats.base import Offer, Spell
from worker.engine.api.chat.json_calls import dumps
from worker.engine.api.chat.scanner import Parse, Scanner
from worker.engine.api.chat.template import ChatTemplate
from worker.engine.api.errors import Json
from worker.engine.api.grammar import ANY_TEXT, json_rule, text_until
from worker.engine.api.schema.chat import ChatBody, Function

_CALL_START = '{"name": '
_OPENING_KEYWORDS = {"additionalProperties", "allOf", "anyOf", "oneOf", "$ref"}


class Turn:
    def __init__(self, template: ChatTemplate, body: ChatBody) -> None:
        self.prompt = template.render(body)
        self._body = body
        self._format = template.tool_format
        self._thoughts = template.thoughts
        self._is_thinking = bool(self._thoughts and self._thoughts.are_open_after(self.prompt))

    @property
    def markers(self) -> list[str]:
        """The parser must see these, even where they are special tokens."""
        of_calls = [*self._format.openers, *self._format.closers] if self._body.callable else []
        return of_calls + ([self._thoughts.opener, self._thoughts.closer] if self._thoughts else [])

    @property
    def is_bound(self) -> bool:
        body = self._body
        return bool(
            body.must_call or body.response_format.wanted or any(each.strict for each in body.callable)
        )

    def parse(self, scanner: Scanner) -> Parse[None]:
        if self._thoughts:
            yield from self._thoughts.parse(scanner, self._is_thinking)
        if not (functions := self._body.callable):
            yield from scanner.emit_rest()
            return
        # A marker inside one of the answer's strings starts no call.
        if self._body.response_format.wanted and not (yield from self._starts_with_a_call(scanner)):
            yield from scanner.emit_rest()
            return
        yield from self._format.parse(
            scanner, Offer({each.name for each in functions}, self._body.may_call_many)
        )

    def _starts_with_a_call(self, scanner: Scanner) -> Parse[bool]:
        start = scanner.at
        bare = () if self._format.needs_opener else (_CALL_START,)
        is_call = yield from scanner.take(*self._format.openers, *bare)
        scanner.at = start
        return is_call

    def grammar(self, spell: Spell) -> str:
        """In Lark. Thoughts are free, so that a schema does not cost a model its reasoning."""
        rules = self._answer_rules(spell)
        if not self._thoughts:
            return "\n".join(["start: answer", *rules])
        thought = r"thought /\s{1,2}/?"
        start = thought if self._is_thinking else f"({spell(self._thoughts.opener)} {thought})?"
        return "\n".join(
            [f"start: {start} answer", text_until("thought", spell(self._thoughts.closer)), *rules]
        )

    def _answer_rules(self, spell: Spell) -> list[str]:
        body, wanted = self._body, self._body.response_format.wanted
        value = json_rule(wanted.content, wanted.strict) if wanted else ""
        if not body.callable:
            return [f"answer: {value}"]
        calls = " | ".join(map(self._call, body.callable))
        rules = [f"call: {calls}", f"calls: {self._format.grammar(spell, body.may_call_many)}"]
        opener = spell(self._format.openers[0])
        opened = f"{opener} calls" if self._format.needs_opener else f"{opener}? calls"
        if body.must_call:
            return [f"answer: {opened}", *rules]
        if wanted:
            return [f"answer: {opened} | value", f"value: {value}", *rules]
        if self._format.needs_opener:
            return [f"answer: {ANY_TEXT} | lead calls", text_until("lead", opener), *rules]
        return [rf"answer: /\s*[^{{\s](?s:.*)/ | {opened}", *rules]

    def _call(self, function: Function) -> str:
        start = f'{_CALL_START}{dumps(function.name)}, "{self._format.arguments_key}": '
        return f'{dumps(start)} {json_rule(_arguments_schema(function), function.strict)} "}}"'


def _arguments_schema(function: Function) -> Json:
    """A tool takes the arguments that it lists and no others, unless its schema allows for more."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if "properties" in schema and _OPENING_KEYWORDS.isdisjoint(schema):
        schema["additionalProperties"] = False
    return schema
