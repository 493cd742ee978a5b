"""The scheduler's counts, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from worker.engine.scheduler.scheduler import Scheduler


class SchedulerMetrics(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        scheduler, totals = self._scheduler, self._scheduler.totals
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens computed, counted step by step", totals.prefill_tokens),
            ("generation_tokens", "Tokens generated", totals.generated_tokens),
            (
                "sampling_steps",
                "Steps that gave a request tokens, summed over requests",
                totals.sampling_steps,
            ),
            ("preemptions", "Requests that lost their pages to an older one", totals.preemptions),
        ):
            yield CounterMetricFamily(f"sparkconsole:{name}", meaning, value)
        for name, meaning, value in (
            ("kv_used_tokens", "Tokens in the KV cache", scheduler.cached_tokens),
            ("kv_capacity_tokens", "Tokens that the KV cache can hold", scheduler.capacity_tokens),
            ("requests_running", "Requests that hold pages", len(scheduler.running)),
            ("requests_waiting", "Requests waiting for room", len(scheduler.waiting)),
        ):
            yield GaugeMetricFamily(f"sparkconsole:{name}", meaning, value)
