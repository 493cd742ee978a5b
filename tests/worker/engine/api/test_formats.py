"""Each family's way of writing calls: in the prompt, in the grammar, and as it is read back."""

import json
import random
import shutil

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from tests.support.models import TEMPLATE, TINY, byte_tokenizer
from worker.engine.api.chat.formats import FORMATS
from worker.engine.api.chat.formats.base import Offer
from worker.engine.api.chat.reasoning import KNOWN_THOUGHTS
from worker.engine.api.chat.scanner import Parser
from worker.engine.api.schema.chat import ChatBody
from worker.engine.api.service import Service
from worker.engine.config import EngineConfig
from worker.engine.messages import Token

F, G = '{"name": "f", "arguments": {"a": "}"}}', '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ["f", '{"a": "}"}'], ["g", "{}"]


def gathered(parts):
    texts, calls = {"reasoning": "", "content": ""}, []
    for part in parts:
        if part.kind == "call":
            calls.append([part.text, ""])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
        else:
            texts[part.kind] += part.text
    return texts["reasoning"], texts["content"], calls


def read(name, pieces, thoughts=KNOWN_THOUGHTS[0]):
    def parse(scanner):
        yield from thoughts.parse(scanner, are_open=False)
        yield from FORMATS[name].parse(scanner, Offer({"f", "g"}, many=True))

    parser = Parser(parse)
    return gathered([part for piece in (*pieces, None) for part in parser.add(piece or "", piece is None)])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (
            "hermes",
            f"So:\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "So:",
            [CALL_F, CALL_G],
        ),
        ("hermes", f"<tool_call>{F}", "", [CALL_F]),
        ("hermes", '<tool_call>{"arguments": {"a": "}"}, "name": "f"}</tool_call>', "", [CALL_F]),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": \"}\"}"}</tool_call>', "", [CALL_F]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call> Done.', "Done.", [CALL_G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": {}, "why": [1]}</tool_call>', "", [CALL_G]),
        ("hermes", "Use <tool_call> tags. <tool", None, []),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>\n{"name": "f', None, []),
        ("hermes", f"<tool_call>{F}}}\n</tool_call>", "", [CALL_F]),
        ("llama", '<|python_tag|>{"name": "h", "parameters": {}}', "", [["h", "{}"]]),
        ("llama", f"{F}; {G}", "", [CALL_F, CALL_G]),
        ("llama", f"Look.<|python_tag|>{F}\n{G}", "Look.", [CALL_F, CALL_G]),
        ("llama", '{"type": "function", "name": "g", "parameters": {}}', "", [CALL_G]),
        ("llama", '{"name": "Ada", "parameters": {}}', None, []),
        ("llama", f' {{"city": "Rome"}} and {F} ', None, []),
        ("granite", f"<|tool_call|>[{F}, {G}]", "", [CALL_F, CALL_G]),
        ("granite", f"<tool_call> [\n{F}\n]", "", [CALL_F]),
        ("granite", "[1, 2] <tool_call>[]", None, []),
    ],
)
def test_calls_are_found_and_what_only_looks_like_one_stays_text(name, text, content, calls):
    assert read(name, [text]) == read(name, text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"\n<think>\nMaybe <tool_call>{G}\n</think>\n\nNo.", f"Maybe <tool_call>{G}", "No."),
        ("<think>Cut </thi", "Cut </thi", ""),
        ("A <think> tag", "", "A <think> tag"),
        ("Here is my thought process:\nHm.\n\nHere is my response:\nYes.", "Hm.", "Yes."),
    ],
)
def test_thoughts_are_kept_apart(text, reasoning, content):
    assert read("hermes", text, KNOWN_THOUGHTS[text.startswith("Here")]) == (reasoning, content, [])


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", F, G]
FRAGMENTS += ['{"name": "f"', ', "arguments": ', *'{}[]",:;\\ \n<a']
texts = st.text('ab"\\{}é <>', max_size=6) | st.sampled_from(FRAGMENTS)
values = st.recursive(
    texts | st.integers() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=5,
)


@pytest.mark.parametrize("name", FORMATS)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_how_a_text_is_cut_changes_nothing(name, text):
    assert read(name, text) == read(name, [text])


@pytest.mark.parametrize("name", FORMATS)
@given(
    st.lists(
        st.tuples(st.sampled_from("fg"), st.dictionaries(texts, values, max_size=3)), min_size=1, max_size=3
    )
)
def test_written_calls_read_back(name, calls):
    reasoning, content, found = read(name, FORMATS[name].write(calls))
    assert (reasoning, content, [(tool, json.loads(arguments)) for tool, arguments in found]) == (
        "",
        "",
        calls,
    )


