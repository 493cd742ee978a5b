"""The suites. Each says which cells it has, measures one, and lays out its rows."""

from sparkconsole.bench.settings import SuiteName
from sparkconsole.bench.suites.base import Suite
from sparkconsole.bench.suites.depth import Depth
from sparkconsole.bench.suites.grid import Grid
from sparkconsole.bench.suites.percentiles import Percentiles
from sparkconsole.bench.suites.tools import Tools

SUITES: dict[SuiteName, Suite] = {
    "depth": Depth(),
    "grid": Grid(),
    "percentiles": Percentiles(),
    "tools": Tools(),
}
