"""From messages to a prompt. What the model's own template cannot write is written for it."""

import inspect
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from worker.engine.api.chat.formats import FORMATS
from worker.engine.api.chat.formats.base import ToolFormat
from worker.engine.api.chat.json_calls import dumps
from worker.engine.api.chat.reasoning import thoughts_of
from worker.engine.api.errors import Json, RefusalError, bad_field
from worker.engine.api.schema.chat import ChatBody, ChatMessage, ToolCall
from worker.engine.api.tokenizing.tokenizer import Tokenizer

INSTRUCTION = """You can call these tools:
{tools}

To call one, answer in this form:
{example}
If no tool is needed, just answer."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tool_format: str = "auto") -> None:
        self._inner = tokenizer.inner
        self._reserved = {"messages", *inspect.signature(self._inner.apply_chat_template).parameters} - {
            "documents"
        }
        templates = self._inner.chat_template or ""
        source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        own = FORMATS.get(tool_format) or next(
            (each for each in FORMATS.values() if each.sign in source), None
        )
        self.thoughts = thoughts_of(source)
        self._knows_tools = own is not None and self._shows("sentinel", [_QUESTION])
        self._writes_calls = self._knows_tools and self._shows("Second", [_QUESTION, _TWO_CALLS])
        self._shows_results = self._knows_tools and self._shows("Result", [_QUESTION, _ONE_CALL, _RESULT])
        is_chosen = self._knows_tools or tool_format in FORMATS
        self.tool_format: ToolFormat = own if own and is_chosen else FORMATS["hermes"]

    def render(self, body: ChatBody) -> str:
        if not self._inner.chat_template:
            raise RefusalError("this model has no chat template; use /v1/completions or an instruct model")
        if reserved := self._reserved & body.chat_template_kwargs.keys():
            raise bad_field("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        messages = [self._message(message) for message in body.messages]
        tools = [_tool(tool.function.model_dump(exclude={"strict"})) for tool in body.tools if body.callable]
        if tools and not self._knows_tools:
            messages, tools = self._with_instruction(messages, tools), []
        effort = body.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        try:
            return self._apply(
                messages,
                tools,
                add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **variables | body.chat_template_kwargs,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise bad_field("messages", f"the model's chat template refused them: {error!s:.500}") from error

    def _message(self, message: ChatMessage) -> Json:
        role = "system" if message.role == "developer" else message.role
        fields = message.model_dump(include={"content", "name", "tool_call_id"}, exclude_none=True)
        if message.reasoning:
            fields |= {"reasoning": message.reasoning, "reasoning_content": message.reasoning}
        if role == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
        if message.tool_calls and self._writes_calls:
            fields["tool_calls"] = [
                _call(each.id, each.function.name, _arguments(each)) for each in message.tool_calls
            ]
        elif message.tool_calls:
            calls = self.tool_format.write(
                [(each.function.name, _arguments(each)) for each in message.tool_calls]
            )
            fields["content"] = f"{message.content}\n{calls}" if message.content else calls
        return {"role": role, **fields}

    def _with_instruction(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instruction = INSTRUCTION.format(
            tools="\n".join(dumps(tool["function"]) for tool in tools),
            example=self.tool_format.write([("tool name", {"argument": "value"})]),
        )
        if messages[0]["role"] == "system":
            instruction, messages = f"{messages[0]['content']}\n\n{instruction}", messages[1:]
        return [{"role": "system", "content": instruction}, *messages]

    def _shows(self, word: str, messages: list[Json]) -> bool:
        with suppress(Exception):
            return word in self._apply(messages, [_SENTINEL_TOOL])
        return False

    def _apply(self, messages: list[Json], tools: list[Json], **settings: Any) -> str:
        return str(self._inner.apply_chat_template(messages, tools or None, tokenize=False, **settings))


def _tool(function: Json) -> Json:
    parameters = function["parameters"] or {"type": "object", "properties": {}}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(call: ToolCall) -> Any:
    """Templates take an object. Arguments that were cut off stay text, so that the conversation can go on."""
    if isinstance(arguments := call.function.arguments, str):
        with suppress(ValueError):
            return from_json(arguments or "{}")
    return arguments


_SENTINEL_TOOL = _tool({"name": "sentinel", "description": "A tool.", "parameters": {}})
_QUESTION = {"role": "user", "content": "Which?"}
_TWO_CALLS: Json = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        _call("call00001", "sentinel", {"a": "First"}),
        _call("call00002", "sentinel", {"a": "Second"}),
    ],
}
_ONE_CALL = _TWO_CALLS | {"tool_calls": _TWO_CALLS["tool_calls"][:1]}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "Result"}
