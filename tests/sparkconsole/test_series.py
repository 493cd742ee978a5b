import time

from sparkconsole.telemetry.history import History
from sparkconsole.telemetry.series import POWER, series
from worker.protocol import Report, Sample


def history(clock, watts_by_age):
    made = History()
    made.add(
        Report(
            now=clock, samples=[Sample(at=clock - age, power_w=watts) for age, watts in watts_by_age.items()]
        )
    )
    return made


def test_a_total_lines_up_unlike_clocks_and_is_unknown_while_a_node_is_silent():
    steady = history(100, {21: 10, 11: 20, 1: 30})
    gappy = history(99_999, {20.5: 1, 0.5: 3})
    now = time.monotonic()
    assert series(POWER, [steady, gappy], [now - 30, now - 20, now - 10, now]) == [None, 11, None, 33]
