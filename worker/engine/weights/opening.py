"""From a model's path to its checkpoint."""

from pathlib import Path

from worker.engine.weights.checkpoint import Checkpoint
from worker.engine.weights.gguf import GgufCheckpoint
from worker.engine.weights.quantising import Encode, Quantising
from worker.engine.weights.safetensors import safetensors_in
from worker.engine.weights.shelf import Shelf
from worker.errors import InputError
from worker.spec.shapes import ModelShape


def open_checkpoint(path: Path, shape: ModelShape, quantization: str, encode: Encode) -> Checkpoint:
    if path.is_file():
        stored: Checkpoint = GgufCheckpoint(path, shape.head_dim)
    else:
        stored = Checkpoint(path, safetensors_in(path), shape.fp8_block)
    if (bias := "model.layers.0.self_attn.o_proj.bias") in stored and not shape.attention_bias:
        raise InputError(
            f"{stored.tensors[bias].path} has {bias}, but the model's config has no attention_bias"
        )
    if quantization == "auto":
        return stored
    return Quantising(stored, quantization, Shelf({each.path for each in stored.tensors.values()}), encode)
