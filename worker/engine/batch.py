"""A step's chunks as the flat tensors that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.engine.messages import PAGE_TOKENS, Chunk

NamedTensors = dict[str, Tensor]


@dataclass(frozen=True)
class Span:
    """One request's rows in the batch. Plain integers, so that `forward` never reads a tensor's value."""

    rows: slice
    context_len: int

    @property
    def count(self) -> int:
        return int(self.rows.stop - self.rows.start)


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * PAGE_TOKENS + offset, where the token is cached
    owners: Tensor  # [tokens]: index of the token's request
    page_table: Tensor  # [requests, most pages]
    logit_rows: Tensor  # [logits]

    @classmethod
    def of(cls, chunks: Sequence[Chunk], device: torch.device) -> "Batch":
        spans = []
        token_ids, positions, slots, owners, logit_rows = (list[int]() for _ in range(5))
        for owner, chunk in enumerate(chunks):
            own = range(chunk.start, chunk.start + len(chunk.tokens))
            rows = slice(len(token_ids), len(token_ids) + len(own))
            spans.append(Span(rows, own.stop))
            token_ids += chunk.tokens
            positions += own
            slots += [chunk.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in own]
            owners += [owner] * len(own)
            logit_rows += range(rows.stop - chunk.num_logits, rows.stop)
        width = max(len(chunk.pages) for chunk in chunks)
        page_table = [chunk.pages + [0] * (width - len(chunk.pages)) for chunk in chunks]
        columns = (token_ids, positions, slots, owners, page_table, logit_rows)
        return cls(spans, *(torch.tensor(column, dtype=torch.int64, device=device) for column in columns))
