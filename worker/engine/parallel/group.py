"""The collectives among the tensor-parallel ranks of one stage."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
import zmq
from torch import Tensor

from worker.engine.parallel.frames import from_frame, to_frame
from worker.engine.report import PeerLostError
from worker.spec.sharding import share

# Gloo needs over a millisecond for any message, but moves large ones with fewer copies.
LARGEST_ZEROMQ_BYTES = 256 * 1024


class TensorGroup:
    """A stage of one rank, which has nobody to talk to."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, the same to the bit on each. May reuse `x`."""
        return x

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        """On the first rank, every rank's `share` of `width` columns, joined. Elsewhere, of no use."""
        return x


class NcclGroup(TensorGroup):
    """Ranks with a GPU each."""

    def all_reduce(self, x: Tensor) -> Tensor:
        with _peers_alive():
            dist.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor, width: int) -> Tensor:
        widths = [len(share(width, dist.get_world_size(), rank)) for rank in range(dist.get_world_size())]
        parts = [x.new_empty(len(x), max(widths)) for _ in widths]
        with _peers_alive():
            dist.all_gather(parts, F.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :own] for part, own in zip(parts, widths, strict=True)], dim=1)


class HostGroup(TensorGroup):
    """Ranks on CPUs, or sharing a GPU. Small tensors go to the first rank over ZeroMQ, large ones by Gloo."""

    def __init__(self, index: int, size: int, socket: zmq.Socket[bytes]) -> None:
        """`socket` is a ROUTER on the first rank, and on the others a DEALER named by `identity`."""
        self._index = index
        self._size = size
        self._socket = socket

    @staticmethod
    def identity(index: int) -> bytes:
        return str(index).encode()

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.nbytes > LARGEST_ZEROMQ_BYTES:
            total = x.to("cpu", torch.float32)
            with _peers_alive():
                dist.all_reduce(total)
            return total.to(x)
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

    def _collect(self) -> list[bytes]:
        frames = {}
        for _ in range(1, self._size):
            sender, frame = self._socket.recv_multipart()
            frames[sender] = frame
        return [frames[self.identity(index)] for index in range(1, self._size)]

    def _answer(self, frame: bytes | memoryview) -> None:
        for index in range(1, self._size):
            self._socket.send_multipart([self.identity(index), frame])


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"lost another rank of its stage: {error}") from error
