"""Drafts over HTTP: predictions, grammars, stop strings, usage and metrics."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testing.speculation import FixedCostModel
from tests.server.harness import make_random_text
from trunkline.worker.sampling.grammar_matcher import GrammarMatcher

SCHEMA = {
    "type": "object",
    "properties": {"estimated_time_of_arrival_in_minutes": {"enum": [5, 40]}, "is_running_late": {"type": "boolean"}},
    "required": ["estimated_time_of_arrival_in_minutes", "is_running_late"],
    "additionalProperties": False,
}


@pytest.fixture
def send_chat(server, monkeypatch):
    """Return a function that sends an unstored request, with at most `free_rows` draft tokens in a step."""

    def send_request(free_rows=31, **fields):
        monkeypatch.setattr(server.core.speculator, "cost_model", FixedCostModel(free_rows))
        body = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 200, "temperature": 0} | fields
        response = server.http.post("/v1/chat/completions", json=body | {"prompt_cache": {"store": False}})
        assert response.status_code == 200, response.text
        return response.json()

    return send_request


def get_draft_counts(response):
    details = response["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def read_counters(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        name: sum(sample.value for sample in family.samples)
        for family in families
        if (name := family.name.removeprefix("vllm:spec_decode_num_")) != family.name
    }


@pytest.mark.parametrize("is_split", [False, True])
def test_a_prediction_is_drafted_and_reported_in_usage_metrics_and_the_dashboard(
    server, send_chat, set_model_output, is_split
):
    text = "Quick zebras vex a jumpy dwarf, while 1937 glass boxes tumble off my old blue wagon."
    set_model_output(text)
    unpredicted_count, _ = get_draft_counts(send_chat())
    predicted = text.replace("1937", "25")
    content = [{"type": "text", "text": part} for part in (predicted[:20], predicted[20:])] if is_split else predicted
    counters, totals = read_counters(server), server.http.get("/dashboard/data").json()["draft_tokens"]
    response = send_chat(prediction={"type": "content", "content": content})
    accepted, rejected = get_draft_counts(response)
    assert response["choices"][0]["message"]["content"] == text
    assert accepted > 0.6 * response["usage"]["completion_tokens"] > 3 * unpredicted_count and rejected > 0

    increments = {name: value - counters[name] for name, value in read_counters(server).items()}
    assert 0 < increments.pop("drafts") <= response["usage"]["completion_tokens"] - accepted
    assert increments == {
        "draft_tokens": accepted + rejected,
        "accepted_tokens": accepted,
        "accepted_tokens_per_pos": accepted,
    }
    assert server.http.get("/dashboard/data").json()["draft_tokens"] == {
        "drafted": totals["drafted"] + accepted + rejected,
        "accepted": totals["accepted"] + accepted,
    }


def test_a_stop_string_inside_an_accepted_draft_ends_the_response_there(send_chat, set_model_output):
    set_model_output(text := "Pack my box with five dozen liquor jugs, then seal it and ship it north.")
    fields = {"prediction": {"type": "content", "content": text}, "stop": "liquor", "logprobs": True}
    plain, speculative = send_chat(0, **fields), send_chat(**fields)
    assert speculative["choices"][0]["message"]["content"] == "Pack my box with five dozen "
    assert speculative["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    assert 0 == get_draft_counts(plain)[0] < get_draft_counts(speculative)[0] < plain["usage"]["completion_tokens"]


def test_a_prediction_may_exceed_the_context_but_must_be_text(server, send_chat):
    send_chat(prediction={"type": "content", "content": make_random_text(200) * 2000}, max_tokens=3)
    body = {"messages": [{"role": "user", "content": "Hi"}], "prediction": {"type": "content", "content": 5}}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and "prediction.content" in response.text


@pytest.mark.parametrize("seed", range(3))
def test_forced_tokens_are_drafts_and_drafts_never_break_a_grammar(send_chat, seed):
    response_format = {"type": "json_schema", "json_schema": {"name": "eta", "schema": SCHEMA}}
    fields = {"response_format": response_format, "temperature": 1, "seed": seed, "frequency_penalty": 0.5}
    plain, forced = send_chat(0, **fields), send_chat(**fields)
    text = plain["choices"][0]["message"]["content"]
    assert json.loads(text).keys() == SCHEMA["properties"].keys()
    assert get_draft_counts(forced)[0] > forced["usage"]["completion_tokens"] / 2
    wrong_texts = (text.replace("40", "5") if "40" in text else text.replace("5", "40"), text.replace(":", ": ]"))
    predicted = [send_chat(prediction={"content": content}, **fields) for content in wrong_texts]
    assert [response["choices"] for response in (forced, *predicted)] == [plain["choices"]] * 3


def test_a_parser_failure_inside_a_draft_does_not_fail_the_request(send_chat, monkeypatch):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "eta", "schema": SCHEMA}}}
    plain, fill_bitmask, failures = send_chat(0, **fields), GrammarMatcher.fill_bitmask, []

    def fail_inside_draft(matcher, mask):
        if matcher._draft_token_count == 2:
            # A forbidden token puts the parser into the same permanent error state as an exceeded limit.
            failures.append(matcher._matcher.consume_tokens([0, 0]))
        fill_bitmask(matcher, mask)

    monkeypatch.setattr(GrammarMatcher, "fill_bitmask", fail_inside_draft)
    assert send_chat(**fields)["choices"] == plain["choices"]
    assert failures and not any(failures)
