"""The KV cache's pages, as numbers. Every rank keeps its own layers' part of each page."""

from worker.engine.messages import PAGE_TOKENS


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


class PagePool:
    """Hands out used pages before fresh ones, so memory that is never needed is never touched."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._returned: list[int] = []
        self._first_fresh = 0

    @property
    def num_free(self) -> int:
        return len(self._returned) + self.num_pages - self._first_fresh

    def take(self, count: int) -> list[int]:
        assert count <= self.num_free
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        fresh = range(self._first_fresh, self._first_fresh + count - len(reused))
        self._first_fresh = fresh.stop
        return [*reused, *fresh]

    def give_back(self, pages: list[int]) -> None:
        self._returned.extend(reversed(pages))
