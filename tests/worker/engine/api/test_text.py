import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.engine.api.text import Detokenizer, StopStrings, Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@given(prompt=st.text(min_size=1), text=st.text(min_size=1))
def test_characters_split_across_tokens_arrive_whole(tokenizer, prompt, text):
    detokenizer, tokens = Detokenizer(tokenizer, tokenizer.encode(prompt)), tokenizer.encode(text)
    assert "".join(detokenizer.add([token], at == len(tokens)) for at, token in enumerate(tokens, 1)) == text


@given(
    st.lists(st.text("abc", max_size=3), min_size=1),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_a_text_ends_at_its_first_stop_string_however_it_is_cut(pieces, stops):
    text, finder, passed = "".join(pieces), StopStrings(stops), ""
    for at, piece in enumerate(pieces, 1):
        passed += finder.add(piece, at == len(pieces))
        if finder.found:
            break
    cuts = (
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if text[:end].endswith(stop)
    )
    assert passed == text[: next(cuts, len(text))]


def test_a_stop_string_that_came_too_early_is_not_found_again():
    stops = StopStrings(["ab"], keep_it=True)
    pieces = [stops.add("xab", False, may_stop=False), stops.add("ca", False), stops.add("by", False)]
    assert ("".join(pieces), stops.found) == ("xabcab", True)
