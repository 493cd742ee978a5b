"""From a model's path to its checkpoint."""

from pathlib import Path

from worker.engine.weights.checkpoint import Checkpoint
from worker.engine.weights.gguf import GgufCheckpoint
from worker.engine.weights.safetensors import safetensors_in
from worker.spec.shapes import ModelShape


def open_checkpoint(path: Path, shape: ModelShape) -> Checkpoint:
    if path.is_file():
        return GgufCheckpoint(path, shape.head_dim)
    return Checkpoint(path, safetensors_in(path), shape.fp8_block)
