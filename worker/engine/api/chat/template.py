"""From messages to a prompt. What the model's own template cannot write is written for it."""

import inspect
from contextlib import suppress
from typing import Any

from worker.engine.api.chat.encoders import encoder_of
from worker.engine.api.chat.formats import FORMATS
from worker.engine.api.chat.formats.base import ChatFormat
from worker.engine.api.chat.history import calls_of, declared, in_call_order, offered, wants_thoughts
from worker.engine.api.chat.json_calls import dumps
from worker.engine.api.chat.reasoning import thoughts_of
from worker.engine.api.errors import Json, RefusalError, bad_field
from worker.engine.api.schema.chat import ChatBody, ChatMessage, Function
from worker.engine.api.tokenizing.tokenizer import Control, Prompt, Tokenizer
from worker.engine.config import EngineConfig
from worker.errors import InputError

INSTRUCTION = """You can call these tools:
{tools}

To call one, answer in this form:
{example}
If no tool is needed, just answer."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, model_type: str, config: EngineConfig) -> None:
        tool_format = config.tool_format
        if tool_format != "auto" and tool_format not in FORMATS:
            raise InputError(f"--tool-format is {tool_format!r}, but should be auto, {', '.join(FORMATS)}")
        self._inner = tokenizer.inner
        self._reserved = {"messages", *inspect.signature(self._inner.apply_chat_template).parameters} - {
            "documents"
        }
        templates = self._inner.chat_template or ""
        source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        family = model_type if tool_format == "auto" else tool_format
        self._encoder = (
            None if source else encoder_of(family, config.model, tokenizer, config.trust_remote_code)
        )
        chosen = FORMATS.get(family if self._encoder else tool_format)
        own = chosen or next((each for each in FORMATS.values() if each.is_in(source)), None)
        self.format: ChatFormat = own or FORMATS["hermes"]
        self._knows_tools = own is not None and self._shows("sentinel", [_QUESTION], [_SENTINEL_TOOL])
        is_native = bool(own and (self._knows_tools or own.is_declared_by_user))
        if not (chosen or is_native):
            self.format = FORMATS["hermes"]
        self.thoughts = thoughts_of(source) if source else self.format.thoughts
        tools, asking = ([_SENTINEL_TOOL], _ONE_CALL) if self._knows_tools else ([], _WRITTEN_CALL)
        self._writes_calls = self._knows_tools and self._shows("Second", [_QUESTION, _TWO_CALLS], tools)
        self._shows_results = is_native and self._shows("Result", [_QUESTION, asking, _RESULT], tools)

    def render(self, body: ChatBody) -> Prompt:
        if self._encoder:
            return self._encoder(body)
        if not self._inner.chat_template:
            raise RefusalError("this model has no chat template; use /v1/completions or an instruct model")
        if reserved := self._reserved & body.chat_template_kwargs.keys():
            raise bad_field("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        messages, tools = [self._message(each) for each in in_call_order(body.messages)], offered(body)
        if tools and not self._knows_tools:
            messages, tools = self._with_instruction(messages, tools), []
        variables = self.format.variables(body)
        if (thinks := wants_thoughts(body)) is not None:
            variables |= {"enable_thinking": thinks, "thinking": thinks}  # Templates know one or the other.
        try:
            text = self._apply(
                self.format.with_schema(messages, body.response_format),
                tools,
                add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **variables | body.chat_template_kwargs,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise bad_field("messages", f"the model's chat template refused them: {error!s:.500}") from error
        return [Control(text)]

    def _message(self, message: ChatMessage) -> Json:
        role = "system" if message.role == "developer" else message.role
        fields = message.model_dump(include={"content", "name", "tool_call_id"}, exclude_none=True)
        if message.reasoning:
            fields |= {"reasoning": message.reasoning, "reasoning_content": message.reasoning}
        if role == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
        if (calls := calls_of(message)) and self._writes_calls:
            fields["tool_calls"] = [
                _call(each.id, *call) for each, call in zip(message.tool_calls, calls, strict=True)
            ]
        elif calls:
            written = self.format.write(calls)
            fields["content"] = f"{message.content}\n{written}" if message.content else written
        return {"role": role, **fields}

    def _with_instruction(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        instruction = INSTRUCTION.format(
            tools="\n".join(dumps(tool["function"]) for tool in tools),
            example=self.format.write([("tool name", {"argument": "value"})]),
        )
        if messages[0]["role"] == "system":
            instruction, messages = f"{messages[0]['content']}\n\n{instruction}", messages[1:]
        return [{"role": "system", "content": instruction}, *messages]

    def _shows(self, word: str, messages: list[Json], tools: list[Json]) -> bool:
        with suppress(Exception):
            return word in self._apply(messages, tools)
        return False

    def _apply(self, messages: list[Json], tools: list[Json], **settings: Any) -> str:
        messages = self.format.arranged(messages)
        return str(self._inner.apply_chat_template(messages, tools or None, tokenize=False, **settings))


def _call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


_SENTINEL_TOOL = declared(Function(name="sentinel", description="A tool."))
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
_WRITTEN_CALL = {"role": "assistant", "content": "A call."}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "sentinel", "content": "Result"}
