"""Tests of how conversations are adapted to chat templates that cannot render them unchanged."""

import pytest

from tests.chat_templates import TEMPLATES
from trunkline.frontend.chat.conversation import Conversation
from trunkline.frontend.chat.renderer import ChatOptions, ChatRenderer, ChatTemplateParams
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper

TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"
HOISTING = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + NO_SYSTEM
ALL_TEMPLATES = TEMPLATES | {"checkpoint default": None, "no system role": NO_SYSTEM, "hoisting": HOISTING}


def make_agent_conversation(turn_count):
    conversation = Conversation()
    conversation.add_text("", "system", "<rules>")
    conversation.add_text("", "user", "<task>")
    for turn in range(turn_count):
        conversation.add_reasoning("", f"thought {turn}")
        for suffix in "ab":
            conversation.add_tool_call("", f"call_{suffix}{turn}", "f", {"x": f"<in {suffix}{turn}>"})
        for suffix in "ab":
            conversation.add_text("", "tool", f"<out {suffix}{turn}>", call_id=f"call_{suffix}{turn}")
        conversation.add_text("", "system", f"<reminder {turn}>")
    return conversation


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_agent_turns_are_rendered_completely_and_append_only(byte_level, name):
    renderer, previous_text = ChatRenderer(TokenizerWrapper(byte_level), ChatOptions(ALL_TEMPLATES[name])), ""
    assert renderer.capabilities.uses_generic_tool_calls == (name not in TEMPLATES)
    assert renderer.capabilities.tool_call_format.name == (
        name if name in TEMPLATES and name != "thinking" else "hermes"
    )
    for turn_count in range(4):
        text = byte_level.decode(
            renderer.encode(
                make_agent_conversation(turn_count).to_messages(),
                None,
                TOOLS,
                template_params=ChatTemplateParams({}, False),
            )
        )
        assert text.startswith(previous_text)
        previous_text = text
    markers = [
        "<rules>",
        "<task>",
        *(f"<{kind}{turn}>" for turn in range(3) for kind in ("in a", "out b", "reminder ")),
    ]
    assert sorted(markers, key=text.index) == markers and text.index("<in b1>") < text.index("<out b1>")


@pytest.mark.parametrize("thinking", [True, False])
def test_keep_reasoning_makes_each_prompt_extend_the_previous_response(byte_level, thinking):
    template_params, reasoning = ChatTemplateParams({"enable_thinking": thinking}), "Hm." * thinking
    question = [{"role": "user", "content": "Why?"}]
    follow_up = [*question, {"role": "assistant", "content": "So.", "reasoning_content": reasoning}, *question]
    for keep_reasoning in (False, True):
        renderer = ChatRenderer(
            TokenizerWrapper(byte_level), ChatOptions(TEMPLATES["thinking"], keep_reasoning=keep_reasoning)
        )
        first, second = (
            byte_level.decode(renderer.encode(messages, None, template_params=template_params))
            for messages in (question, follow_up)
        )
        assert second.startswith(first + "<think>\nHm.\n</think>\n\n" * thinking + "So.") == keep_reasoning
