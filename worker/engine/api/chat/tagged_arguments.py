"""Arguments that each have a tag of their own, in which a string stands bare and all else is JSON."""

from typing import Any

from pydantic_core import from_json

from worker.engine.api.chat.json_calls import dumps, read_value
from worker.engine.api.chat.scanner import Parse, Scanner

_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object", list: "array"}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def bare(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def stream_argument(scanner: Scanner, key: str, is_string: bool, is_first: bool, closer: str) -> Parse[None]:
    """Reads a value and its closer, and emits it as a member of the JSON object of arguments."""
    scanner.emit("arguments", f"{'{' if is_first else ', '}{dumps(key)}: ")
    if not is_string:
        scanner.emit("arguments", (yield from _read_json(scanner, closer)))
    else:
        scanner.emit("arguments", '"')
        if (
            yield from scanner.pass_until([closer], lambda text: scanner.emit("arguments", dumps(text)[1:-1]))
        ):
            scanner.emit("arguments", '"')
    yield from scanner.take(closer)


def _read_json(scanner: Scanner, closer: str) -> Parse[str]:
    """What is not JSON after all is passed on as a string."""
    start = scanner.at
    if (yield from scanner.skip_space()) in ('"', "[", "{"):  # Its strings may hold the closer.
        text = yield from read_value(scanner)
        end = scanner.at
        if _is_json(text) and (yield from scanner.take(closer)):
            scanner.at = end
            return text
    scanner.at = start
    if (whole := (yield from scanner.read_until(closer))) is None:
        return ""
    return whole.strip() if _is_json(whole) else dumps(whole)


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True
