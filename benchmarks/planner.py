"""The planner against the built-in engine on this machine, and how long its search takes."""

import asyncio
import statistics
import sys
import time
from functools import partial

from benchmarks.common import check, medians, scratch_state
from benchmarks.engine import DECODE_TOKENS, PROMPT_TOKENS, ours
from benchmarks.launches import serving
from sparkconsole.layout.memory import choose_to_start
from sparkconsole.plan.planner import make_plan
from sparkconsole.plan.report import as_json
from sparkconsole.plan.speed import Load, prefill_pace

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
ROUNDS = 5


async def errors(model: str, workers: int) -> list[bool]:
    async with serving(model, f"parallel.pp={workers}") as cluster:
        forecast = make_plan(cluster.choice, Load(depth=DECODE_TOKENS // 2)).forecast
        runs = {
            "decode": partial(ours, cluster, 1, DECODE_TOKENS),
            "prefill": partial(ours, cluster, PROMPT_TOKENS, 1),
        }
        measured = await medians(runs, ROUNDS)
    paces = {"decode": forecast.decode, "prefill": prefill_pace(forecast.setup, 0, PROMPT_TOKENS)}
    results = []
    for kind, pace in paces.items():
        what = (
            f"{model.split('-')[1]} pp{workers} {kind}, {pace.tokens_per_s:.1f} against {measured[kind]:.1f}"
        )
        results.append(
            check(f"{what}: error, %", 100 * abs(pace.tokens_per_s / measured[kind] - 1), at_most=25)
        )
    return results


def search_s() -> float:
    began = time.perf_counter()
    assert as_json(make_plan(choose_to_start("kimi-k3-16x-gb10", [])))["alternatives"]
    return time.perf_counter() - began


async def main() -> bool:
    results = [
        check("a full search for Kimi K3, s", statistics.median(search_s() for _ in range(ROUNDS)), at_most=1)
    ]
    for model in MODELS:
        for workers in (1, 2):
            results += await errors(model, workers)
    return all(results)


if __name__ == "__main__":
    with scratch_state():
        sys.exit(not asyncio.run(main()))
