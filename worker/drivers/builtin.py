"""The built-in engine."""

import re
from collections.abc import Mapping
from pathlib import Path

from worker.drivers.base import Cause, Command, Counters, Listening, Notice, Placement
from worker.engine import report
from worker.engine.config import API_KEY_VARIABLE, SECRET_VARIABLE, EngineConfig
from worker.errors import InputError
from worker.protocol import Progress
from worker.spec.layout import Layout
from worker.spec.model import read_shape
from worker.spec.sharding import check_split, describe_ranks

_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")


class BuiltinDriver:
    def check_layout(self, layout: Layout) -> None:
        runtime = layout.runtime
        asked_for = {
            "quantization": layout.quantization != "auto",
            "kv_dtype": layout.kv_dtype != "auto",
            "trust_remote_code": layout.trust_remote_code,
            "parallel.ep": layout.parallel.ep,
            "parallel.dcp": layout.parallel.dcp > 1,
            "speculation": layout.speculation,
            "serve.restart": layout.serve.restart,
            "runtime.image": runtime.image,
            "runtime.executable": runtime.executable,
            "runtime.mounts": runtime.mounts,
            "runtime.ray": runtime.ray,
            "runtime.experts": runtime.experts,
        }
        if keys := [key for key, value in asked_for.items() if value]:
            raise InputError(f"{', '.join(keys)}: not supported by the built-in engine")

    def check_model(self, layout: Layout, folder: Path) -> None:
        shape = read_shape(folder)
        shape.context(layout.context)
        check_split(shape, layout.parallel.tp, layout.parallel.pp)

    def describe_shard(self, placement: Placement) -> str:
        config = _config(placement)
        return describe_ranks(read_shape(config.model), config.tp, config.pp, config.local_ranks)

    def command(self, placement: Placement) -> Command:
        launch = placement.launch
        python = launch.nodes[placement.index].python
        argv = [
            python,
            "-m",
            "worker.engine",
            *_config(placement).to_arguments(),
            *launch.layout.runtime.args,
        ]
        env = {SECRET_VARIABLE: launch.secret, API_KEY_VARIABLE: placement.endpoint.api_key or ""}
        return Command(argv, env)

    def read_line(self, line: str) -> Progress | Notice | Listening | Cause | None:
        if missing := _MISSING_MODULE.search(line):
            return Cause(
                f"the engine's Python lacks {missing[1]}; install sparkconsole's `engine` extra into it"
            )
        prefix, _, text = line.partition(": ")
        if prefix == report.LOADING and (percent := re.match(r"(\d+)%", text)):
            fraction = int(percent[1]) / 100
            return (
                Progress(phase="loading weights", fraction=fraction)
                if fraction < 1
                else Progress(phase="warming up")
            )
        if prefix == report.SERVING:
            return Listening()
        if prefix == report.NOTICE:
            return Notice(text)
        if prefix in (report.ERROR, report.INPUT_ERROR, report.SYMPTOM):
            return Cause(text, is_input=prefix == report.INPUT_ERROR, is_symptom=prefix == report.SYMPTOM)
        return None

    def read_counters(self, metrics: Mapping[str, float]) -> Counters:
        return Counters(
            generated_tokens=metrics.get("sparkconsole:generation_tokens_total"),
            prefill_tokens=metrics.get("sparkconsole:prompt_tokens_total"),
            sampling_steps=metrics.get("sparkconsole:sampling_steps_total"),
            kv_used_tokens=metrics.get("sparkconsole:kv_used_tokens"),
            kv_capacity_tokens=metrics.get("sparkconsole:kv_capacity_tokens"),
            requests_running=metrics.get("sparkconsole:requests_running"),
            requests_waiting=metrics.get("sparkconsole:requests_waiting"),
        )


def _config(placement: Placement) -> EngineConfig:
    layout, nodes = placement.launch.layout, placement.launch.nodes
    return EngineConfig(
        model=placement.model_folder,
        name=layout.served_name,
        root=layout.model.partition("@")[0],
        tp=layout.parallel.tp,
        pp=layout.parallel.pp,
        nodes=len(nodes),
        node=placement.index,
        address=nodes[placement.index].address,
        head_address=nodes[0].address,
        head_port=placement.head_port,
        host=placement.endpoint.host,
        port=placement.endpoint.port,
        context=layout.context,
        max_requests=layout.serve.max_requests,
        dtype=layout.dtype,
        device=layout.runtime.device,
        threads=layout.runtime.threads,
        memory_fraction=layout.memory_fraction,
    )
