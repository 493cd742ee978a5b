"""Ranks of the large models, built on tensors that have a shape and no memory."""

import json
import math
from collections import defaultdict

import pytest
import torch

from sparkconsole.plan.model.finding import known_models
from tests.support.families import KIMI_K3, TINY
from tests.support.plans import forecast_of
from tests.support.published import published_tensors
from worker.engine.kernels import Kernels
from worker.engine.layers.context import Device, LayerContext
from worker.engine.models import FAMILIES
from worker.engine.parallel.group import TensorGroup
from worker.engine.weights.checkpoint import Checkpoint
from worker.engine.weights.safetensors import safetensors_in
from worker.engine.weights.stored import Stored
from worker.spec.layout import Parallel
from worker.spec.model import shape_of
from worker.spec.sharding import shard_of

K3, V4, GPT_OSS = "moonshotai/kimi-k3", "deepseek-ai/deepseek-v4-flash", "openai/gpt-oss-120b"
R1 = "deepseek-ai/deepseek-r1"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
WIDTHS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
TINY_K3 = json.loads((KIMI_K3 / "config.json").read_text())


def real_config(model):
    """The planner's sizes, with the other keys from the family's tiny config."""
    sizes = known_models()[model]
    if model == GPT_OSS:
        return (
            TINY["gpt_oss"]
            | sizes
            | {"num_local_experts": 128, "layer_types": ["sliding_attention", "full_attention"] * 18}
        )
    if model == V4:
        return TINY["deepseek_v4"] | sizes | FP8 | {"num_hash_layers": 3, "qk_rope_head_dim": 64}
    if model == R1:
        return TINY["deepseek_v3"] | sizes | FP8 | WIDTHS
    tiny, delta = TINY_K3["text_config"], sizes["linear_attn_config"]
    recurrent = [at for at in range(1, sizes["num_hidden_layers"] + 1) if at not in delta["full_attn_layers"]]
    rest = {"num_experts": 896, **WIDTHS}
    rest["linear_attn_config"] = tiny["linear_attn_config"] | delta | {"kda_layers": recurrent}
    return {"model_type": "kimi_k3", "text_config": tiny | sizes | rest}


def directory_of(config):
    return {
        name: Stored(name, None, 0, torch.uint8 if dtype == torch.float8_e8m0fnu else dtype, shape)
        for name, (dtype, shape) in published_tensors(config).items()
    }


def test_the_listing_of_k3_is_the_reference_checkpoints():
    theirs = {
        name: (each.dtype, each.shape)
        for name, each in safetensors_in(KIMI_K3).items()
        if "vision" not in name
    }
    assert published_tensors(TINY_K3) == theirs


def is_covered(shape, boxes):
    """Ranks' slices of a tensor differ along one axis, or of V4's grouped output along two."""
    boxes = {(*box, *map(range, shape[len(box) :])) for box in boxes}
    if len(shape) == 1 or not boxes:
        return {at for box in boxes for at in box[0]} == set(range(shape[0]))
    edges = sorted({0, shape[0], *(end for box in boxes for end in (box[0].start, box[0].stop))})
    return all(is_covered(shape[1:], [box[1:] for box in boxes if row in box[0]]) for row in edges[:-1])


@pytest.mark.parametrize(
    ("model", "tp", "ep"),
    [
        (GPT_OSS, 1, False),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (GPT_OSS, 2, False),
                (GPT_OSS, 3, False),
                (GPT_OSS, 4, False),
                (V4, 8, False),
                (R1, 8, True),
                (K3, 16, True),
            ]
        ),
    ],
)
@pytest.mark.timeout(1200)
@torch.inference_mode()
def test_every_rank_holds_what_the_plan_says_and_no_tensor_is_left_out(model, tp, ep):
    config, claims = real_config(model), defaultdict(set)
    tensors, shape, parallel = directory_of(config), shape_of(config), Parallel(tp=tp, ep=ep)

    def read(stored, ranges):
        claims[stored.name, stored.shape].add(tuple(ranges))
        return torch.empty(
            [*map(len, ranges), *stored.shape[len(ranges) :]], dtype=stored.dtype, device="meta"
        )

    settings = [
        f"model={model}",
        f"parallel.tp={tp}",
        "parallel.pp=1",
        f"parallel.ep={ep}",
        "cluster.hardware=gb10",
    ]
    planned = forecast_of(
        "local", *settings, f"cluster.nodes={tp}", f"cluster.hosts=spark[1-{tp}]"
    ).memory.tightest.weights
    ratios = []
    for rank in range(tp):
        device, checkpoint = Device(torch.device("meta"), Kernels()), Checkpoint(None, tensors, read=read)
        shard = shard_of(shape, parallel, rank)
        FAMILIES[shape.model_type](
            LayerContext(shape, shard, checkpoint, TensorGroup(), device, torch.bfloat16)
        )
        ratios.append(device.weight_bytes / planned)
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in tensors.values())
    print(f"{len(tensors)} tensors, {size} bytes; held / planned: {min(ratios):.4f} to {max(ratios):.4f}")
    assert min(ratios) > 0.97 and max(ratios) < 1.03
    assert {name for name, _ in claims} == tensors.keys()
    # All but the padding of `A_log`.
    kinds = {
        (size if "A_log" not in name else (96,), frozenset(boxes)) for (name, size), boxes in claims.items()
    }
    assert all(is_covered(*kind) for kind in kinds)
