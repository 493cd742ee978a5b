"""What one rank computes: its part of the model, and of the draft."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from worker.engine.batch import TAP, Batch, NamedTensors
from worker.engine.config import EngineConfig
from worker.engine.layers.context import LayerContext
from worker.engine.messages import Allocate, Chunk, Guess, Sampled, Step, Track
from worker.engine.models import FAMILIES, Model
from worker.engine.models.dspark import DsparkDraft
from worker.engine.sampler import guess, sample
from worker.engine.weights.opening import open_checkpoint
from worker.spec.draft import Draft
from worker.spec.sharding import shard_of


class Stage:
    def __init__(self, config: EngineConfig, rank: int, context: LayerContext[Any]) -> None:
        draft = config.read_draft()
        self.context = (
            replace(context, taps=draft.dspark.target_layer_ids) if draft and draft.dspark else context
        )
        self._model = FAMILIES[context.shape.model_type](self.context)
        self._dspark: DsparkDraft | None = None
        self._serial: Model | None = None
        self._serial_context: LayerContext[Any] | None = None
        if draft and not draft.dspark:
            self._serial_context = self._draft_context(config, draft, rank)
            self._serial = FAMILIES[draft.shape.model_type](self._serial_context)
        elif draft and draft.dspark and context.shard.is_last_stage:
            own = self._draft_context(config, draft, context.shard.index)
            self._dspark = DsparkDraft(own, draft.dspark, self._model.ends)

    @property
    def page_bytes(self) -> list[tuple[Track, int]]:
        return list(self.context.caches.page_bytes.items())

    @property
    def draft_page_bytes(self) -> list[tuple[Track, int]]:
        return list(self._serial_context.caches.page_bytes.items()) if self._serial_context else []

    def allocate(self, sizes: Allocate) -> list[Tensor]:
        self._tracks, self._draft_tracks = list(dict(sizes.num_pages)), list(dict(sizes.draft_pages))
        where = self.context.device.where
        caches = self.context.caches.allocate(dict(sizes.num_pages), where)
        if self._serial_context:
            caches += self._serial_context.caches.allocate(dict(sizes.draft_pages), where)
        return caches

    def run(self, step: Step, inputs: NamedTensors) -> NamedTensors:
        """Takes what the stage before returned."""
        where = self.context.device.where
        if not step.is_for_draft:
            return self._of_target(Batch(step.chunks, self._tracks, where), inputs)
        if self._serial:
            return self._serial.forward(Batch(step.chunks, self._draft_tracks, where), inputs)
        if self._dspark:
            return self._dspark.forward(Batch(step.chunks, self._tracks, where, sees_ahead=True), inputs)
        return {}

    def answer(self, step: Step, outputs: NamedTensors) -> Sampled:
        """On the last stage's first rank."""
        if not step.is_for_draft:
            return Sampled(step_id=step.id, tokens=sample(outputs["logits"], step))
        counts, guesses = [chunk.num_logits for chunk in step.chunks], []
        logits = outputs["logits"][:, : self.context.shape.vocab_size].split(counts)
        hidden = outputs["hidden"].split(counts) if self._dspark else logits
        for chunk, own, states in zip(step.chunks, logits, hidden, strict=True):
            choose = _chooser(chunk, step.id)
            if self._dspark:
                guesses.append(list(self._dspark.heads.guesses(chunk.tokens[0], own, states, choose)))
            else:
                guesses.append([choose(row, 0) for row in own])
        return Sampled(step_id=step.id, guesses=guesses)

    def _of_target(self, batch: Batch, inputs: NamedTensors) -> NamedTensors:
        taps = {name: tensor for name, tensor in inputs.items() if name.startswith(TAP)}
        outputs = taps | self._model.forward(batch, inputs)
        if self._dspark:
            self._dspark.remember(batch, outputs)
        return outputs

    def _draft_context(self, config: EngineConfig, draft: Draft, rank: int) -> LayerContext[Any]:
        is_a_copy = not draft.dspark and draft.path == config.model
        quantization = config.draft_quantization or ("int4" if is_a_copy else "auto")
        shard = shard_of(draft.shape, draft.split(config.parallel), rank)
        return self.context.for_draft(
            draft.shape, shard, open_checkpoint(draft.path, draft.shape, quantization)
        )


def _chooser(chunk: Chunk, step_id: int) -> Callable[[Tensor, int], Guess]:
    first = chunk.start + len(chunk.tokens) - chunk.num_logits
    return lambda logits, row: guess(logits, chunk.sampling, first + row, step_id)
