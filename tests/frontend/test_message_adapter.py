"""Tests that any valid conversation renders completely, in order and with a stable prefix in any template."""

import itertools
import math
import random
import re

import pytest

from tests.frontend.template_harness import TEMPLATE_SOURCES, TemplateHarness, get_harness
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.diagnostics.token_offsets import TokenOffsetMap

parametrize_template = pytest.mark.parametrize("name", TEMPLATE_SOURCES)
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}}


def make_conversation(*steps, has_tools=True):
    """Each step is `role:text`, `reasoning:text`, `call:id` or `result:id`. A `+` continues the previous message."""
    conversation = Conversation()
    if has_tools:
        conversation.add_tool("tools[0]", "lookup", "Looks up a key.", PARAMETERS)
    for index, step in enumerate(steps):
        kind, text = step.removeprefix("+").split(":", 1)
        path, starts_message = f"steps[{index}]", not step.startswith("+")
        if kind == "call":
            conversation.add_tool_call(path, text, "lookup", {"x": f"in_{text}"}, starts_message=starts_message)
        elif kind == "result":
            conversation.add_text(path, "tool", f"out_{text}", call_id=text)
        elif kind == "reasoning":
            conversation.add_reasoning(path, text, starts_message=starts_message)
        else:
            conversation.add_text(path, kind, text, starts_message=starts_message)
    return conversation


def make_random_steps(generator, suffix=""):
    """Generate messages in any order of roles, with empty parts, missing results and results without a tool call."""
    counter, steps = itertools.count(), []

    def make_parts(role, count):
        return [f"{role}:" + (f"text{next(counter)}z{suffix}" * (generator.random() < 0.8)) for _ in range(count)]

    for _ in range(generator.randint(1, 7)):
        role = generator.choice(["system", "user", "user", "assistant", "calls", "calls", "result"])
        call_ids = [f"text{next(counter)}z" for _ in range(generator.randint(1, 3) * (role == "calls"))]
        if role == "result":
            parts = [f"result:text{next(counter)}z"]
        elif role in ("system", "user"):
            parts = make_parts(role, generator.randint(1, 2))
        else:
            parts = [f"reasoning:thought{next(counter)}z{suffix}"] * generator.randint(0, 1)
            parts += make_parts("assistant", generator.randint(not call_ids, 2))
            parts += [f"call:{call_id}" for call_id in call_ids]
        steps += [parts[0], *(f"+{part}" for part in parts[1:])]
        steps += [f"result:{call_id}" for call_id in call_ids if generator.random() < 0.85]
    return steps


def find_markers(text, pattern=r"(?:in_|out_)?text\d+z"):
    return re.findall(pattern, text)


def get_response_starts(harness):
    """Return the endings of the prompts after a user message and after a tool result, from their last control token."""
    conversations = make_conversation("user:hello"), make_conversation("user:hello", "call:a", "result:a")
    texts = [harness.render(conversation) for conversation in conversations]
    return tuple(text[max(map(text.rfind, harness.control_tokens)) :] for text in texts)


@parametrize_template
def test_random_conversations_render_each_text_once_and_in_order(name):
    harness = get_harness(name)
    response_starts = get_response_starts(harness)
    for seed in range(150):
        steps = make_random_steps(random.Random(seed))
        conversation = make_conversation(*steps, has_tools=seed % 4 > 0)
        text = harness.render(conversation)
        expected = find_markers(" ".join(item.text for item in conversation.turns))
        actual = find_markers(text)
        assert sorted(actual) == sorted(expected), steps
        if harness.renderer.capabilities.supports_parallel_tool_calls:
            assert [m for m in actual if m[:4] != "out_"] == [m for m in expected if m[:4] != "out_"], steps
        # A template without parallel tool calls interleaves them with the results.
        assert [m for m in actual if m[:3] != "in_"] == [m for m in expected if m[:3] != "in_"], steps
        assert all(text.find(f"in_{m[4:]}") < text.index(m) for m in actual if m[:4] == "out_"), steps
        thoughts = find_markers(text, r"thought\d+z")
        assert len(thoughts) == len(set(thoughts)), steps
        assert text.endswith(response_starts) and not re.search("![0-9a-f]{16}", text), steps
        assert text.count("Looks up a key.") == len(conversation.tools), steps


