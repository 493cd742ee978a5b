"""Which part of a model each rank holds, and which node runs it. No count has to divide evenly."""

from dataclasses import dataclass

from worker.errors import InputError
from worker.spec.model import ModelShape


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)`. Sizes differ by at most one, and the larger parts come first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


@dataclass(frozen=True)
class Shard:
    """One rank's slices. Ranks are numbered stage by stage, so a stage's ranks are neighbours."""

    layers: range
    heads: range
    kv_heads: range
    intermediate: range
    vocab: range
    is_first_stage: bool
    is_last_stage: bool


def check_split(shape: ModelShape, tp: int, pp: int) -> None:
    if pp > shape.num_hidden_layers:
        raise InputError(f"parallel.pp is {pp}, but the model has only {shape.num_hidden_layers} layers")
    if tp > shape.num_attention_heads:
        raise InputError(f"parallel.tp is {tp}, but the model has only {shape.num_attention_heads} heads")


def shard_of(shape: ModelShape, tp: int, pp: int, rank: int) -> Shard:
    check_split(shape, tp, pp)
    stage, tp_rank = divmod(rank, tp)
    heads, kv_heads = _heads_of(shape, tp, tp_rank)
    return Shard(
        layers=share(shape.num_hidden_layers, pp, stage),
        heads=heads,
        kv_heads=kv_heads,
        intermediate=share(shape.intermediate_size, tp, tp_rank),
        vocab=share(shape.vocab_size, tp, tp_rank),
        is_first_stage=stage == 0,
        is_last_stage=stage == pp - 1,
    )


def _heads_of(shape: ModelShape, tp: int, tp_rank: int) -> tuple[range, range]:
    """Query heads stay with their KV head, which is repeated when ranks outnumber the KV heads."""
    num_kv_heads = shape.num_key_value_heads
    group = shape.num_attention_heads // num_kv_heads
    if tp <= num_kv_heads:
        kv_heads = share(num_kv_heads, tp, tp_rank)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
    kv_head = next(head for head in range(num_kv_heads) if tp_rank in share(tp, num_kv_heads, head))
    holders = share(tp, num_kv_heads, kv_head)
    own = share(group, len(holders), holders.index(tp_rank))
    return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)


def describe_ranks(shape: ModelShape, tp: int, pp: int, ranks: range) -> str:
    """What a node holds, counting from one: `layers 1-16`, `layers 1-30 · heads 7-9`."""
    first, last = (shard_of(shape, tp, pp, rank) for rank in (ranks[0], ranks[-1]))
    text = f"layers {first.layers.start + 1}-{last.layers.stop}"
    if first.layers == last.layers and len(ranks) < tp:
        return f"{text} · heads {first.heads.start + 1}-{last.heads.stop}"
    return f"{text} · {len(ranks)} ranks" if len(ranks) > 1 else text
