"""An engine's speed and cache, from its Prometheus page."""

import http.client
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from worker.agent.probes.rates import Rate
from worker.drivers.base import Driver
from worker.ports import reachable_at
from worker.protocol import Endpoint, EngineSample

TIMEOUT_S = 2


class EngineMeter:
    def __init__(self, driver: Driver, endpoint: Endpoint) -> None:
        self._driver = driver
        # The standard library's client is small, and ignores proxy settings.
        self._connection = http.client.HTTPConnection(
            reachable_at(endpoint.host), endpoint.port, timeout=TIMEOUT_S
        )
        self._decode, self._prefill, self._steps = Rate(), Rate(), Rate()

    def is_healthy(self) -> bool:
        return self._get("/health") is not None

    def read(self, now: float) -> EngineSample:
        metrics: dict[str, float] = defaultdict(float)
        values = (line for line in (self._get("/metrics") or "").split("\n") if not line.startswith("#"))
        for family in text_string_to_metric_families("\n".join(values)):
            for sample in family.samples:
                metrics[sample.name] += sample.value
        counters = self._driver.read_counters(metrics)
        decode = self._decode.update({"tokens": counters.generated_tokens}, now)
        steps = self._steps.update({"steps": counters.sampling_steps}, now)
        return EngineSample(
            decode_tokens_per_s=decode,
            prefill_tokens_per_s=self._prefill.update({"tokens": counters.prefill_tokens}, now),
            tokens_per_step=decode / steps if decode and steps else None,
            kv_used_tokens=_whole(counters.kv_used_tokens),
            kv_capacity_tokens=_whole(counters.kv_capacity_tokens),
            requests_running=_whole(counters.requests_running),
            requests_waiting=_whole(counters.requests_waiting),
        )

    def close(self) -> None:
        self._connection.close()

    def _get(self, path: str) -> str | None:
        try:
            self._connection.request("GET", path)
            response = self._connection.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException):
            self.close()  # The next request connects again.
            return None
        return text if response.status == 200 else None


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
