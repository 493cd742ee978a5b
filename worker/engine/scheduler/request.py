"""One generation, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal

from worker.engine.messages import Sampling

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()

    tokens: list[int] = field(init=False)
    pages: list[int] = field(init=False, default_factory=list)
    num_scheduled: int = field(init=False, default=0)
    finish_reason: FinishReason | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def num_unscheduled(self) -> int:
        """Zero while its next token is being computed."""
        return len(self.tokens) - self.num_scheduled

    def extend(self, tokens: list[int]) -> list[int]:
        """Takes tokens up to the one that finishes the request, and returns those taken."""
        before = len(self.tokens)
        for token in tokens:
            if self.finish_reason:
                break
            self.tokens.append(token)
            if token in self.end_tokens:
                self.finish_reason = "stop"
            elif self.num_generated == self.max_tokens:
                self.finish_reason = "length"
        return self.tokens[before:]
