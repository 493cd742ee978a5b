"""What the front and the ranks say to each other."""

from worker.wire import Codec, Message

PAGE_TOKENS = 16


class Joined(Message):
    """A rank's greeting to the front."""

    rank: int
    machine: str
    address: str
    inbox_port: int
    exchange_port: int
    store_port: int


class Roster(Message):
    ranks: list[Joined]


class Loaded(Message):
    rank: int
    affordable_pages: int


class Allocate(Message):
    num_pages: int


class Allocated(Message):
    """Awaited from all, or a step from the stage before could overtake a rank's `Allocate`."""


class Sampling(Message):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0


class Chunk(Message):
    """Consecutive tokens of one request, of which the last `num_logits` are sampled from."""

    tokens: list[int]
    start: int
    pages: list[int]
    num_logits: int
    sampling: Sampling = Sampling()


class TensorHeader(Message):
    name: str
    dtype: str
    shape: list[int]


class Step(Message):
    """A batch on its way through the stages. The frames after it hold the tensors of the stage before."""

    id: int
    chunks: list[Chunk]
    tensors: list[TensorHeader] = []


class Sampled(Message):
    """Zero or more new tokens for each chunk of a step."""

    step_id: int
    tokens: list[list[int]]


codec: Codec[Message] = Codec(Joined, Roster, Loaded, Allocate, Allocated, Step, Sampled)
