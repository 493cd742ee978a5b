"""Memory that one node's ranks share, and bells for each. They have no name, so nothing else opens them.

The node's process makes them, and its ranks inherit them. A file in memory is sparse: each use has a region
of its own, far from the next, and costs only what it has written.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from select import POLLIN, poll

from pydantic import BaseModel

BOARD_VARIABLE = "SPARKCONSOLE_BOARD"
REGION_BYTES = 2**34


class Bell(BaseModel):
    """A pipe. Going through the kernel also orders the memory before a ring, on any processor."""

    listening: int
    ringing: int

    @classmethod
    def new(cls) -> "Bell":
        listening, ringing = os.pipe()
        os.set_blocking(listening, False)
        return cls(listening=listening, ringing=ringing)

    def ring(self) -> None:
        os.write(self.ringing, b"!")

    def wait(self, rings: int = 1, spin_s: float = 0) -> None:
        until = time.perf_counter() + spin_s
        while rings:
            with suppress(BlockingIOError):
                rings -= len(os.read(self.listening, rings))
            if rings and time.perf_counter() > until:
                (sleeper := poll()).register(self.listening, POLLIN)
                sleeper.poll()


class Board(BaseModel):
    memory: int
    stage_bells: dict[int, Bell]  # by rank
    step_bells: dict[int, Bell]

    @classmethod
    def new(cls, ranks: range) -> "Board":
        if hasattr(os, "memfd_create"):
            memory = os.memfd_create("sparkconsole")
        else:
            with tempfile.TemporaryFile() as file:
                memory = os.dup(file.fileno())
        stage_bells, step_bells = ({rank: Bell.new() for rank in ranks} for _ in range(2))
        return cls(memory=memory, stage_bells=stage_bells, step_bells=step_bells)

    @classmethod
    def inherited(cls) -> "Board":
        return cls.model_validate_json(os.environ[BOARD_VARIABLE])

    @property
    def descriptors(self) -> list[int]:
        bells = [*self.stage_bells.values(), *self.step_bells.values()]
        return [self.memory, *(end for bell in bells for end in (bell.listening, bell.ringing))]

    def reaches(self, ranks: Sequence[int]) -> bool:
        return all(rank in self.step_bells for rank in ranks)

    def write(self, region: int, offset: int, content: bytes | memoryview) -> None:
        rest = memoryview(content)
        while rest:
            count = os.pwrite(self.memory, rest, region * REGION_BYTES + offset)
            rest, offset = rest[count:], offset + count

    def read(self, region: int, offset: int, size: int) -> bytearray:
        rest = memoryview(content := bytearray(size))
        while rest:
            count = os.preadv(self.memory, [rest], region * REGION_BYTES + offset)
            assert count, "nothing was written there"
            rest, offset = rest[count:], offset + count
        return content


class Chute:
    """Carries steps to a rank from the one before it, with a region for each that can be in flight."""

    def __init__(self, board: Board, receiver: int, regions: range) -> None:
        self._board, self._bell = board, board.step_bells[receiver]
        self._regions, self._count = regions, 0

    def send_multipart(self, frames: Sequence[bytes | memoryview]) -> None:
        region, offset = self._next_region(), 0
        for frame in (*frames, b""):
            self._board.write(region, offset, len(frame).to_bytes(8, "little"))
            self._board.write(region, offset + 8, frame)
            offset += 8 + len(frame)
        self._bell.ring()

    def recv_multipart(self) -> list[bytearray]:
        self._bell.wait()
        region, offset, frames = self._next_region(), 0, []
        while size := int.from_bytes(self._board.read(region, offset, 8), "little"):
            frames.append(self._board.read(region, offset + 8, size))
            offset += 8 + size
        return frames

    def _next_region(self) -> int:
        self._count += 1
        return self._regions[self._count % len(self._regions)]
