"""Tests of behavior specific to the Gemini API."""

import pytest
from google.genai import errors

from tests.server.harness import KEYS, MODEL, make_random_text, run_server, wait_until


def test_cached_content_survives_kv_loss_and_restart(model_directory, tmp_path):
    def generate_content(client, name, **config):
        return client.models.generate_content(
            model=MODEL,
            contents="Why?",
            config={"cached_content": name, "max_output_tokens": 5, "temperature": 0, **config},
        )

    with run_server(model_directory, cache_dir=tmp_path) as server:
        client, other_tenant_client = server.create_gemini_client(), server.create_gemini_client(KEYS[1])
        config = {
            "system_instruction": "Be brief.",
            "contents": [make_random_text(300)],
            "ttl": "600s",
            "display_name": "notes",
        }
        cache, second, third = (client.caches.create(model=MODEL, config=config) for _ in range(3))
        token_count, warm = cache.usage_metadata.total_token_count, generate_content(client, cache.name)
        assert (cache.expire_time - cache.create_time).total_seconds() == pytest.approx(600, abs=5)
        assert warm.usage_metadata.cached_content_token_count == token_count > 300
        assert {entry.name for entry in client.caches.list(config={"page_size": 2})} == {
            cache.name,
            second.name,
            third.name,
        }
        assert not list(other_tenant_client.caches.list())
        client.caches.delete(name=second.name)
        client.caches.update(name=third.name, config={"ttl": "0.2s"})
        extended = client.caches.update(name=cache.name, config={"ttl": "7200s"})
        assert client.caches.get(name=cache.name).expire_time == extended.expire_time > cache.expire_time
        wait_until(lambda: server.get_stats()["leases"]["count"] == 1)
        for sdk_client, name in ((other_tenant_client, cache.name), (client, second.name), (client, third.name)):
            with pytest.raises(errors.ClientError, match=r"403 PERMISSION_DENIED.*CachedContent not found"):
                generate_content(sdk_client, name)
        with pytest.raises(errors.ClientError, match="400 INVALID_ARGUMENT"):
            generate_content(client, cache.name, system_instruction="Other.")
        server.send_request("DELETE", "/v1/cache")
        cold = generate_content(client, cache.name)
        assert (cold.text, cold.usage_metadata.cached_content_token_count) == (warm.text, 0)
    with run_server(model_directory, cache_dir=tmp_path) as server:
        after_restart = generate_content(client := server.create_gemini_client(), cache.name)
        assert (
            after_restart.text == warm.text
            and after_restart.usage_metadata.cached_content_token_count >= token_count - 32
        )
        assert server.get_stats()["leases"]["count"] == 1 and client.caches.get(name=cache.name).display_name == "notes"


@pytest.mark.parametrize("stream", [False, True])
def test_interaction_continues_from_previous_interaction_id(server, set_model_output, stream):
    set_model_output("The ferry leaves at six.")
    client, fields = server.create_gemini_client(), {"model": MODEL, "system_instruction": make_random_text(200)}
    first = client.interactions.create(input="When?", **fields)
    second = client.interactions.create(
        input=[{"type": "text", "text": "Sure?"}], previous_interaction_id=first.id, stream=stream, **fields
    )
    if stream:
        events = list(second)
        assert "".join(event.delta.text for event in events if event.event_type == "step.delta") == first.output_text
        second = events[-1].interaction
    assert (first.output_text, second.status) == ("The ferry leaves at six.", "completed")
    assert second.usage.total_cached_tokens == first.usage.total_tokens - 1
    assert client.interactions.get(first.id).output_text == first.output_text


def test_gemini_response_follows_a_nullable_enum_and_property_ordering(server, set_model_output):
    set_model_output(expected := '{"b": null, "a": null}')
    choice = {"type": "STRING", "format": "enum", "enum": ["x"], "nullable": True}
    schema = {"type": "OBJECT", "properties": {"a": choice, "b": choice}, "required": ["a", "b"]}
    config = {"responseSchema": schema | {"propertyOrdering": ["b", "a"]}, "maxOutputTokens": 30}
    response = server.send_request(
        "POST", f"/v1/models/{MODEL}:generateContent", contents=[{"parts": [{"text": "Hi"}]}], generationConfig=config
    )
    assert response.json()["candidates"][0]["content"]["parts"] == [{"text": expected}]
