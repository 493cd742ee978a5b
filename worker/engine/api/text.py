"""Between text and tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from worker.errors import InputError
from worker.spec.model import read_end_tokens

_UNFINISHED_CHARACTER = "\ufffd"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from error
        self.end_tokens = read_end_tokens(folder) | ({self._inner.eos_token_id} - {None})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._inner.chat_template:
            raise InputError("this model has no chat template; use /v1/completions or an instruct model")
        try:
            text = self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise InputError(f"the model's chat template refused the messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.backend_tokenizer.decode(tokens, skip_special_tokens=True))


class Detokenizer:
    """Turns a stream of tokens into text, holding back a character until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that starts a text, so new tokens are decoded after the last ones.
        self._before = list(prompt[-4:])
        self._pending: list[int] = []

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._pending += tokens
        known = self._tokenizer.decode(self._before)
        text = self._tokenizer.decode(self._before + self._pending)[len(known) :]
        if not is_last and (not text or text.endswith(_UNFINISHED_CHARACTER)):
            return ""
        self._before, self._pending = self._pending, []
        return text


class StopStrings:
    """Ends a text at the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def add(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if hits := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(hits)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if is_last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
