"""Prompts for the families that publish Python in place of a chat template."""

from collections.abc import Callable

from worker.engine.api.chat.encoders import deepseek_v4, kimi_k3
from worker.engine.api.schema.chat import ChatBody
from worker.engine.api.tokenizing.tokenizer import Prompt

# By `model_type`, which is also the name of the family's format.
ENCODERS: dict[str, Callable[[ChatBody], Prompt]] = {
    "deepseek_v4": deepseek_v4.encode,
    "kimi_k3": kimi_k3.encode,
}