# Like Llama 3.1's, it refuses two calls in one message.
LLAMA = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start_header_id|>{{ m.role }}
{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception("one at a time") }}{% endif %}
{{- m.content }}{% endfor %}"""
QWEN = "{{ tools | tojson }} <think> <tool_call></tool_call>" + TEMPLATE
TOOLS = [
    {
        "function": {
            "name": "f",
            "parameters": {
                "properties": {"a": {"$ref": "#/$defs/A"}},
                "required": ["a"],
                "$defs": {"A": {"enum": [1, "é"]}},
            },
        }
    },
    {"function": {"name": 'g "/\\'}},
]
VALID = [("f", {"a": 1}), ("f", {"a": "é"}), ('g "/\\', {})]
QUESTION = [{"role": "user", "content": "Well?"}]


@pytest.fixture(scope="module")
def services(tmp_path_factory, smollm):
    def service(name, template=None, special=(), plain=(), source=None, **config):
        folder = tmp_path_factory.mktemp(name)
        if source:
            shutil.copytree(
                source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
            )
        else:
            tokenizer = byte_tokenizer(template)
            tokenizer.add_tokens(list(special), special_tokens=True)
            tokenizer.add_tokens(list(plain))
            tokenizer.save_pretrained(folder)
            config["vocab_size"] = len(tokenizer)
        LlamaConfig(**TINY | config).save_pretrained(folder)
        return Service(EngineConfig(model=folder))

    granite = snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["token*.json"])
    return {
        "qwen": service("qwen", QWEN, plain=["<think>", "</think>", "<tool_call>", "</tool_call>"]),
        "llama": service("llama", LLAMA, special=["<|python_tag|>"]),
        "granite": service("granite", source=granite, vocab_size=49155, eos_token_id=0),
        "smollm": service("smollm", source=smollm, vocab_size=49152, eos_token_id=2),
    }


def choice_of(service, **fields):
    return service.chat(ChatBody.model_validate({"messages": QUESTION, "tools": TOOLS, **fields})).choices[0]


def wander(service, choice, seed, start=""):
    """Says `start`, then any token that the grammar allows. The last few are favoured."""
    draw, request, parts = random.Random(seed), choice.request, []
    script = service._tokenizer.encode(start, add_special_tokens=False)
    while not choice.finish_reason:
        allowed = np.unpackbits(
            np.frombuffer(request.steering().allowed, np.uint8), bitorder="little"
        ).nonzero()[0]
        token = (
            script.pop(0) if script else int(draw.choice(allowed if draw.random() < 0.5 else allowed[-4:]))
        )
        assert token in allowed
        piece = choice.add(request.extend([Token(id=token)]))
        parts += piece.parts if piece else []
    _, content, calls = gathered(parts)
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", ["qwen", "llama", "granite", "smollm"])
@pytest.mark.parametrize("many", [False, True])
def test_all_that_a_grammar_allows_is_read_as_valid_calls(services, family, many):
    counts = set()
    for seed in range(12):
        choice = choice_of(services[family], tool_choice="required", parallel_tool_calls=many)
        content, calls = wander(services[family], choice, seed)
        assert (content, choice.finish_reason) == ("", "tool_calls") and all(call in VALID for call in calls)
        counts.add(min(len(calls), 2))
    assert counts == ({1, 2} if many else {1})


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        ("qwen", "<think>Hm.</think>\n\nSo. <tool_call>"),
        ("llama", "{"),
        ("granite", "So. <|tool_call|>"),
        ("smollm", "So. <tool_call>"),
    ],
)
def test_a_strict_tool_binds_a_call_once_it_is_opened_and_leaves_text_free(services, family, opening):
    service, strict = services[family], [{"function": TOOLS[0]["function"] | {"strict": True}}]
    content, calls = wander(service, choice_of(service, tools=strict), 0, opening)
    assert content == "So." * ("So." in opening) and calls and all(call in VALID[:2] for call in calls)
    end = service.detokenize(sorted(choice_of(service).request.end_tokens)[:1])
    assert wander(service, choice_of(service, tools=strict), 0, f"Just text.{end}") == ("Just text.", [])


@pytest.mark.parametrize("family", ["qwen", "llama", "granite", "smollm"])
def test_with_tools_and_a_schema_an_answer_is_one_or_the_other(services, family):
    service, value = services[family], {"b": "a tool_call"}
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    answers = [wander(service, choice_of(service, response_format=schema), seed) for seed in range(20)]
    assert all(not content if calls else json.loads(content) == value for content, calls in answers)
    assert {bool(calls) for _, calls in answers} == {False, True}


@pytest.mark.parametrize(
    ("family", "calls", "result"),
    [
        (
            "llama",
            '{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": "{cut"}',
            "tool\nsunny",
        ),
        (
            "granite",
            '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "g"',
            "tool<|end_of_role|>sunny",
        ),
        (
            "smollm",
            '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            "user\n<tool_response>\nsunny",
        ),
    ],
)
def test_what_a_template_cannot_write_is_written_for_it(services, family, calls, result):
    made = [
        {"function": {"name": name, "arguments": text}} for name, text in (("f", '{"a": 1}'), ("g", "{cut"))
    ]
    history = [
        {"role": "assistant", "content": None, "tool_calls": made},
        {"role": "tool", "content": "sunny"},
    ]
    service, messages = services[family], [{"role": "developer", "content": "Be brief."}, *QUESTION, *history]
    prompt, bare = (
        service.detokenize(choice_of(service, messages=messages, tool_choice=mode).request.prompt)
        for mode in ("auto", "none")
    )
    assert all(text in prompt for text in ("Be brief.", "$defs", calls, result)) and "$defs" not in bare


def test_a_checkpoints_own_sampling_settings_are_the_defaults(tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9}')
    sampling = choice_of(Service(EngineConfig(model=folder)), top_p=1, temperature=None).request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 1)
    (folder / "generation_config.json").write_text('{"temperature": -1}')
    assert choice_of(Service(EngineConfig(model=folder))).request.sampling.temperature == 1
    assert "ignoring generation_config.json, for its temperature" in capsys.readouterr().out
