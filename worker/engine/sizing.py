"""The cache's size and the steps' limits, from the settings and from what the ranks found."""

from worker.engine.config import EngineConfig
from worker.engine.messages import Loaded
from worker.engine.scheduler.cache import CacheManager, trail_pages
from worker.engine.scheduler.pages import PagePool
from worker.engine.scheduler.scheduler import Limits
from worker.errors import InputError, SparkError

# Streams get one token a step, and a CPU needs seconds for a whole step of prompt.
CPU_PROMPT_TOKENS_BESIDE_STREAMS = 128


def size_cache(config: EngineConfig, context: int, ranks: list[Loaded]) -> CacheManager:
    main, *trailing = sorted(
        {track for rank in ranks for track, _ in rank.page_bytes}, key=lambda it: (it.reach is not None, it)
    )
    fixed = {track: trail_pages(track, main, config.max_requests, config.step_tokens) for track in trailing}

    def pages_in(rank: Loaded, room_bytes: int) -> int:
        sizes = dict(rank.page_bytes)
        room_bytes -= sum(count * sizes.get(track, 0) for track, count in fixed.items())
        return max(0, room_bytes // (sizes[main] or 1))

    affordable, poorest = min((pages_in(rank, rank.room_bytes), rank.rank) for rank in ranks)
    if affordable < main.pages_for(context):
        raise SparkError(
            f"beside its weights, rank {poorest} has memory for "
            f"{affordable * main.page_tokens} tokens of cache, but context is {context}",
            f"lower context{' or serve.max_requests' * bool(fixed)}, raise memory_fraction or add nodes",
        )
    num_pages = min(affordable, main.pages_for(context) * config.max_requests)
    if config.cache_tokens:
        if config.cache_tokens < context:
            raise InputError(f"--cache-tokens is {config.cache_tokens}, less than the context of {context}")
        num_pages = min(num_pages, main.pages_for(config.cache_tokens))
    spare_pages = min(pages_in(rank, rank.spare_bytes) for rank in ranks)
    pools = [PagePool(track, count, spare_pages=count) for track, count in fixed.items()]
    return CacheManager(PagePool(main, num_pages, spare_pages), pools)


def step_limits(config: EngineConfig, ranks: list[Loaded]) -> Limits:
    """Stages that take turns gain nothing from a second step in flight, and read their weights twice."""
    processors = {rank.processor for rank in ranks[:: config.tp]}
    is_on_gpus = all(rank.is_on_gpu for rank in ranks)
    beside_streams = config.step_tokens if is_on_gpus else CPU_PROMPT_TOKENS_BESIDE_STREAMS
    return Limits(
        max_requests=config.max_requests,
        step_tokens=config.step_tokens,
        prompt_tokens_beside_streams=config.prompt_tokens_beside_streams or beside_streams,
        steps_in_flight=config.steps_in_flight or len(processors),
    )
