"""One driver per engine: how to launch it on a node, what its log lines mean, how to read its counters."""

from worker.drivers.base import Driver
from worker.drivers.builtin import BuiltinDriver
from worker.errors import InputError
from worker.spec.layout import Layout

DRIVERS: dict[str, Driver] = {"builtin": BuiltinDriver()}


def driver_for(layout: Layout) -> Driver:
    if layout.engine not in DRIVERS:
        raise InputError(
            f"engine: there is no driver for {layout.engine}; this version runs {', '.join(DRIVERS)}"
        )
    return DRIVERS[layout.engine]
