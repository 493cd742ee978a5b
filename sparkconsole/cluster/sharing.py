"""`doctor --bundle`: one file with all that a helper on a forum would ask for, and no secret."""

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
from sparkconsole.doctor.secrets import REMOVED, secrets_of, without_secrets
from sparkconsole.layout.writing import layout_text
from worker.errors import InputError, SparkError
from worker.stored import FORMAT, write_atomically


def bundle_name() -> str:
    return time.strftime("sparkconsole-report-%Y%m%d-%H%M%S.zip")


async def write_bundle(cluster: Cluster, report: Report, path: Path) -> None:
    reading, layout = cluster.reading(), cluster.choice.layout
    table = layout.model_dump(exclude_defaults=True)
    if layout.serve.api_key:
        table["serve"]["api_key"] = REMOVED
    summary = {
        "format": FORMAT,
        "console": {"sparkconsole": version("sparkconsole"), "system": platform.platform()},
        **report.as_json(),
        "status": reading.as_json() | {"api_key": None},
        "nodes": {name: info.model_dump() for name, info in report.infos.items()},
    }
    parts = {"report.json": json.dumps(summary, indent=2), "layout.toml": layout_text(table)}
    for number, node in enumerate(cluster.nodes, start=1):
        with suppress(SparkError):
            parts[f"node{number:02}.log"] = f"# {node.name}\n{(await node.read_log(None))[0]}"
    with suppress(SparkError):
        parts["recording.jsonl"] = gzip.decompress((await cluster.recording()).packed()).decode(
            errors="replace"
        )
    endpoint = reading.launch and reading.launch.endpoint
    secrets = secrets_of(layout, endpoint.api_key if endpoint else None)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, without_secrets(text, secrets).encode(errors="replace"))
    try:
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
