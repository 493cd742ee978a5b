"""A sharded model in one process: the ranks of a stage are threads, and the real scheduler feeds them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
import zmq

from worker.engine.batch import Batch
from worker.engine.config import EngineConfig
from worker.engine.kernels import fastest_kernels
from worker.engine.layers.context import Device, LayerContext
from worker.engine.messages import Loaded, Sampled, Token
from worker.engine.models import FAMILIES
from worker.engine.parallel.group import HostGroup, TensorGroup
from worker.engine.scheduler.request import Request
from worker.engine.scheduler.scheduler import Limits, Scheduler
from worker.engine.sizing import size_cache
from worker.engine.weights.opening import open_checkpoint
from worker.spec.layout import Parallel
from worker.spec.model import read_shape
from worker.spec.sharding import shard_of

CPU = torch.device("cpu")


@torch.inference_mode()
def load(path, dtype=torch.bfloat16, rank=0, group=None, options=None, quantization="auto", **split):
    shape = read_shape(path)
    settings = {"device": Device(CPU, fastest_kernels(CPU, dtype)), "dtype": dtype, **(options or {})}
    shard = shard_of(shape, Parallel(**split), rank)
    context = LayerContext(
        shape, shard, open_checkpoint(path, shape, quantization), group or TensorGroup(), **settings
    )
    return FAMILIES[shape.model_type](context), context


class Ranks:
    def __init__(self, columns, threads):
        self._columns, self._threads = columns, threads
        self.contexts = [context for column in columns for _, context in column]

    def restart(self, step_tokens=40, context=512, max_requests=4):
        """Fresh caches, full of NaN, so that reading what was never written shows."""
        config = EngineConfig(model=".", step_tokens=step_tokens, max_requests=max_requests)
        room = {"room_bytes": 2**40, "spare_bytes": 2**40, "processor": "", "is_on_gpu": False}
        loaded = [
            Loaded(rank=0, page_bytes=list(each.caches.page_bytes.items()), **room) for each in self.contexts
        ]
        cache = size_cache(config, context, loaded)
        self._num_pages = {pool.track: pool.num_pages for pool in (cache.main, *cache.trailing)}
        for each in self.contexts:
            for pages in each.caches.allocate(self._num_pages, CPU):
                pages.view(torch.uint8).fill_(255)
        self.scheduler = Scheduler(cache, Limits(max_requests, step_tokens, step_tokens, 1))

    def forward(self, chunks):
        @torch.inference_mode()
        def through_the_stages(column):
            tensors = {}
            for model, _ in column:
                tensors = model.forward(Batch(chunks, list(self._num_pages), CPU), tensors)
            return tensors["logits"].float()

        first, *_ = self._threads.map(through_the_stages, self._columns)
        return first

    def logits(self, tokens, decoded=3, step_tokens=19):
        """At every position: of a prompt in chunks, and then of the last tokens one by one."""
        self.restart(step_tokens=step_tokens)
        self.scheduler.add(request := Request(tokens[:-decoded], decoded + 1))
        rows = []
        while step := self.scheduler.next_step():
            [chunk] = step.chunks
            rows.append(self.forward([chunk.model_copy(update={"num_logits": len(chunk.tokens)})]))
            following = [Token(id=[*tokens, 0][len(request.tokens)])] * chunk.num_logits
            self.scheduler.complete(Sampled(step_id=step.id, tokens=[following]))
        return torch.cat(rows)

    def add(self, prompts, count):
        requests = [Request(list(prompt), count) for prompt in prompts]
        for request in requests:
            self.scheduler.add(request)
        return requests

    def advance(self):
        if step := self.scheduler.next_step():
            best = iter(self.forward(step.chunks).argmax(1).tolist())
            tokens = [[Token(id=next(best)) for _ in range(chunk.num_logits)] for chunk in step.chunks]
            self.scheduler.complete(Sampled(step_id=step.id, tokens=tokens))
        return step

    def finish(self, requests):
        while self.advance():
            pass
        return [request.tokens[len(request.prompt) :] for request in requests]

    def greedy(self, prompts, count):
        return self.finish(self.add(prompts, count))


@contextmanager
def ranks_of(path, dtype=torch.float32, options=None, **split):
    tp, pp = split.get("tp", 1), split.get("pp", 1)
    with zmq.Context() as sockets, ExitStack() as stack, ThreadPoolExecutor(tp) as threads:
        columns = []
        for index in range(tp):
            socket = stack.enter_context(sockets.socket(zmq.DEALER if index else zmq.ROUTER))
            socket.identity, socket.rcvtimeo, socket.linger = HostGroup.identity(index), 30_000, 0
            (socket.connect if index else socket.bind)("inproc://group")
            group = HostGroup(index, tp, socket) if tp > 1 else None
            columns.append(
                [load(path, dtype, stage * tp + index, group, options, **split) for stage in range(pp)]
            )
        ranks = Ranks(columns, threads)
        ranks.restart()
        yield ranks


def sharded_logits(path, tokens, dtype=torch.float32, **split):
    with ranks_of(path, dtype, **split) as ranks:
        return ranks.logits(tokens)
