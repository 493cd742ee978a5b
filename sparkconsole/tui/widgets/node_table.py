"""A row per node: its progress while it starts, its load once it runs."""

from collections.abc import Sequence

from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from sparkconsole.cluster.reading import NodeReading
from sparkconsole.tui.widgets.states import marked, plain
from sparkconsole.units import UNKNOWN, number, progress_detail, scaled
from worker.protocol import Progress, Sample

GAP = Content("  ")
LONGEST_NAME = 24


class NodeTable(VerticalScroll):
    def __init__(self) -> None:
        self._rows = Static()
        super().__init__(self._rows)

    def show(self, nodes: Sequence[NodeReading]) -> None:
        has_gpu = any(node.sample.gpu_percent is not None for node in nodes)
        titles = ["node", "shard", "memory", "GPU" if has_gpu else "CPU", "power", "temp", "link"]
        rows = [
            [plain(title, "bold $text-muted") for title in titles],
            *(_cells(node, has_gpu) for node in nodes),
        ]
        whole = [row for row in rows if len(row) == len(titles)]
        widths = [max(row[column].cell_length for row in whole) for column in range(len(titles))]
        widths[0] = max(row[0].cell_length for row in rows)
        lines = [
            GAP.join(
                cell.pad_right(max(0, width - cell.cell_length))
                for cell, width in zip(row, widths, strict=False)
            )
            for row in rows
        ]
        self._rows.update(Content("\n").join(lines))


def _cells(node: NodeReading, has_gpu: bool) -> list[Content]:
    name = marked(node.state, node.host).truncate(LONGEST_NAME, ellipsis=True)
    if node.progress:
        return [name, _progress(node.progress)]
    sample = node.sample
    figures = (
        number(
            sample.gpu_percent if has_gpu else sample.cpu_percent and round(sample.cpu_percent), "%"
        ).ljust(4),
        number(sample.power_w, " W"),
        number(sample.temperature_c and round(sample.temperature_c), "°"),
        scaled(sample.link_tx_bits_per_s, "b/s"),
    )
    return [name, plain(node.shard or node.state or "unreachable"), _memory(sample), *map(plain, figures)]


def _progress(progress: Progress) -> Content:
    if progress.fraction is None:
        return plain(f"{progress.phase}…")
    return Content.assemble(
        f"{progress.phase} ", _bar(progress.fraction, 10), f" {progress_detail(progress)}"
    )


def _memory(sample: Sample) -> Content:
    used, total = sample.memory_used_bytes, sample.memory_total_bytes
    if sample.gpu_memory_total_bytes:
        used, total = sample.gpu_memory_used_bytes, sample.gpu_memory_total_bytes
    if used is None or not total:
        return plain(UNKNOWN)
    return Content.assemble(_bar(used / total, 6), f" {used / total:.0%}")


def _bar(fraction: float, width: int) -> Content:
    filled = min(width, max(0, round(fraction * width)))
    return Content.assemble(("━" * filled, "$accent"), ("─" * (width - filled), "$foreground 30%"))
