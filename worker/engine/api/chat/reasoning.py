"""The thoughts that some models write before their answer."""

from dataclasses import dataclass

from worker.engine.api.chat.scanner import Parse, Scanner


@dataclass(frozen=True)
class Thoughts:
    opener: str
    closer: str

    def are_open_after(self, prompt: str) -> bool:
        """Some templates write the opener themselves."""
        return prompt.rstrip().endswith(self.opener)

    def parse(self, scanner: Scanner, are_open: bool) -> Parse[None]:
        scanner.is_reasoning = are_open
        if (yield from scanner.take(self.opener)) or are_open:
            scanner.is_reasoning = True
            yield from scanner.skip_space()
            yield from scanner.emit_until("reasoning", [self.closer])
            yield from scanner.take(self.closer)
            scanner.is_reasoning = False
            yield from scanner.skip_space()


KNOWN_THOUGHTS = (
    Thoughts("<think>", "</think>"),
    Thoughts("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)


def thoughts_of(template: str) -> Thoughts | None:
    return next((each for each in KNOWN_THOUGHTS if each.opener in template or each.closer in template), None)
