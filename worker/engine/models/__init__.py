"""One file per model family, with no rank or collective in it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from worker.engine.batch import Batch, NamedTensors
from worker.engine.layers.cache import PagedKeysAndValues
from worker.engine.layers.context import LayerContext
from worker.engine.models.llama import Llama


class Model(Protocol):
    """One pipeline stage: the whole model with parts absent, and layers under their own numbers."""

    @property
    def cache_kinds(self) -> Mapping[int, PagedKeysAndValues]: ...

    def forward(self, batch: Batch, caches: Mapping[int, Tensor], inputs: NamedTensors) -> NamedTensors:
        """Takes what the stage before returned. The last stage returns `logits`."""


FAMILIES: dict[str, Callable[[LayerContext], Model]] = {"llama": Llama}
