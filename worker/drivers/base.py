"""What the agent needs to know about an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from worker.protocol import Endpoint, Launch, Progress
from worker.spec.layout import Layout


@dataclass(frozen=True)
class Placement:
    """One node's place in a launch."""

    launch: Launch
    index: int
    model_folder: Path
    head_port: int
    endpoint: Endpoint


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Listening:
    """The engine has its port. Until then, whatever answers there is another program."""


@dataclass(frozen=True)
class Cause:
    """Why the engine is about to exit."""

    message: str
    is_input: bool = False
    is_symptom: bool = False


@dataclass(frozen=True)
class Counters:
    generated_tokens: float | None = None
    prefill_tokens: float | None = None
    sampling_steps: float | None = None
    kv_used_tokens: float | None = None
    kv_capacity_tokens: float | None = None
    requests_running: float | None = None
    requests_waiting: float | None = None


class Driver(Protocol):
    def check_layout(self, layout: Layout) -> None:
        """Refuses what the engine cannot do, before any node is contacted."""

    def check_model(self, layout: Layout, folder: Path) -> None:
        """Refuses a model from its `config.json`, before its weights are fetched."""

    def describe_shard(self, placement: Placement) -> str: ...

    def command(self, placement: Placement) -> Command: ...

    def read_line(self, line: str) -> Progress | Notice | Listening | Cause | None: ...

    def read_counters(self, metrics: Mapping[str, float]) -> Counters: ...
