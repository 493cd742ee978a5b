import itertools
import random
from collections import Counter, deque

import pytest

from worker.engine.config import EngineConfig
from worker.engine.messages import PAGE_TOKENS, Loaded, Sampled, Token
from worker.engine.scheduler.pages import PagePool
from worker.engine.scheduler.request import Request
from worker.engine.scheduler.scheduler import Limits, Scheduler
from worker.engine.sizing import size_pool, step_limits
from worker.errors import InputError


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


class Rig:
    """A scheduler over ranks that sample from what the pages really hold.

    Like a key or a value, a slot depends on every token before it, so a page that is shared wrongly or lost
    changes the answer.
    """

    def __init__(self, pages=100, max_requests=8, step_tokens=64, beside_streams=64, depth=1, spare=10**6):
        self.scheduler = Scheduler(
            PagePool(pages, spare), Limits(max_requests, step_tokens, beside_streams, depth)
        )
        self.in_flight, self.slots = deque(), {}

    def add(self, prompt, max_tokens=1, **fields):
        self.scheduler.add(request := Request(list(prompt), max_tokens, **fields))
        return request

    def advance(self):
        """Returns the step that has run, if any."""
        while step := self.scheduler.next_step():
            self.in_flight.append(step)
        self.check()
        if not self.in_flight:
            return None
        step = self.in_flight.popleft()
        self.scheduler.complete(Sampled(step_id=step.id, tokens=[self.run(chunk) for chunk in step.chunks]))
        return step

    def finish(self):
        return list(iter(self.advance, None))

    def run(self, chunk):
        places = [
            (chunk.pages[at // PAGE_TOKENS], at % PAGE_TOKENS)
            for at in range(chunk.start + len(chunk.tokens))
        ]
        seen = ()
        for place in places[: chunk.start]:
            assert self.slots[place][:-1] == seen
            seen = self.slots[place]
        for place, token in zip(places[chunk.start :], chunk.tokens, strict=True):
            seen = self.slots[place] = (*seen, token)
        return [Token(id=next_token(seen))] * chunk.num_logits

    def check(self):
        scheduler, limits = self.scheduler, self.scheduler.limits
        held = Counter(page for request in scheduler.running for page in request.pages)
        assert len(held) == scheduler.pool.num_pages - scheduler.pool.num_free
        assert all(0 <= page < scheduler.pool.num_pages for page in held)
        assert not any(request.pages for request in scheduler.waiting)
        filled = set()
        for request in scheduler.running:
            assert all(held[page] == 1 for page in request.pages[request.num_scheduled // PAGE_TOKENS :])
            filled |= {
                (request.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(request.num_scheduled)
            }
        assert scheduler.used_tokens == len(filled)
        assert len(self.in_flight) <= limits.steps_in_flight and len(scheduler.running) <= limits.max_requests
        assert all(sum(sizes(step)) <= limits.step_tokens for step in self.in_flight)


def sizes(step):
    return [len(chunk.tokens) for chunk in step.chunks]


def random_rig(draw):
    return Rig(*(draw.randint(*span) for span in ((7, 16), (1, 6), (1, 50), (1, 30), (1, 4), (0, 16))))


def random_prompt(draw, earlier):
    """Often the start of an earlier conversation, or that with one token changed."""
    prompt = draw.choice(earlier).tokens[: draw.randint(1, 60)] if earlier and draw.random() < 0.7 else []
    if prompt and draw.random() < 0.3:
        prompt[draw.randrange(len(prompt))] += 1
    return prompt + [draw.randrange(2) for _ in range(draw.randint(not prompt, 12))]


def test_under_random_arrivals_and_cancellations_answers_are_right_and_no_page_leaks():
    reused = preemptions = 0
    for seed in range(250):
        draw = random.Random(seed)
        rig, requests = random_rig(draw), []
        for _ in range(25):
            if draw.random() < 0.6:
                requests.append(rig.add(random_prompt(draw, requests), draw.randint(1, 40)))
            elif requests and draw.random() < 0.4:
                rig.scheduler.cancel(draw.choice(requests[-4:]))
            for _ in range(draw.choice([0, 0, 1, 9])):
                rig.advance()
        rig.finish()
        assert (rig.scheduler.pool.num_free, rig.scheduler.used_tokens) == (rig.scheduler.pool.num_pages, 0)
        for request in requests:
            assert request.finish_reason == "cancelled" or request.num_generated == request.max_tokens, seed
            assert request.num_reused < len(request.prompt)
            for at in range(len(request.prompt), len(request.tokens)):
                assert request.tokens[at] == next_token(request.tokens[:at]), seed
        reused += rig.scheduler.totals.reused_tokens
        preemptions += rig.scheduler.totals.preemptions
    assert reused > 5000 and preemptions > 25


@pytest.mark.parametrize("seed", range(4))
def test_no_request_starves_however_many_keep_coming(seed):
    draw = random.Random(seed)
    for _ in range(15):
        rig, fresh = random_rig(draw), itertools.count()
        ahead = [rig.add([next(fresh)], 9) for _ in range(3)]
        large = rig.add(range(-70, 0), 40)
        # At one token a step, with each preemption costing all the work before it.
        for _ in range(2 * (110 + 10 * len(ahead)) * rig.scheduler.limits.steps_in_flight):
            while len(rig.scheduler.waiting) < 3:
                rig.add([next(fresh), 0], draw.randint(1, 30))
            rig.advance()
            if large.finish_reason:
                break
        assert large.finish_reason == "length"


def test_a_long_prompt_goes_in_small_chunks_beside_streams_and_whole_steps_alone():
    rig = Rig(step_tokens=32, beside_streams=8)
    rig.add([1, 2], 3)
    rig.advance()
    rig.add(range(80))
    assert list(map(sizes, rig.finish())) == [[1, 8], [1, 8], [32], [32]]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(step_tokens=16)
    long, short = rig.add(range(500)), rig.add([7, 7, 7])
    rig.advance(), rig.advance()
    assert (short.finish_reason, long.finish_reason) == ("length", None)


def test_streams_are_spread_over_the_steps_in_flight():
    rig = Rig(depth=3, max_requests=9)
    for token in range(9):
        rig.add([token], 20)
    assert {len(step.chunks) for step in rig.finish()[1:]} == {3}


def test_beside_streams_a_pipeline_takes_a_prompt_at_a_steady_rate():
    rig = Rig(depth=2)
    rig.add([1], 40)
    rig.advance()
    rig.add(range(48))
    sizes = [len(chunk.tokens) for step in rig.finish() for chunk in step.chunks]
    assert [size for size in sizes if size > 1] == [8] * 6


def test_the_next_turn_reuses_the_prompt_and_the_answer():
    rig = Rig()
    first = rig.add(range(40), 30)
    rig.finish()
    second, salted = rig.add([*first.tokens, 5]), rig.add([*first.tokens, 5], salt="other")
    rig.finish()
    assert (first.num_reused, second.num_reused, salted.num_reused) == (0, 64, 0)


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(step_tokens=50)
    requests = [rig.add(range(200), 2) for _ in range(4)]
    rig.finish()
    assert [request.num_reused for request in requests] == [0, 192, 192, 192]
    assert rig.scheduler.totals.prefill_tokens == 200 + 3 * 8


def test_the_prefix_used_longest_ago_is_forgotten_first_and_from_its_end():
    rig, found = Rig(pages=7), []
    for start in (0, 100, 0, 200, 0, 100):
        request = rig.add(range(start, start + 33))
        rig.finish()
        found.append(request.num_reused)
    assert found == [0, 0, 32, 0, 32, 32]
    rig.add(range(300, 333)), rig.finish()
    rig.add(range(400, 417)), rig.finish()
    request = rig.add(range(33))
    rig.finish()
    assert request.num_reused == 16


def test_old_prefixes_touch_no_more_than_the_spare_pages():
    rig = Rig(pages=100, spare=6)
    for start in range(20):
        rig.add(range(start, start + 40)), rig.finish()
    assert max(page for page, _ in rig.slots) == 5


def test_several_tokens_in_a_step_stop_at_the_end_token():
    rig, tokens = Rig(), [Token(id=each) for each in (5, 9, 7)]
    request = rig.add([1], 10, end_tokens=frozenset({9}))
    step = rig.scheduler.next_step()
    assert rig.scheduler.complete(Sampled(step_id=step.id, tokens=[tokens])) == [(request, tokens[:2])]
    assert (request.finish_reason, rig.scheduler.pool.num_free) == ("stop", 100)


def loaded(*processors, pages=1000):
    return [
        Loaded(
            rank=rank, affordable_pages=pages + rank, spare_pages=9, processor=each, is_on_gpu="cuda" in each
        )
        for rank, each in enumerate(processors)
    ]


@pytest.mark.parametrize(
    ("tp", "processors", "steps", "beside_streams"),
    [(1, "aa", 1, 128), (1, "ab", 2, 128), (1, "aabb", 2, 128), (2, [f"cuda {n}" for n in range(4)], 2, 512)],
)
def test_as_many_steps_are_in_flight_as_stages_can_work_at_once(tp, processors, steps, beside_streams):
    limits = step_limits(EngineConfig(model=".", tp=tp), loaded(*processors))
    assert (limits.steps_in_flight, limits.prompt_tokens_beside_streams) == (steps, beside_streams)


def test_the_pool_is_what_the_poorest_rank_affords_and_requests_can_use():
    config = EngineConfig(model=".", max_requests=4)
    assert size_pool(config, 1600, loaded("a", "b", pages=300)).num_pages == 300
    assert size_pool(config, 1600, loaded("a", "b")).num_pages == 400
    with pytest.raises(InputError, match="less than the context"):
        size_pool(EngineConfig(model=".", cache_tokens=100), 1600, loaded("a"))
