"""Cluster-wide series for the plots."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparkconsole.telemetry.history import History
from worker.protocol import Sample

Series = list[float | None]


@dataclass(frozen=True)
class Metric:
    read: Callable[[Sample], float | None]
    combine: Callable[[list[float]], float] = sum
    from_head: bool = False


DECODE = Metric(lambda sample: sample.engine.decode_tokens_per_s, from_head=True)
KV_USED = Metric(lambda sample: sample.engine.kv_used_tokens, from_head=True)
POWER = Metric(lambda sample: sample.power_w)
CPU_LOAD = Metric(lambda sample: sample.cpu_percent, statistics.fmean)
# The busiest node's, because that is the figure to hold against a link's speed.
LINK = Metric(lambda sample: sample.link_tx_bits_per_s, max)


def series(metric: Metric, machines: Sequence[History], moments: Sequence[float]) -> Series:
    """`machines` starts with the head, and has each machine once. A value that lacks a machine is unknown."""
    histories = machines[:1] if metric.from_head else machines
    values: Series = []
    for moment in moments:
        parts = [metric.read(sample) if (sample := history.at(moment)) else None for history in histories]
        known = [part for part in parts if part is not None]
        values.append(metric.combine(known) if known and len(known) == len(parts) else None)
    return values
