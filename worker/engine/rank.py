"""A rank's process: loads its slice, then runs each step that arrives and passes it on."""

import sys

import torch

from worker.engine import report
from worker.engine.batch import Batch
from worker.engine.config import EngineConfig
from worker.engine.kernels import Kernels, fastest_kernels
from worker.engine.layers.context import LayerContext
from worker.engine.messages import Allocate, Allocated, Loaded, Sampled
from worker.engine.models import FAMILIES, Model
from worker.engine.parallel.mesh import Mesh
from worker.engine.parallel.resources import Resources, claim_resources
from worker.engine.sampler import sample
from worker.engine.weights.safetensors import Checkpoint
from worker.spec.model import read_shape
from worker.spec.sharding import shard_of


@torch.inference_mode()
def run(config: EngineConfig, rank: int) -> None:
    mesh = Mesh(config, rank)
    resources = claim_resources(config, mesh)
    context = _layer_context(config, mesh, resources.device)
    model = FAMILIES[context.shape.model_type](context)
    mesh.tell_front(_loaded(rank, model, context, resources))
    report.say(
        f"rank {rank}",
        f"holds {context.weight_bytes} bytes of weights on {resources.device} as {context.dtype}, "
        f"with {context.kernels.name} kernels and {resources.threads} threads",
    )
    num_pages = mesh.receive(Allocate).num_pages
    caches = {index: kind.allocate(num_pages, resources.device) for index, kind in model.cache_kinds.items()}
    report.say(f"rank {rank}", f"reserves {sum(cache.nbytes for cache in caches.values())} bytes of cache")
    mesh.tell_front(Allocated())
    while True:
        step, inputs = mesh.receive_step(resources.device)
        outputs = model.forward(Batch.of(step.chunks, resources.device), caches, inputs)
        if not context.shard.is_last_stage:
            mesh.pass_on(step, outputs)
        elif mesh.tp_rank == 0:
            mesh.tell_front(Sampled(step_id=step.id, tokens=sample(outputs["logits"], step.chunks)))


def _layer_context(config: EngineConfig, mesh: Mesh, device: torch.device) -> LayerContext:
    shape = read_shape(config.model)
    dtype_name = shape.dtype if config.dtype == "auto" else config.dtype
    dtype = torch.float32 if dtype_name == "float32" else torch.bfloat16
    return LayerContext(
        shape=shape,
        shard=shard_of(shape, config.tp, config.pp, mesh.rank),
        checkpoint=Checkpoint(config.model),
        kernels=Kernels() if config.kernels == "reference" else fastest_kernels(device, dtype),
        group=mesh.form_group(device),
        device=device,
        dtype=dtype,
        has_fp8_cache=config.kv_dtype == "fp8",
        on_progress=lambda fraction: report.say(report.LOADING, f"{fraction:.0%} of rank {mesh.rank}"),
    )


def _loaded(rank: int, model: Model, context: LayerContext, resources: Resources) -> Loaded:
    bytes_per_page = sum(kind.bytes_per_page for kind in model.cache_kinds.values())
    return Loaded(
        rank=rank,
        affordable_pages=resources.cache_bytes(context.weight_bytes) // bytes_per_page,
        spare_pages=resources.spare_bytes() // bytes_per_page,
        processor=resources.processor,
        is_on_gpu=resources.device.type == "cuda",
    )


if __name__ == "__main__":
    own_rank, *arguments = sys.argv[1:]
    with report.reporting_failure(f"rank {own_rank}"):
        run(EngineConfig.from_arguments(arguments), int(own_rank))
