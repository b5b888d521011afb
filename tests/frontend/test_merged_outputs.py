import random
from itertools import islice

import pytest
from transformers import AutoTokenizer

from tests.engine_helpers import SMOL
from trunkline.frontend.detokenizer import Completion
from trunkline.frontend.output_processor import OutputProcessor
from trunkline.frontend.parsers.formats import ANALYSIS, HARMONY, HERMES, QWEN_XML, THINK
from trunkline.frontend.parsers.response_parser import ResponseSyntax
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.outputs import EngineOutput
from trunkline.protocol.request import Request, SamplingParams

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
PROSE = "one 😀 two é < three [ four\n\n five six seven "
CALL = f'<tool_call>\n{{"name": "f", "arguments": {{"a": "{PROSE[:20]}"}}}}\n</tool_call>'
CASES = {
    "plain": (None, PROSE * 2),
    "tools": (ResponseSyntax(HERMES, None, TOOLS), PROSE + CALL * 2),
    "reasoning": (ResponseSyntax(HERMES, THINK, TOOLS), f"<think>\n{PROSE}</think>\n\n{PROSE}{CALL}"),
    "open reasoning": (ResponseSyntax(QWEN_XML, THINK, [], starts_in_reasoning=True), f"{PROSE}</think> {PROSE}"),
    "harmony": (
        ResponseSyntax(HARMONY, ANALYSIS, []),
        f"<|channel|>analysis<|message|>{PROSE}<|end|><|start|>assistant<|channel|>final<|message|>{PROSE}",
    ),
}


@pytest.fixture(scope="module")
def wrapper():
    return TokenizerWrapper(AutoTokenizer.from_pretrained(SMOL))


@pytest.mark.parametrize("stop", ["", "ve six"])
@pytest.mark.parametrize("case", CASES)
def test_merging_outputs_changes_neither_the_response_nor_its_token_counts(wrapper, case, stop):
    syntax, text = CASES[case]
    outputs = [EngineOutput(0, token, None) for token in wrapper.encode(text, None)] + [EngineOutput(0, 2, "stop")]

    def process_outputs(get_batch_size):
        request = Request(0, [1], SamplingParams(stop=stop))
        processor = OutputProcessor([request], wrapper, lambda _: None, syntax, continues_prompt=False)
        deltas, remaining = [], iter(outputs)
        while batch := list(islice(remaining, get_batch_size())):
            deltas += [delta for _, delta in processor.merge_outputs(batch)]
        response = Completion.merge_deltas(deltas)
        parts = [part[:2] for part in response.parts]
        return response.text, parts, response.token_ids, response.finish_reason, processor.reasoning_tokens

    expected, rng = process_outputs(lambda: 1), random.Random(0)
    assert "two é" in expected[0]
    for _ in range(30):
        assert process_outputs(lambda: rng.randint(1, 12)) == expected