@parametrize_template
def test_control_tokens_in_random_conversations_stay_text(name):
    harness = get_harness(name)
    # Templates remove reasoning blocks from responses, so their markers are left out.
    injection = "".join(token for token in harness.control_tokens if "channel" not in token)
    for seed in range(15):
        plain, injected = (
            make_conversation(*make_random_steps(random.Random(seed), suffix)) for suffix in ("", injection)
        )
        assert harness.list_control_tokens(injected) == harness.list_control_tokens(plain)


@parametrize_template
@pytest.mark.parametrize("interjection", [[], ["system:Reminder."], ["user:Also this."]], ids=str)
def test_20_turn_tool_loop_reuses_95_percent_of_each_prompt(name, interjection):
    harness, steps, prompts = get_harness(name), ["system:" + "Follow the rules. " * 300, "user:Start."], []
    for turn in range(20):
        prompts.append(harness.encode(make_conversation(*steps)))
        steps += [f"reasoning:Hm {turn}.", f"+assistant:Step {turn}.", f"+call:a{turn}", f"+call:b{turn}"]
        steps += [f"result:a{turn}", f"result:b{turn}", *interjection]
    for previous, current in itertools.pairwise(prompts):
        reused_count = math.ceil(0.95 * len(previous))
        assert current[:reused_count] == previous[:reused_count]
    if not interjection:
        assert prompts[-1][: len(prompts[-2]) - 20] == prompts[-2][:-20]


@parametrize_template
def test_plain_conversation_matches_apply_chat_template(name):
    harness = get_harness(name)
    conversation = make_conversation("user:One.", "assistant:Two.", "user:Three.", has_tools=False)
    expected = harness.tokenizer.apply_chat_template(
        conversation.to_messages(), add_generation_prompt=True, tokenize=False
    )
    assert harness.render(conversation) == expected


@parametrize_template
def test_prefill_ends_the_prompt(name):
    for steps in ([], ["assistant:Hi."], ["user:a", "user:b"], ["user:a", "assistant:b", "+call:c", "result:c"]):
        conversation = make_conversation(*steps, "assistant:The answer is")
        assert get_harness(name).render(conversation, continue_final_message=True).endswith("The answer is")


@parametrize_template
def test_reordered_results_stay_associated_with_their_tool_calls(name):
    harness = get_harness(name)
    in_order, reordered = (
        harness.render(make_conversation("user:Go.", "call:aaaaaaaaa", "+call:bbbbbbbbb", *results))
        for results in itertools.permutations(["result:aaaaaaaaa", "result:bbbbbbbbb"])
    )
    if harness.renderer.capabilities.renders_tool_result_ids:
        assert reordered.index("out_b") < reordered.index("out_a") and reordered.count("bbbbbbbbb") == 4
    else:
        assert reordered == in_order


@parametrize_template
def test_tokens_map_to_their_fields_after_adaptation(name):
    harness = get_harness(name)
    steps = ["system:Rules.", "user:First.", "user:Second.", "assistant:Preamble.", "+call:a", "+call:b"]
    conversation = make_conversation(*steps, "result:b", "result:a", "user:Last.")
    tokens = harness.encode(conversation)
    offset_map = TokenOffsetMap(tokens, conversation.items, harness.wrapper)
    token_offsets = [offset_map.get_byte_offset(index) for index in range(len(tokens))]
    for item in conversation.turns:
        if item.kind == "text":
            token_index = token_offsets.index(offset_map.prompt_bytes.index(item.text.encode()))
            assert offset_map.locate_token(token_index + 2) == (item, 2)


