"""`doctor --bundle`: one file with all that a helper on a forum would ask for, and no secret."""

import asyncio
import gzip
import io
import json
import platform
import time
import zipfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from sparkconsole.cluster.cluster import Cluster
from sparkconsole.doctor.report import Report
from sparkconsole.doctor.secrets import Redactor
from sparkconsole.layout.writing import layout_text
from sparkconsole.telemetry.recording import Recording
from worker.errors import InputError, SparkError
from worker.stored import FORMAT, write_atomically

CAVEAT = "The keys and tokens that could be recognised are removed; host names, addresses and paths are not."


def bundle_name() -> str:
    return time.strftime("sparkconsole-report-%Y%m%d-%H%M%S.zip")


async def write_bundle(cluster: Cluster, report: Report, path: Path) -> None:
    reading, layout = cluster.reading(), cluster.choice.layout
    endpoint = reading.launch.endpoint if reading.launch else None
    redactor = Redactor(layout, endpoint.api_key if endpoint else None)
    summary = {
        "format": FORMAT,
        "console": {"sparkconsole": version("sparkconsole"), "system": platform.platform()},
        **report.as_json(),
        "status": reading.as_json(),
        "nodes": {name: info.model_dump() for name, info in report.infos.items()},
    }
    parts = {
        "report.json": json.dumps(redactor.data(summary), indent=2),
        "layout.toml": layout_text(redactor.data(layout.model_dump(exclude_defaults=True))),
    }
    for number, node in enumerate(cluster.nodes, start=1):
        with suppress(SparkError):
            parts[f"node{number:02}.log"] = redactor.text(f"# {node.name}\n{(await node.read_log(None))[0]}")
    with suppress(SparkError):
        parts["recording.jsonl"] = await asyncio.to_thread(_redacted, await cluster.recording(), redactor)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text.encode(errors="replace"))
    try:
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _redacted(recording: Recording, redactor: Redactor) -> str:
    """Samples are nearly all of it, and hold no free text."""
    lines = []
    for line in gzip.decompress(recording.packed()).decode(errors="replace").split("\n"):
        with suppress(ValueError):
            is_sample = line.split(",", 3)[2:3] == ['"sample"']
            lines.append(
                line if is_sample else json.dumps(redactor.data(json.loads(line)), separators=(",", ":"))
            )
    return "\n".join([*lines, ""])
