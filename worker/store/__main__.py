"""Does model jobs on this node, one for each line of its input."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from worker.drivers import driver_for
from worker.errors import InputError, SparkError
from worker.ports import free_port
from worker.protocol import ModelOutcome
from worker.sockets import LaunchSockets
from worker.spec.checkpoint import missing_files, weight_files
from worker.store.cache import HubModel, cache_root, is_path
from worker.store.copying import Copy
from worker.store.job import Assignment, Event
from worker.store.sharing import Shelf, serve
from worker.store.survey import in_background, reaches_hub, unless_hung


class Job:
    def __init__(self, assignment: Assignment) -> None:
        self._launch, self._job = assignment.launch, assignment.job

    def run(self) -> None:
        wait: Callable[[], None] | None = None
        if self._job.kind == "download":
            from worker.store.hub import download  # The hub's client takes a second to import.

            download(HubModel.parse(self._job.model), self._check, self._job.room_bytes)
        elif self._job.kind == "share":
            wait = self._share()
        where = self._folder() if is_path(self._job.model) else cache_root()
        outcome = unless_hung(where, self._launch.timing.storage_s, self._look)
        if not outcome.folder and self._job.kind != "survey":
            raise SparkError(f"{self._job.model} still lacks {_listed(missing_files(self._folder()))}")
        can_download = not outcome.folder and not self._launch.relay and reaches_hub()
        Event(outcome=outcome.model_copy(update={"reaches_hub": can_download})).emit()
        if wait:
            wait()

    def _share(self) -> Callable[[], None] | None:
        job, model = self._job, HubModel.parse(self._job.model)
        shelf, sockets = Shelf(), LaunchSockets(self._launch.secret)
        serving = in_background(lambda: serve(shelf, sockets, listen)) if (listen := job.listen) else None
        if job.upstream:
            Copy(model, shelf, sockets, job.upstream, job.upstream_name).run()
            HubModel.parse(self._launch.layout.model).point_at(model.revision)
        else:
            shelf.put_whole(model.snapshot())
        return serving.result if serving else None

    def _folder(self) -> Path:
        model = self._job.model
        return Path.home() / Path(model).expanduser() if is_path(model) else HubModel.parse(model).snapshot()

    def _look(self) -> ModelOutcome:
        model, folder = self._job.model, self._folder()
        outcome = ModelOutcome(job_id=self._job.id, free_port=free_port("127.0.0.1"))
        missing = missing_files(folder)
        if is_path(model) and not folder.is_dir():
            raise InputError(f"model: there is no folder {folder}")
        if is_path(model) and missing:
            raise InputError(f"the model in {folder} is incomplete: it lacks {_listed(missing)}")
        if "config.json" not in missing:
            self._check(folder)
        if missing:
            return outcome.model_copy(update={"room_bytes": HubModel.parse(model).room_bytes()})
        if not is_path(model):
            hub_model = HubModel.parse(model)
            model = f"{hub_model.repo}@{folder.name}"
            with suppress(OSError):
                hub_model.use_marker.parent.mkdir(parents=True, exist_ok=True)
                hub_model.use_marker.touch()
        size = sum((folder / name).stat().st_size for name in weight_files(folder))
        return outcome.model_copy(update={"folder": str(folder), "pinned": model, "size_bytes": size})

    def _check(self, folder: Path) -> None:
        if self._launch.purpose != "pull":
            driver_for(self._launch.layout).check_model(self._launch.layout, folder)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # As an exception, so that the hub's client removes the file that it had begun.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for line in sys.stdin.buffer:
            Job(Assignment.model_validate_json(line)).run()
    except (SparkError, OSError) as error:
        Event(error=str(error), is_input=isinstance(error, InputError)).emit()
    except KeyboardInterrupt:
        os._exit(1)
    os._exit(0)  # Threads may be blocked on a socket or a hung mount.
