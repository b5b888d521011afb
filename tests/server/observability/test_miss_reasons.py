"""Tests of the `prompt_cache` diagnostics: the reused tokens, and the position and reason of a miss."""

import json
import uuid

import pytest

from tests.chat_templates import TEMPLATES
from tests.server.harness import KEYS, make_random_text, run_server
from trunkline.frontend.chat.renderer import ChatOptions
from trunkline.frontend.diagnostics import prompt_history

SYSTEM, DOCUMENT = make_random_text(300, "system"), make_random_text(300, "document")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{n}",
            "description": make_random_text(12, n),
            "parameters": {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}},
        },
    }
    for n in range(20)
]


@pytest.fixture(scope="module", params=["auto", "q4"])
def server(model_directory, request):
    options = {"kv_cache_type": request.param, "kv_self_check": False, "max_model_len": 4096}
    with run_server(model_directory, state_options={"chat": ChatOptions(TEMPLATES["thinking"])}, **options) as server:
        server.cache_hit_alignment = server.core.info.cache_hit_alignment
        yield server


@pytest.fixture
def get_cache_diagnostics(server):
    """Return a function that sends a prompt and returns its `prompt_cache`. Each test has its own cache salt."""
    salt = uuid.uuid4().hex
    return lambda prompt, **fields: server.create_completion(prompt, cache_salt=salt, **fields)["prompt_cache"]


def make_messages(*texts, system=SYSTEM):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def test_repeated_extended_or_branched_conversation_is_a_hit(get_cache_diagnostics, set_model_output):
    set_model_output("So it goes.")
    assert get_cache_diagnostics(make_messages("Why?"), max_tokens=20) == {
        "reason": "first_seen",
        "missed_tokens": 0,
        "tier": None,
        "cached_tokens": 0,
    }
    for messages in (
        make_messages("Why?"),
        make_messages("Why?", "So it goes.", DOCUMENT),
        make_messages("How?"),
        make_messages(make_random_text(400)),
    ):
        diagnostics = get_cache_diagnostics(messages, max_tokens=20)
        assert (diagnostics["reason"], diagnostics["tier"]) == ("hit", "device") and diagnostics["cached_tokens"] > 280
    assert (
        get_cache_diagnostics(make_messages("Why?", system="Other: " + make_random_text(300)))["reason"] == "first_seen"
    )


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("2027-01-02 10:15:07", "2027-01-02 10:16:44", "timestamp"),
        ("1798900000", "1798900031", "timestamp"),
        ("3f2b8c1e-9d4a-4e6f-8a7b-5c0d1e2f3a4b", "a81d77c0-1b2e-4f3a-9c8d-7e6f5a4b3c2d", "id"),
        ("sunny", "cloudy", "edited"),
    ],
)
@pytest.mark.parametrize("prefix", ["", DOCUMENT], ids=["at the start", "after a prefix"])
def test_changed_value_in_system_prompt_is_located_and_classified(
    server, get_cache_diagnostics, prefix, before, after, cause
):
    get_cache_diagnostics(make_messages("Why?", system=f"{prefix}Now: {before}\n{SYSTEM}"))
    diagnostics = get_cache_diagnostics(make_messages("Why?", system=(text := f"{prefix}Now: {after}\n{SYSTEM}")))
    divergence = diagnostics["divergence"]
    assert (diagnostics["reason"], divergence["place"], divergence["culprit"]) == (
        "diverged",
        "messages[0].content",
        cause,
    )
    assert (
        divergence["token"] // server.cache_hit_alignment * server.cache_hit_alignment == diagnostics["cached_tokens"]
        and diagnostics["missed_tokens"] > 150
        and diagnostics["fix"]
    )
    assert text.index(after) - 2 <= divergence["offset"] < text.index(after) + len(after)
    assert before not in json.dumps(diagnostics)


def test_changed_retrieved_passage_in_long_chat_is_located(server, get_cache_diagnostics):
    turns, passages = (
        [make_random_text(20, turn) for turn in range(19)],
        [make_random_text(60, f"passage {n}") for n in range(4)],
    )
    get_cache_diagnostics(make_messages(*turns, system="\n".join(passages[:3])))
    diagnostics = get_cache_diagnostics(
        make_messages(*turns, "Yes.", "Go on.", system="\n".join([passages[0], "New: " + passages[3], passages[2]]))
    )
    assert (diagnostics["reason"], diagnostics["divergence"]["place"]) == ("diverged", "messages[0].content")
    assert 0 <= len(passages[0]) + 1 - diagnostics["divergence"]["offset"] <= 1
    assert 32 <= diagnostics["cached_tokens"] < 80


def test_edited_or_truncated_history_is_diagnosed(get_cache_diagnostics):
    turns = [f"Turn {n}: {make_random_text(60, n)}" for n in range(7)]
    get_cache_diagnostics(make_messages(*turns))
    edited = get_cache_diagnostics(make_messages(*turns[:2], "Sorry, " + turns[2], *turns[3:]))["divergence"]
    assert (edited["place"], edited["offset"], edited["culprit"]) == ("messages[3].content", 0, "edited")
    assert get_cache_diagnostics(make_messages(*turns[4:]))["divergence"]["culprit"] == "messages_removed"


def sort_keys(tool):
    return json.loads(json.dumps(tool, sort_keys=True))


