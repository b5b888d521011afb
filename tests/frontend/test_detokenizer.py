import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trunkline import SamplingParams
from trunkline.frontend.detokenizer import IncrementalDetokenizer
from trunkline.frontend.parsers.stop_strings import StopStringFilter
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.outputs import EngineOutput


def detokenize_tokens(wrapper, tokens, continues_prompt=False):
    detokenizer = IncrementalDetokenizer(wrapper, SamplingParams(), continues_prompt=continues_prompt)
    outputs = [
        EngineOutput(0, token, "length" if position == len(tokens) else None, 0)
        for position, token in enumerate(tokens, 1)
    ]
    return "".join(detokenizer.decode_output(output).text for output in outputs)


@pytest.mark.parametrize("tokenizer_name", ["byte_level", "sentencepiece"])
def test_incremental_detokenization_matches_tokenizer_decode(request, tokenizer_name):
    tokenizer, rng = request.getfixturevalue(tokenizer_name), random.Random(0)
    wrapper = TokenizerWrapper(tokenizer)
    for _ in range(200):
        text = "".join(rng.choices(["a", "b", " ", "  ", "\n", "é", "語", "🙂", "\ufffd", "h ."], k=12))
        tokens = wrapper.encode(text, None)
        assert detokenize_tokens(wrapper, tokens) == wrapper.decode(tokens) == tokenizer.decode(tokens)


def test_prompt_continuation_keeps_its_leading_space(sentencepiece):
    wrapper = TokenizerWrapper(sentencepiece)
    tokens = wrapper.encode("ab a", None)
    assert (detokenize_tokens(wrapper, tokens, continues_prompt=True), detokenize_tokens(wrapper, tokens)) == (
        " ab a",
        "ab a",
    )


def test_out_of_vocabulary_id_decodes_to_empty_bytes(byte_level):
    assert TokenizerWrapper(byte_level).get_token_bytes(len(byte_level) + 5) == b""


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.lists(st.text("ab", max_size=3), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_stop_string_matching_is_independent_of_chunk_boundaries(chunks, stop_strings):
    full_text = "".join(chunks)
    expected = full_text
    for end in range(len(full_text), 0, -1):
        if lengths := [len(stop) for stop in stop_strings if full_text[:end].endswith(stop)]:
            expected = full_text[: end - max(lengths)]
    stop_filter, emitted = StopStringFilter(stop_strings), ""
    for chunk in chunks:
        emitted += "" if stop_filter.matched_stop else stop_filter.feed(chunk)
    assert emitted + stop_filter.flush() == expected
    assert (stop_filter.matched_stop is not None) == any(stop in full_text for stop in stop_strings)
