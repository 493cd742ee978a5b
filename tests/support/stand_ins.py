"""Puts stand-ins for vLLM, SGLang, Ray and Docker on PATH, and reads what they were asked."""

import json
import os
import sys
from pathlib import Path

from sparkconsole.cluster.cluster import Cluster
from sparkconsole.layout.memory import choose_to_start
from worker.protocol import Timing

QUICK = Timing(sample_s=0.2, beat_s=0.1, grace_s=1, restart_s=0.1)
PROGRAMS = {"vllm": "engine", "sglang": "engine", "python3": "engine", "ray": "engine", "docker": "docker"}


class StandIns:
    def __init__(self, folder, monkeypatch):
        self.folder = folder / "stand-ins"
        self.bin, self.in_images = self.folder / "bin", self.folder / "in-images"
        for name, script in PROGRAMS.items():
            for place in (self.bin, self.in_images)[name == "python3" :]:
                place.mkdir(parents=True, exist_ok=True)
                source = Path(__file__).with_name(f"stand_in_{script}.py")
                (place / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{source}" {name} "$@"\n')
                (place / name).chmod(0o700)
        monkeypatch.setenv("STAND_INS", str(self.folder))
        monkeypatch.setenv("PATH", f"{self.bin}{os.pathsep}{os.environ['PATH']}")

    def calls(self, program, verb=None):
        """Each has `argv`, `env`, and `node`: the slot of the agent that made it."""
        path = self.folder / "calls"
        calls = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        found = [call for call in calls if call["argv"][0] == program and verb in (None, call["argv"][1])]
        return sorted(found, key=lambda call: call["node"])

    def misbehave(self, how):
        (self.folder / "fault").write_text(how)

    def give_image(self, name, version, node=None):
        """To a node's Docker, or without one to the registry."""
        path = self.folder / ("registry.json" if node is None else f"images-{node}.json")
        images = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(images | {name: {"id": f"sha256:{version * 64}", "digests": []}}))

    def images(self, node):
        return json.loads((self.folder / f"images-{node}.json").read_text())

    def containers(self):
        return list(self.folder.glob("container-*[0-9a-f]"))


def cluster_of(sandbox, model, engine, *overrides, nodes=2, prompter=None, **timing):
    sandbox.write_layout(model, hosts=["local"] * nodes, top=f'engine = "{engine}"', parallel=f"tp = {nodes}")
    return Cluster(choose_to_start("tiny", overrides), prompter, QUICK.model_copy(update=timing))
