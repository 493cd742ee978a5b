from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from worker.engine.messages import PAGE_TOKENS, Sampled
from worker.engine.scheduler.request import Request
from worker.engine.scheduler.scheduler import Scheduler


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


class Stage:
    """Samples from what the pages really hold, so a page that is shared or lost changes the answer."""

    def __init__(self):
        self.slots = {}

    def run(self, step):
        for chunk in step.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.slots[chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        answers = []
        for chunk in step.chunks:
            length = chunk.start + len(chunk.tokens)
            seen = [self.slots[chunk.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(length)]
            answers.append([next_token(seen)] * chunk.num_logits)
        return Sampled(step_id=step.id, tokens=answers)


arrivals = st.tuples(st.just("add"), st.integers(1, 40), st.integers(1, 40))
events = st.lists(
    arrivals | st.tuples(st.sampled_from(["step", "step", "cancel"]), st.integers(0, 12)), max_size=40
)


@settings(max_examples=300)
@given(events, st.integers(5, 12), st.integers(1, 6), st.integers(1, 50), st.integers(1, 4))
def test_every_request_gets_its_own_answer_and_no_page_leaks(events, pages, max_requests, step_tokens, depth):
    scheduler, stage, in_flight, requests = (
        Scheduler(pages, max_requests, step_tokens, depth),
        Stage(),
        deque(),
        [],
    )

    def advance():
        while step := scheduler.next_step():
            assert sum(len(chunk.tokens) for chunk in step.chunks) <= step_tokens
            in_flight.append(step)
        held = [page for request in scheduler.running for page in request.pages]
        assert len(set(held)) == len(held) == pages - scheduler.pool.num_free
        assert len(in_flight) <= depth and len(scheduler.running) <= max_requests
        return in_flight and [scheduler.complete(stage.run(in_flight.popleft()))]

    for kind, number, *rest in events:
        if kind == "add":
            requests.append(Request([len(requests) * 100 + at for at in range(number)], rest[0]))
            scheduler.add(requests[-1])
        elif kind == "cancel" and requests:
            scheduler.cancel(requests[number % len(requests)])
        else:
            for _ in range(number):
                advance()
    while advance():
        pass

    assert (scheduler.pool.num_free, scheduler.cached_tokens) == (pages, 0)
    for request in requests:
        assert request.finish_reason == "cancelled" or request.num_generated == request.max_tokens
        for at in range(len(request.prompt), len(request.tokens)):
            assert request.tokens[at] == next_token(request.tokens[:at])


def test_a_new_prompt_joins_the_running_batch_without_stalling_it():
    scheduler, stage = Scheduler(100, 4, step_tokens=8, max_in_flight=1), Stage()
    scheduler.add(Request([1, 2], 50))
    scheduler.complete(stage.run(scheduler.next_step()))
    scheduler.add(Request(list(range(30)), 5))
    assert [(len(chunk.tokens), chunk.num_logits) for chunk in scheduler.next_step().chunks] == [
        (1, 1),
        (7, 0),
    ]


def test_several_tokens_in_a_step_stop_at_the_end_token():
    scheduler = Scheduler(4, 1, 8, 1)
    scheduler.add(request := Request([1], 10, end_tokens=frozenset({9})))
    assert scheduler.complete(Sampled(step_id=scheduler.next_step().id, tokens=[[5, 9, 7]])) == [
        (request, [5, 9])
    ]
    assert (request.finish_reason, scheduler.pool.num_free) == ("stop", 4)
