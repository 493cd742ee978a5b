"""Makes one model present on this node."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

from worker.drivers import driver_for
from worker.errors import InputError, SparkError
from worker.spec.checkpoint import missing_files
from worker.store.cache import HubModel, is_path
from worker.store.job import Event, Fetched, Job


def fetch(job: Job) -> Fetched:
    check = partial(driver_for(job.layout).check_model, job.layout)
    if is_path(job.model):
        folder = Path.home() / Path(job.model).expanduser()
        if not folder.is_dir():
            raise InputError(f"model: there is no folder {folder}")
        if missing := missing_files(folder):
            raise InputError(f"the model in {folder} is incomplete: it lacks {', '.join(missing)}")
        check(folder)
        return Fetched(folder=str(folder), pinned=job.model)

    model = HubModel.parse(job.model)
    if missing_files(snapshot := model.snapshot()):
        from worker.store.hub import download

        snapshot = download(model, check)
    check(snapshot)
    return Fetched(folder=str(snapshot), pinned=f"{model.repo}@{snapshot.name}")


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # As an exception, so that the hub's client removes the file that it had begun.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        Event(fetched=fetch(Job.model_validate_json(sys.stdin.read()))).emit()
    except (SparkError, OSError) as error:
        Event(error=str(error), is_input=isinstance(error, InputError)).emit()