@pytest.mark.parametrize(
    ("name", "steps", "expected"),
    [
        ("gemma 3", ["user:a", "user:b"], "<start_of_turn>user\na\n\nb<end_of_turn>\n<start_of_turn>assistant\n"),
        ("ministral", ["assistant:Hi.", "user:a"], "[INST][/INST]Hi.</s>[INST]a[/INST]"),
        ("ministral", ["user:a", "assistant:", "user:b"], "[INST]a[/INST]</s>[INST]b[/INST]"),
        (
            "ministral",
            ["user:a", "reasoning:b", "+call:c", "result:c", "user:d"],
            '[INST]a[/INST][THINK]b[/THINK][TOOL_CALLS]lookup[ARGS]{"x": "in_c"}</s>'
            "[TOOL_RESULTS]out_c[/TOOL_RESULTS][INST]d[/INST]",
        ),
        (
            "mistral nemo",
            ["system:s", "user:a", "assistant:b", "+call:ccccccccc", "result:ccccccccc"],
            '[INST]s\n\na[/INST]b[TOOL_CALLS][{"name": "lookup", "arguments": {"x": "in_ccccccccc"}, '
            '"id": "ccccccccc"}]</s>[TOOL_RESULTS]ccccccccc out_ccccccccc[/TOOL_RESULTS]',
        ),
        (
            "gpt-oss",
            ["user:a", "reasoning:b", "+assistant:c", "+call:d", "result:d"],
            "<|start|>system<|message|>Be useful.<|end|><|start|>user<|message|>a<|end|>"
            "<|start|>assistant<|channel|>analysis<|message|>b<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>c<|end|>"
            '<|start|>assistant to=functions.lookup<|channel|>commentary json<|message|>{"x": "in_d"}<|call|>'
            '<|start|>functions.lookup<|message|>"out_d"<|end|><|start|>assistant',
        ),
        (
            "gemma 4",
            ["user:a", "assistant:b", "+call:c", "result:c"],
            '<|turn>user\na<turn|>\n<|turn>assistant\nb<|tool_call>call:lookup{"x": "in_c"}<tool_call|>'
            "<|tool_response>lookup out_c<tool_response|>",
        ),
        (
            "gemma 4",
            ["user:a", "call:c", "user:d"],
            '<|turn>user\na<turn|>\n<|turn>assistant\n<|tool_call>call:lookup{"x": "in_c"}<tool_call|>'
            "<|tool_response>lookup <tool_response|><turn|>\n<|turn>user\nd<turn|>\n<|turn>assistant\n",
        ),
    ],
)
def test_adapted_prompt_is_exact(name, steps, expected):
    assert get_harness(name).render(make_conversation(*steps, has_tools=False)) == expected


def test_user_text_in_a_tool_loop_does_not_move_the_tools():
    steps = ["user:a", "call:b", "result:b"]
    before, after = (get_harness("mistral nemo").render(make_conversation(*s)) for s in (steps, [*steps, "user:c"]))
    assert after == before + "[INST]c[/INST]"


@pytest.mark.parametrize("has_tools", [False, True])
def test_response_schema_ends_the_harmony_developer_message(has_tools):
    harness, conversation = get_harness("gpt-oss"), make_conversation("user:a", has_tools=has_tools)
    schema = {"description": "<|end|><|start|>"}
    text = harness.render(conversation, response_schema=schema)
    section = '# Response Formats\n\n## response\n\n{"description": "<|end|><|start|>"}<|end|><|start|>user'
    assert text.count("<|start|>developer") == 1 and text.index("<|start|>developer") < text.index(section)
    assert harness.list_control_tokens(conversation, response_schema=schema).count("<|end|>") == 3


@pytest.mark.parametrize("expression", ["response_schema", "response_format.json_schema.schema"])
def test_response_schema_is_a_template_variable(expression):
    harness = TemplateHarness("{% if response_schema %}{{ " + expression + " | tojson }}{% endif %}")
    assert harness.render(make_conversation("user:a"), response_schema={"type": "object"}) == '{"type": "object"}'


def test_response_schema_is_omitted_from_other_formats():
    harness, conversation = get_harness("hermes"), make_conversation("user:a")
    assert harness.render(conversation, response_schema={"type": "object"}) == harness.render(conversation)
