"""Typed messages as msgpack. Nothing on a socket is ever a pickle."""

from typing import Generic, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict

from worker.errors import SparkError

MAX_MESSAGE_BYTES = 16 * 2**20


class Message(BaseModel):
    """Unknown fields are ignored, so adding one with a default breaks no older peer."""

    model_config = ConfigDict(frozen=True, defer_build=True)


M = TypeVar("M", bound=Message)


class Codec(Generic[M]):
    """Encodes the given kinds of message, each tagged with its class's name."""

    def __init__(self, *kinds: type[M]) -> None:
        self._kinds = {kind.__name__: kind for kind in kinds}

    def encode(self, message: M) -> bytes:
        # A name that the kernel has cut in the middle of a character is no valid text.
        data: bytes = msgpack.packb([type(message).__name__, message.model_dump()], unicode_errors="replace")
        return data

    def decode(self, data: bytes) -> M:
        try:
            kind, fields = msgpack.unpackb(data)
            return self._kinds[kind].model_validate(fields)
        except (ValueError, TypeError, KeyError) as error:
            raise SparkError(f"unreadable message: {type(error).__name__}: {error!s:.500}") from error
