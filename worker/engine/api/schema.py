"""Request bodies. Unknown fields and nulls are ignored, as clients expect."""

import random
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, model_validator

from worker.engine.messages import Sampling

# Asking for one of these is refused rather than ignored. Each maps to the value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "echo": False,
    "logprobs": False,
    "logit_bias": {},
    "tools": [],
    "response_format": {"type": "text"},
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
}

TokenCount = Annotated[int, Field(ge=1)]


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    ignore_eos: bool = False
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, harmless in _UNSUPPORTED.items():
            if isinstance(fields, dict) and fields.get(name) not in (None, harmless):
                raise ValueError(f"the built-in engine does not support {name}")
        return fields

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def sampling(self) -> Sampling:
        seed = random.getrandbits(63) if self.seed is None else self.seed
        top_k = self.top_k if self.top_k > 0 else None
        return Sampling(temperature=self.temperature, top_p=self.top_p, top_k=top_k, seed=seed)


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt]
    max_tokens: TokenCount | None = 16


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""

    def for_template(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: TokenCount | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