@pytest.mark.parametrize(
    ("tools", "field_path", "cause"),
    [
        ([*TOOLS[:5], *TOOLS[:4:-1]], "tools[5]", "tools_reordered"),
        ([*TOOLS[:7], *map(sort_keys, TOOLS[7:])], "tools[7]", "keys_reordered"),
        ([*TOOLS[:3], *TOOLS[4:]], "tools[3]", "tools_changed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_tools_are_diagnosed(get_cache_diagnostics, tools, field_path, cause):
    assert [get_cache_diagnostics(make_messages("Why?"), tools=TOOLS)["reason"] for _ in range(2)] == [
        "first_seen",
        "hit",
    ]
    divergence = get_cache_diagnostics(make_messages("Why?"), tools=tools)["divergence"]
    assert (divergence["place"], divergence["culprit"]) == (field_path, cause)


def test_canonical_tool_order_makes_reordered_tools_hit(model_directory):
    with run_server(
        model_directory, state_options={"chat": ChatOptions(canonical_tool_order=True)}, max_model_len=4096
    ) as server:
        server.create_completion(make_messages("Why?"), tools=TOOLS)
        response = server.create_completion(make_messages("Why?"), tools=[sort_keys(tool) for tool in reversed(TOOLS)])
        assert response["usage"]["prompt_cache_miss_tokens"] == 1 and response["prompt_cache"]["reason"] == "hit"


def test_resent_tool_call_hits_unless_its_keys_were_sorted(get_cache_diagnostics, set_model_output):
    arguments = {"z": 1, "a": "é " + make_random_text(90, 1)}
    set_model_output(
        f'<tool_call>\n{{"name": "tool_0", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>'
    )

    def resend_tool_call(**dumps_options):
        tool_call = {"id": "1", "function": {"name": "tool_0", "arguments": json.dumps(arguments, **dumps_options)}}
        get_cache_diagnostics(make_messages("Why?"), tools=TOOLS[:1], max_tokens=200)
        return get_cache_diagnostics(
            [
                *make_messages("Why?"),
                {"role": "assistant", "tool_calls": [tool_call]},
                {"role": "tool", "content": "ok"},
            ],
            tools=TOOLS[:1],
        )

    assert resend_tool_call(sort_keys=True)["divergence"]["culprit"] == "keys_reordered"
    assert resend_tool_call(ensure_ascii=True)["reason"] == "hit"


def test_response_that_tokenizes_differently_is_reported_as_retokenized(
    get_cache_diagnostics, scripted_tokens, tokenizer
):
    scripted_tokens += (
        tokenizer.encode("Well.") + tokenizer.encode("\n") * 3 + tokenizer.encode(make_random_text(200, 1))
    )
    get_cache_diagnostics(make_messages("Why?"), max_tokens=400)
    diagnostics = get_cache_diagnostics(make_messages("Why?", tokenizer.decode(scripted_tokens), "And?"))
    assert diagnostics["reason"] == "retokenized" and diagnostics["missed_tokens"] > 150


@pytest.mark.parametrize("resends_reasoning", [True, False])
def test_dropped_reasoning_is_attributed_to_the_template_or_the_client(
    get_cache_diagnostics, set_model_output, resends_reasoning
):
    reasoning = make_random_text(100, "thought")
    set_model_output(f"<think>\n{reasoning}\n</think>\n\nSo.")
    get_cache_diagnostics(make_messages("Why?"), max_tokens=400)
    response = {"role": "assistant", "content": "So."} | ({"reasoning_content": reasoning} if resends_reasoning else {})
    diagnostics = get_cache_diagnostics([*make_messages("Why?"), response, {"role": "user", "content": DOCUMENT}])
    assert (diagnostics["reason"], diagnostics["divergence"]["culprit"]) == (
        ("template_changed", None) if resends_reasoning else ("diverged", "reasoning_dropped")
    )
    assert diagnostics["cached_tokens"] > 280


def test_rewritten_tool_loop_is_reported_as_template_changed(get_cache_diagnostics):
    tool_call = {"id": "1", "function": {"name": "tool_0", "arguments": "{}"}}
    tool_loop = [
        *make_messages("Why?"),
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [tool_call]},
        {"role": "tool", "content": DOCUMENT},
    ]
    get_cache_diagnostics(tool_loop, tools=TOOLS[:1])
    diagnostics = get_cache_diagnostics(
        [*tool_loop, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}], tools=TOOLS[:1]
    )
    assert (
        diagnostics["reason"] == "template_changed"
        and "--keep-reasoning" in diagnostics["fix"]
        and diagnostics["missed_tokens"] > 300
    )


def test_raw_prompts_diverge_at_a_token(server, get_cache_diagnostics):
    prompt = list(range(1000, 2000))
    get_cache_diagnostics(prompt)
    assert (
        get_cache_diagnostics([*prompt[:950], 7, 8, 9])["reason"]
        == get_cache_diagnostics([*prompt, 7])["reason"]
        == "hit"
    )
    for index in (500, 3):
        diagnostics = get_cache_diagnostics([*prompt[:index], 7, *prompt[index + 1 :]])
        assert (diagnostics["reason"], diagnostics["divergence"]["token"]) == ("diverged", index)


def test_prompt_history_is_bounded_and_stores_no_tokens(server, monkeypatch):
    monkeypatch.setattr(prompt_history, "MAX_BYTES", 50_000)
    for _ in range(30):
        server.create_completion(make_messages(make_random_text(50)), KEYS[1])
    history = server.state.prompt_history
    assert 5 < len(history._fingerprints) < 13 and {*history._index.values()} <= {*history._fingerprints.values()}
    assert all(
        fingerprint.prefix_hashes.size <= fingerprint.token_count // 32
        for fingerprint in history._fingerprints.values()
    )
