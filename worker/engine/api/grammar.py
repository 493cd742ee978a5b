"""Grammars that an answer must follow, compiled and matched by llguidance."""

import json
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from worker.engine.api.errors import Json, RefusalError
from worker.engine.api.tokenizing.tokenizer import Tokenizer
from worker.engine.api.vetting import require_harmless

ANY_TEXT = "/(?s:.*)/"
# Room for a new line and its indent. With no bound, a model that is lost writes space until its limit.
JSON_SPACE = r" |\n[ \t]{0,40}"


def json_rule(schema: Json, is_strict: bool) -> str:
    """Unless it is strict, keywords that cannot be enforced are passed over."""
    options = {"whitespace_pattern": JSON_SPACE, "lenient": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def text_until(name: str, marker: str) -> str:
    """A rule for any text and then `marker`. Text never holds a special token, but may hold a string."""
    options = "" if marker.startswith("<[") else "[lazy]"
    return f"{name}{options}: {ANY_TEXT} {marker}"


class Guide:
    """Follows one answer through its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def check(self) -> None:
        """A matcher that has failed allows only the end, which must not pass for a whole answer."""
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip()
            raise RefusalError(f"the schema cannot be enforced: {cause:.500}", code="invalid_json_schema")


class Vocabulary:
    """The bytes of every token. Reading them takes up to a second, so that waits until they are needed."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._lock = threading.Lock()
        self._loaded: LLTokenizer | None = None

    def load(self) -> LLTokenizer:
        with self._lock:
            if not self._loaded:
                inner, end_tokens = self._tokenizer.inner, sorted(self._tokenizer.end_tokens)
                try:
                    self._loaded = from_tokenizer(inner, max(self._size, len(inner)), end_tokens or None)
                except ValueError as error:
                    raise RefusalError(
                        f"this model's tokenizer allows no schemas or logprobs: {error}"
                    ) from error
            return self._loaded

    def bytes_of(self, token: int) -> bytes:
        return self.load().decode_bytes([token])

    def spell(self, marker: str) -> str:
        """In Lark."""
        token, *more = self._tokenizer.encode(marker, add_special_tokens=False)
        return f"<[{token}]>" if not more and self.load().is_special_token(token) else json.dumps(marker)

    def compile(self, lark: str) -> Guide:
        limits = LLParserLimits(verbose_errors=False)
        require_harmless(grammar := LLMatcher.grammar_from_lark(lark))
        guide = Guide(LLMatcher(self.load(), grammar, log_level=0, limits=limits))
        guide.allowed()
        guide.check()
        return guide
