"""The cache's size and the steps' limits, from the settings and from what the ranks found."""

from worker.engine.config import EngineConfig
from worker.engine.messages import PAGE_TOKENS, Loaded
from worker.engine.scheduler.pages import PagePool, pages_for
from worker.engine.scheduler.scheduler import Limits
from worker.errors import InputError, SparkError

# Streams get one token a step, and a CPU needs seconds for a whole step of prompt.
CPU_PROMPT_TOKENS_BESIDE_STREAMS = 128


def size_pool(config: EngineConfig, context: int, ranks: list[Loaded]) -> PagePool:
    poorest = min(ranks, key=lambda rank: rank.affordable_pages)
    if poorest.affordable_pages < pages_for(context):
        raise SparkError(
            f"beside its weights, rank {poorest.rank} has memory for "
            f"{poorest.affordable_pages * PAGE_TOKENS} tokens of cache, but context is {context}; "
            "lower context, raise memory_fraction or add nodes"
        )
    num_pages = min(poorest.affordable_pages, pages_for(context) * config.max_requests)
    if config.cache_tokens:
        if config.cache_tokens < context:
            raise InputError(f"--cache-tokens is {config.cache_tokens}, less than the context of {context}")
        num_pages = min(num_pages, pages_for(config.cache_tokens))
    return PagePool(num_pages, spare_pages=min(rank.spare_pages for rank in ranks))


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
