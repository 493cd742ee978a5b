"""The collectives among the tensor-parallel ranks of one stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle

import torch
import torch.distributed as dist
import torch.nn.functional as F
import zmq
from torch import Tensor

from worker.engine.parallel.board import Board
from worker.engine.parallel.frames import from_frame, to_frame
from worker.engine.report import PeerLostError
from worker.spec.sharding import share

# Gloo needs over a millisecond for any message, but moves large ones with fewer copies.
LARGEST_ZEROMQ_BYTES = 256 * 1024
# Waking a thread takes longer than most waits for a rank that has cores of its own.
SPIN_S = 0.002


class TensorGroup:
    """A stage of one rank, which has nobody to talk to."""

    @property
    def is_capturable(self) -> bool:
        """Whether its exchanges stay on the device."""
        return type(self) in (TensorGroup, NcclGroup)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, the same to the bit on each. May reuse `x`."""
        return x

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        """On the first rank, every rank's `share` of `width` columns, joined. Elsewhere, of no use."""
        return x

    def swap(self, parts: Tensor) -> Tensor:
        """In each run of `len(parts)` ranks, every one hands every one a part. Returns those received."""
        return parts


class NcclGroup(TensorGroup):
    """Ranks with a GPU each."""

    def all_reduce(self, x: Tensor) -> Tensor:
        with _peers_alive():
            dist.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        return _joined(x, width, dist.get_world_size(), _all_gather)

    def swap(self, parts: Tensor) -> Tensor:
        return _all_to_all(parts)


class BoardGroup(TensorGroup):
    """Ranks of one node, on CPUs or sharing a GPU. Each posts its part, and reads them all."""

    def __init__(self, board: Board, ranks: range, rank: int, may_spin: bool) -> None:
        self._index, self._size = ranks.index(rank), len(ranks)
        self._bell = board.for_parts[rank].bell
        self._others = [board.for_parts[other].bell for other in ranks if other != rank]
        self._regions = cycle(board.for_parts[ranks[0]].regions)
        self._spin_s = SPIN_S if may_spin else 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._everyones(x).sum(0)

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        return _joined(x, width, self._size, self._everyones) if len(x) else x

    def swap(self, parts: Tensor) -> Tensor:
        run, own = divmod(self._index, len(parts))
        return self._everyones(parts)[run * len(parts) : (run + 1) * len(parts), own]

    def _everyones(self, x: Tensor) -> Tensor:
        region = next(self._regions)
        region.write(self._index * x.nbytes, to_frame(x))
        for bell in self._others:
            bell.ring()
        self._bell.wait(len(self._others), self._spin_s)
        parts = region.read(0, self._size * x.nbytes)
        return from_frame(parts, x.dtype, (self._size, *x.shape)).to(x.device)


class HostGroup(TensorGroup):
    """Such ranks on several nodes. Small tensors go to the first rank over ZeroMQ, large ones by Gloo."""

    def __init__(self, index: int, size: int, socket: zmq.Socket[bytes]) -> None:
        """`socket` is a ROUTER on the first rank, and on the others a DEALER named by `identity`."""
        self._index = index
        self._size = size
        self._socket = socket
        self._has_heard = False

    @staticmethod
    def identity(index: int) -> bytes:
        return str(index).encode()

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.nbytes > LARGEST_ZEROMQ_BYTES:
            total = x.to("cpu", torch.float32)
            with _peers_alive():
                dist.all_reduce(total)
            return total.to(x)
        if self._size == 2:
            return x + from_frame(self._trade(to_frame(x)), x.dtype, x.shape).to(x.device)
        if self._index > 0:
            self._socket.send(to_frame(x))
            return from_frame(self._socket.recv(), x.dtype, x.shape).to(x.device)
        parts = [x.cpu(), *(from_frame(frame, x.dtype, x.shape) for frame in self._collect())]
        total = torch.stack(parts).sum(0)
        self._answer(to_frame(total))
        return total.to(x.device)

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        if not len(x):
            return x
        if self._index > 0:
            self._socket.send(to_frame(x))
            self._socket.recv()
            return x
        others = [from_frame(frame, x.dtype, (len(x), -1)).to(x.device) for frame in self._collect()]
        # Answered too, or a quick rank's next message could be taken for a slow rank's part of this one.
        self._answer(b"")
        return torch.cat([x, *others], dim=1)

    def swap(self, parts: Tensor) -> Tensor:
        if parts.nbytes > LARGEST_ZEROMQ_BYTES:
            return _all_to_all(parts.to("cpu", torch.float32)).to(parts)
        if self._index > 0:
            self._socket.send(to_frame(parts))
            return from_frame(self._socket.recv(), parts.dtype, parts.shape).to(parts.device)
        sent = torch.stack(
            [parts.cpu(), *(from_frame(frame, parts.dtype, parts.shape) for frame in self._collect())]
        )
        received = torch.unflatten(sent, 0, (-1, len(parts))).transpose(1, 2).flatten(0, 1)
        for index in range(1, self._size):
            self._socket.send_multipart([self.identity(index), to_frame(received[index])])
        return received[0].to(parts.device)

    def _trade(self, own: memoryview) -> bytes:
        """Two ranks send at once, so a sum waits for one trip and not for two."""
        if self._index > 0:
            self._socket.send(own)
            return self._socket.recv()
        # A ROUTER drops what it sends to a rank that has yet to connect.
        if self._has_heard:
            self._answer(own)
        [theirs] = self._collect()
        if not self._has_heard:
            self._answer(own)
            self._has_heard = True
        return theirs

    def _collect(self) -> list[bytes]:
        frames = {}
        for _ in range(1, self._size):
            sender, frame = self._socket.recv_multipart()
            frames[sender] = frame
        return [frames[self.identity(index)] for index in range(1, self._size)]

    def _answer(self, frame: bytes | memoryview) -> None:
        for index in range(1, self._size):
            self._socket.send_multipart([self.identity(index), frame])


def _joined(x: Tensor, width: int, size: int, gather: Callable[[Tensor], Tensor]) -> Tensor:
    """Through a gather of parts that must be equally wide."""
    widths = [len(share(width, size, rank)) for rank in range(size)]
    parts = gather(F.pad(x, (0, max(widths) - x.shape[1])))
    return torch.cat([part[:, :own] for part, own in zip(parts, widths, strict=True)], dim=1)


def _all_gather(x: Tensor) -> Tensor:
    parts = x.new_empty(dist.get_world_size(), *x.shape)
    with _peers_alive():
        dist.all_gather(list(parts), x)
    return parts


def _all_to_all(parts: Tensor) -> Tensor:
    """Among all ranks, with nothing for those of other runs, which spares a process group for each run."""
    run = dist.get_rank() // len(parts)
    counts = [int(rank // len(parts) == run) for rank in range(dist.get_world_size())]
    received = parts.new_empty(parts.shape)
    with _peers_alive():
        dist.all_to_all_single(received, parts.contiguous(), counts, counts)
    return received


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"lost another rank of its stage: {error}") from error
