"""Each family's answer through the official client, from a checkpoint that recites it."""

import json

import openai
import pytest

from tests.support.chats import HARMONY, QUESTION
from tests.support.engine import running_engine
from tests.support.models import TEMPLATE, save_reciting_llama

pytestmark = pytest.mark.full

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ARGUMENTS = '{"city": "Zurich"}'
# The settings, the template, what the prompt ends with, and the answer.
FAMILIES = {
    "granite": (
        {},
        "{{ tools | tojson }}{# <|tool_call|> <think></think> <response></response> #}" + TEMPLATE,
        "assistant:",
        "<think>Hm.</think><response>So.</response>"
        f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}]',
    ),
    "harmony": (
        {},
        HARMONY,
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
        + ARGUMENTS,
    ),
    "r1": (
        {},
        "{# <｜tool▁sep｜> ```json #}" + TEMPLATE + "<think>",
        "<think>",
        "Hm.</think>So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "v4": (
        {"tool_format": "deepseek_v4"},
        None,
        "<think>",
        'Hm.</think>So.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Zurich</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    "k3": (
        {"tool_format": "kimi_k3"},
        None,
        "sep|>",
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>So.<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="weather" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>Zurich'
        "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_thoughts_words_and_a_call_come_apart_whole_and_streamed(tmp_path, family):
    settings, template, cue, answer = FAMILIES[family]
    pieces = [answer[at : at + 23] for at in range(0, len(answer), 23)]
    model = save_reciting_llama(tmp_path, template, [[cue, *pieces]])
    request = {"model": "model", "messages": QUESTION, "tools": TOOLS, "temperature": 0, "max_tokens": 100}
    with running_engine(model, context=2000, threads=1, **settings) as url:
        completions = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions
        with completions.stream(**request) as stream:
            replies = [stream.get_final_completion(), completions.create(**request)]
    for choice in (reply.choices[0] for reply in replies):
        message, (call,) = choice.message, choice.message.tool_calls
        assert (message.reasoning, message.content, choice.finish_reason) == ("Hm.", "So.", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zurich"})
