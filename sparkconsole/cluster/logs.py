"""The nodes' logs, merged."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sparkconsole.cluster.node import Node

_STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}")


@dataclass(frozen=True)
class LogLine:
    node: str
    stamp: str
    text: str


class LogReader:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._cursors: dict[Node, str | None] = dict.fromkeys(nodes)

    async def read(self) -> list[LogLine]:
        """The last lines at first, and after that the new ones. Nodes that cannot be read are passed over."""
        parts = await asyncio.gather(*(self._read(node) for node in self._cursors if not node.error))
        return sorted((line for part in parts for line in part), key=lambda line: line.stamp)

    async def _read(self, node: Node) -> list[LogLine]:
        text, self._cursors[node] = await node.read_log(self._cursors[node])
        lines, stamp = [], ""
        for line in text.split("\n")[:-1]:
            stamp = match[0] if (match := _STAMP.match(line)) else stamp
            lines.append(LogLine(node.name, stamp, line))
        return lines
