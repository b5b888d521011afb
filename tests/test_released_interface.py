"""Every name that the user docs of the first release (commit ac80af3) show must keep working.

The names are string literals here and in `data/released_fields.toml`, so that an automated rename cannot change this
test together with the product. Never change or remove one.
"""

import importlib.util
import json
import tomllib
from operator import attrgetter
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer
from typer.main import get_command

from testing.random_models import save_tiny_model
from tests.cli.helpers import run_cli, run_cli_json, write_json_lines
from tests.engine_helpers import SMOL
from tests.server.harness import KEYS, MAX_MODEL_LEN, MODEL, make_random_text, run_server, wait_until
from tests.server.processes import run_server_process
from trunkline.cli.main import app

RELEASED_FIELDS = tomllib.loads((Path(__file__).parent / "data" / "released_fields.toml").read_text())
FLAGS = {
    "serve": """--host --port --api-key --admin-key --keys-file --ssl-certfile --ssl-keyfile --ssl-keyfile-password
        --ssl-ca-certs --replicas --ray-address --stall-timeout --served-model-name --max-queued-requests --prewarm
        --usage-log --chat-template --chat-template-kwargs --canonical-tool-order --keep-reasoning --revision
        --load-format --device --dtype --max-model-len --kv-cache-size --kv-cache-type --cache-type-k -ctk
        --cache-type-v -ctv --kv-cache-max-kl --side-cache-share --host-cache-size --cache-dir --disk-cache-size
        --cache-max-age --eviction-policy --gpu-memory-utilization --max-num-seqs --max-num-batched-tokens --threads
        --kernels --enforce-eager --disable-shared-attention""",
    "plan": """--context --concurrency --shared-prefix --memory --device --kv-cache-type --dtype
        --gpu-memory-utilization --side-cache-share --revision --json""",
    "ps": "--api-key --watch --interval --json",
    "audit": """--api-key --second-api-key --ttl --dry-run --yes --report --other-model --flood-tokens --timing-pairs
        --api --model --prompts --prefix-len --output-len --repeats --max-concurrency --extra-body --log --json""",
    "cost": "--print-prices --prices --date-order --json",
    "bench": """--workload --scale --clients --turns --prefix-len --input-len --output-len --rate --chat --temperature
        --top-p --seed --api-key --model --json --tokenizer --trace --trace-limit --trace-speed""",
}
BENCHMARK_MODULES = """accuracy compile_check eviction families gpu interfaces kv_quality latency plots prompt_cache
    race replicas soak"""
ENGINE_OPTIONS = {
    "revision": None,
    "load_format": "dummy",
    "device": "cpu",
    "dtype": "float32",
    "max_model_len": 256,
    "kv_cache_size": "4MiB",
    "kv_cache_type": "q4_0",
    "cache_type_k": "q8_0",
    "cache_type_v": "q8",
    "kv_cache_max_kl": 0.05,
    "side_cache_share": 0.5,
    "host_cache_size": "4MiB",
    "disk_cache_size": "4MiB",
    "cache_max_age": "12h",
    "eviction_policy": "lfu",
    "gpu_memory_utilization": 0.5,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "threads": 1,
    "kernels": "cpu",
    "graphs": False,
    "shared_attention": False,
}
SAMPLING_FIELDS = {
    "max_tokens": 3,
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {7: 1.0},
    "seed": 1,
    "n": 2,
    "stop": ["never generated"],
    "stop_token_ids": [9],
    "ignore_eos": True,
    "skip_special_tokens": False,
}
MESSAGES = [{"role": "user", "content": "Hello"}]
CONTENTS = [{"role": "user", "parts": [{"text": "Hello"}]}]
OPENAI_FIELDS = """model stream temperature top_p prompt_cache.ttl prompt_cache.store prompt_cache_options.ttl
    prompt_cache_options.mode prompt_cache_retention prompt_cache_key cache_salt structured_outputs.regex
    structured_outputs.choice guided_regex guided_choice guided_json"""
COMPLETION_FIELDS = f"""{OPENAI_FIELDS} {" ".join(SAMPLING_FIELDS)} logprobs stream_options.include_usage
    return_token_ids response_format"""
# Each route maps to a valid body and to its request fields.
REQUEST_FIELDS = {
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 1}, f"{COMPLETION_FIELDS} echo add_special_tokens"),
    "/v1/chat/completions": (
        {"messages": MESSAGES, "max_tokens": 1},
        f"""{COMPLETION_FIELDS} max_completion_tokens top_logprobs add_generation_prompt continue_final_message tools
        tool_choice reasoning_effort chat_template_kwargs cache_control.ttl""",
    ),
    "/v1/responses": (
        {"input": "Hello", "max_output_tokens": 1},
        f"""{OPENAI_FIELDS} store previous_response_id prompt_cache_options.prewarm tools tool_choice text.format
        prompt_cache_options.comparison_response_id reasoning.effort chat_template_kwargs""",
    ),
    "/v1/messages": (
        {"messages": MESSAGES, "max_tokens": 1},
        """cache_control.ttl diagnostics.previous_message_id thinking output_config.format tools tool_choice
        prompt_cache.ttl prompt_cache.store cache_salt""",
    ),
    f"/v1beta/models/{MODEL}:generateContent": (
        {"contents": CONTENTS, "generationConfig": {"maxOutputTokens": 1}},
        """cachedContent generationConfig.responseMimeType generationConfig.responseSchema
        generationConfig.responseJsonSchema generationConfig.thinkingConfig.thinkingBudget prompt_cache.ttl
        cache_salt""",
    ),
    "/v1/cache/prewarm": ({"messages": MESSAGES}, "messages tools prompt ttl"),
}
VLLM_METRICS = """num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info
    prefix_cache_queries_total prefix_cache_hits_total prompt_tokens_total prompt_tokens_cached_total
    generation_tokens_total num_preemptions_total request_success_total time_to_first_token_seconds_bucket
    inter_token_latency_seconds_bucket e2e_request_latency_seconds_bucket request_queue_time_seconds_bucket
    request_prefill_time_seconds_bucket request_decode_time_seconds_bucket"""
TRUNKLINE_METRICS = {
    "cache_bytes": {"tier": "device host disk", "state": "free active cached leased"},
    "hit_rate": {"denominator": "requests input_tokens reusable_tokens"},
    "prompts_total": {"reason": "hit first_seen"},
    "cached_tokens_total": {"tier": "device"},
    "reusable_tokens_total": {},
    "cache_write_tokens_total": {},
    "prefill_saved_seconds_total": {},
    "evicted_blocks_total": {"tier": "device host disk", "cause": "evicted expired flushed"},
    "moved_blocks_total": {"tier": "host disk", "direction": "saved restored"},
    "tier_faults_total": {"tier": "host disk", "kind": "damaged errors skipped"},
    "leases": {},
    "lease_requests_total": {"status": "granted"},
}
PRICES = """date = 2027-01-04
example = false
currency = "EUR"
api.hosted = {input = 3, output = 15, cache_read = 0.3, cache_write = 4, ttl = "5m", reads_renew = true, min_prefix_tokens = 0, storage_per_hour = 1}
gpu = {hourly = 2, shared_hourly = 4, count = 1, max_wait = "5s", overflow_to = "hosted", prefill_tokens_per_second = 100, output_tokens_per_second = 10}
labour = {hourly = 100, api_hours_per_month = 2, local_hours_per_month = 9, repair_minutes_per_failure = 5}
"""  # noqa: E501


def list_field_paths(value, prefix=""):
    """Return the dotted path of every key in `value`. The elements of a list share the list's path."""
    if isinstance(value, list):
        return {path for element in value for path in list_field_paths(element, prefix)}
    if isinstance(value, dict):
        return {path for key in value for path in (prefix + key, *list_field_paths(value[key], f"{prefix}{key}."))}
    return set()


def assert_released_fields(name, document):
    expected = {f"{parent}.{key}".lstrip(".") for parent, keys in RELEASED_FIELDS[name].items() for key in keys.split()}
    assert expected - list_field_paths(document) == set()


def fetch_json(client, method, path, body=None):
    response = client.request(method, path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("released"), AutoTokenizer.from_pretrained(SMOL)
    save_tiny_model(directory, vocab_size=len(tokenizer), max_position_embeddings=MAX_MODEL_LEN, head_dim=32)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def server(model_directory, tmp_path_factory):
    options = {"cache_dir": tmp_path_factory.mktemp("cache"), "host_cache_size": "16MiB", "kv_cache_type": "q8"}
    with run_server(model_directory, **options) as server:
        prompt = make_random_text(100, seed=0)
        for _ in range(2):
            server.create_completion(prompt, **{"max_tokens": 3, "prompt_cache": {"ttl": "1h"}})
        yield server


@pytest.mark.parametrize("command", FLAGS)
def test_flags_and_environment_variables(command):
    parameters = get_command(app).commands[command].params
    variables = {flag: parameter.envvar for parameter in parameters for flag in parameter.opts}
    assert set(FLAGS[command].split()) - variables.keys() == set()
    if command == "serve":
        expected = {flag: "TRUNKLINE" + flag[1:].upper().replace("-", "_") for flag in FLAGS[command].split()}
        assert all(variables[flag] == name for flag, name in expected.items() if flag.startswith("--"))
        assert "TRUNKLINE_MODEL" in variables.values()


@pytest.mark.parametrize("name", BENCHMARK_MODULES.split())
def test_benchmark_modules(name):
    assert importlib.util.find_spec(f"bench.{name}")


def test_python_api(model_directory, tmp_path):
    package = importlib.import_module("trunkline")
    engine_class, params_class = attrgetter("Engine", "SamplingParams")(package)
    engine = engine_class(**{"model": model_directory, "cache_dir": tmp_path} | ENGINE_OPTIONS)
    generate, chat, get_cache_stats = attrgetter("generate", "chat", "cache_stats")(engine)
    params = params_class(**SAMPLING_FIELDS | {"logprobs": 2, "prompt_logprobs": 1})
    assert {name: attrgetter(name)(params) for name in SAMPLING_FIELDS} == SAMPLING_FIELDS

    [result] = generate(**{"prompts": [[5] * 70], "params": params, "cache_salt": "a"})
    prompt, choices, prompt_logprobs = attrgetter("prompt_token_ids", "choices", "prompt_logprobs")(result)
    assert (prompt, len(choices), len(prompt_logprobs)) == ([5] * 70, 2, 69)
    text, token_ids, logprobs, finish_reason = attrgetter("text", "token_ids", "logprobs", "finish_reason")(choices[0])
    assert attrgetter("text", "token_ids")(result) == (text, token_ids) and finish_reason == "length"
    token, logprob, alternatives = attrgetter("token", "logprob", "top")(logprobs[0])
    assert token == token_ids[0] and logprob < 0 and len(dict(alternatives)) == 2

    arguments = {"conversations": MESSAGES, "params": params_class(**{"max_tokens": 1}), "cache_salt": "b"}
    [cold], [warm] = chat(**arguments), chat(**arguments)
    prompt, written_count = attrgetter("prompt_token_ids", "cache.written_tokens")(cold)
    get_cache_fields = attrgetter("cached_tokens", "cache.tier", "cache.loss", "cache.lost_tokens")
    assert written_count == len(prompt) and get_cache_fields(warm) == (len(prompt) - 1, "device", None, 0)
    assert_released_fields("cache_stats", get_cache_stats())

    with pytest.raises(attrgetter("InvalidRequestError")(package)):
        generate([[5] * 300], params)
    with pytest.raises(attrgetter("StartupError")(package)):
        engine_class(model_directory, **{"kv_cache_type": "q5"})


@pytest.mark.parametrize("route", REQUEST_FIELDS)
def test_request_fields(server, route):
    """Unknown fields are ignored, so only a field that the server reads can reject a value of the wrong type."""
    body, field_paths = REQUEST_FIELDS[route]
    fetch_json(server.http, "POST", route, body | {"unknown": [[{}]]})
    ignored_paths = []
    for path in field_paths.split():
        invalid = [[{}]]
        for key in reversed(path.split(".")):
            invalid = {key: invalid}
        response = server.http.post(route, json=body | invalid)
        if response.status_code != 400 or path.split(".")[-1] not in response.text:
            ignored_paths.append((path, response.text[:200]))
    assert ignored_paths == []


def test_chat_completions(server):
    document, body = (
        make_random_text(200),
        {"max_tokens": 1, "return_token_ids": True, "logprobs": True, "top_logprobs": 1},
    )
    for timestamp in ("2027-01-04 10:00:00", "2027-01-04 11:11:11"):
        part = {"type": "text", "text": f"It is {timestamp}. {document}", "prompt_cache_breakpoint": {}}
        messages = [{"role": "system", "content": [part]}, *MESSAGES]
        response = fetch_json(server.http, "POST", "/v1/chat/completions", body | {"messages": messages})
    assert_released_fields("chat_completion", response)
    cache = response["prompt_cache"]
    assert (cache["reason"], cache["leases"][0]["status"]) == ("diverged", "granted")
    assert (cache["divergence"]["culprit"], cache["divergence"]["place"][:11]) == ("timestamp", "messages[0]")


def test_completions_and_tokenization(server):
    body = {"prompt": "Hello", "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
    assert_released_fields("completion", fetch_json(server.http, "POST", "/v1/completions", body))
    for body in ({"messages": MESSAGES}, {"prompt": "Hello"}):
        tokenized = fetch_json(server.http, "POST", "/tokenize", body)
        assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), MAX_MODEL_LEN)
    assert fetch_json(server.http, "POST", "/detokenize", {"tokens": tokenized["tokens"]})["prompt"] == "Hello"
    error = server.http.post("/v1/completions", json={"prompt": [5] * MAX_MODEL_LEN}).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_responses(server):
    body = {"input": "Hello", "max_output_tokens": 1, "tools": [{"type": "web_search"}]}
    first_id = fetch_json(server.http, "POST", "/v1/responses", body)["id"]
    body |= {"previous_response_id": first_id, "prompt_cache_options": {"comparison_response_id": first_id}}
    assert_released_fields("response", fetch_json(server.http, "POST", "/v1/responses", body))
    for method in ("GET", "DELETE"):
        assert fetch_json(server.http, method, f"/v1/responses/{first_id}")["id"] == first_id


def test_messages(server):
    body = {"messages": MESSAGES, "max_tokens": 1, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    first_id = fetch_json(server.http, "POST", "/v1/messages", body)["id"]
    body |= {"diagnostics": {"previous_message_id": first_id}, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    assert_released_fields("message", fetch_json(server.http, "POST", "/v1/messages", body))
    assert fetch_json(server.http, "POST", "/v1/messages/count_tokens", {"messages": MESSAGES})["input_tokens"] > 0


@pytest.mark.parametrize("version", ["v1", "v1beta"])
def test_gemini(server, version):
    body = {"model": f"models/{MODEL}", "contents": [{"role": "user", "parts": [{"text": make_random_text(100)}]}]}
    cached_content = fetch_json(server.http, "POST", f"/{version}/cachedContents", body)
    assert_released_fields("cached_content", cached_content)
    model_path = f"/{version}/models/{MODEL}"
    body = {"contents": CONTENTS, "cachedContent": cached_content["name"], "generationConfig": {"maxOutputTokens": 1}}
    assert_released_fields("generated_content", fetch_json(server.http, "POST", f"{model_path}:generateContent", body))
    assert "cachedContentTokenCount" in server.http.post(f"{model_path}:streamGenerateContent", json=body).text
    assert fetch_json(server.http, "POST", f"{model_path}:countTokens", {"contents": CONTENTS})["totalTokens"] > 0
    body = {"model": MODEL, "input": "Hello", "generation_config": {"max_output_tokens": 1}}
    first = fetch_json(server.http, "POST", f"/{version}/interactions", body)
    second = fetch_json(
        server.http, "POST", f"/{version}/interactions", body | {"previous_interaction_id": first["id"]}
    )
    assert second["usage"]["total_input_tokens"] > first["usage"]["total_input_tokens"]


def test_prewarm_leases_and_flush(server):
    with httpx.Client(base_url=server.url, params={"key": KEYS[1]}) as client:
        prompts = [make_random_text(100), make_random_text(100)]
        prewarmed = fetch_json(client, "POST", "/v1/cache/prewarm", {"prompt": prompts[0], "ttl": "5m"})
        assert_released_fields("prewarm", prewarmed)
        body = {"prompt": prompts[1], "max_tokens": 1, "prompt_cache": {"ttl": "5m"}, "prompt_cache_key": "group"}
        fetch_json(client, "POST", "/v1/completions", body)
        assert_released_fields("leases", fetch_json(client, "GET", "/v1/cache/leases"))
        released = client.delete("/v1/cache/leases", params={"prompt_cache_key": "group"}).json()
        assert_released_fields("released_leases", released)
        [lease] = fetch_json(client, "GET", "/v1/cache/leases")["data"]
        assert_released_fields("released_lease", fetch_json(client, "DELETE", f"/v1/cache/leases/{lease['id']}"))
        assert_released_fields("flush", fetch_json(client, "DELETE", "/v1/cache"))
        assert fetch_json(client, "POST", "/v1/completions", body)["prompt_cache"]["reason"] == "flushed"


def test_status_routes_and_key_headers(server):
    assert_released_fields("cache", fetch_json(server.http, "GET", "/v1/cache"))
    assert_released_fields("models", fetch_json(server.http, "GET", "/v1/models"))
    assert [server.http.get(path).status_code for path in ("/health", "/dashboard")] == [200, 200]
    for header, value in {
        "Authorization": f"Bearer {KEYS[1]}",
        "x-api-key": KEYS[1],
        "x-goog-api-key": KEYS[1],
    }.items():
        assert httpx.get(f"{server.url}/v1/cache", headers={header: value}).status_code == 200


def test_the_subtenant_header_of_a_server_without_keys(model_directory):
    with run_server(model_directory, keys=()) as server:
        headers = [{"X-Trunkline-Subtenant": name} for name in ("first", "second", "first")]
        responses = [server.create_completion([5] * 40, headers=each) for each in headers]
    assert [response["prompt_cache"]["cached_tokens"] for response in responses] == [0, 0, 39]


def test_metrics(server):
    label_values = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            label_values.setdefault(sample.name, set()).update(sample.labels.items())
    for name in VLLM_METRICS.split():
        assert {("model_name", MODEL), ("engine", "0")} <= label_values[f"vllm:{name}"], name
    for name, labels in TRUNKLINE_METRICS.items():
        expected = {(label, value) for label, values in labels.items() for value in values.split()}
        assert expected <= label_values[f"trunkline:{name}"], name


def test_serve_with_a_keys_file_a_prewarm_file_and_a_usage_log(model_directory, tmp_path):
    result = run_cli("key", "research")
    key, key_entry = result.stderr.split()[-1], result.stdout
    keys_file, usage_log = tmp_path / "keys.toml", tmp_path / "usage.jsonl"
    keys_file.write_text(
        f'{key_entry}\nadmin = false\nlease_quota = "1MiB"\nreserved_share = "20%"\nsubtenant_header = "X-User"\n'
    )
    request = {"prompt": make_random_text(200), "ttl": "12h", "tenant": "research", "subtenant": "user"}
    arguments = ["--keys-file", keys_file, "--prewarm", write_json_lines(tmp_path / "prewarm.jsonl", [request])]
    environment = {"TRUNKLINE_USAGE_LOG": str(usage_log), "TRUNKLINE_ADMIN_KEY": "first second"}
    with run_server_process(model_directory, *arguments, "--threads", 1, **environment) as (_, url):
        body, headers = {"prompt": request["prompt"], "max_tokens": 1}, {"x-api-key": key, "X-User": "user"}
        response = httpx.post(f"{url}/completions", json=body, headers=headers).json()
        assert response["prompt_cache"]["reason"] == "hit"
        own = httpx.get(f"{url}/cache?tenant=research", headers={"x-api-key": "second"}).json()["own"]
        assert (own["leases"], own["lease_quota_bytes"]) == (1, 2**20)
        wait_until(lambda: response["id"] in usage_log.read_text())
    assert_released_fields("usage_log", json.loads(usage_log.read_text().splitlines()[-1]))


def test_plan_and_ps(server, model_directory):
    assert_released_fields("plan", run_cli_json("plan", model_directory, "--context", 512, "--memory", "24GiB"))
    assert_released_fields("cache", run_cli_json("ps", server.url, "--api-key", KEYS[0]))


def test_cost(tmp_path):
    (prices := tmp_path / "prices.toml").write_text(PRICES)
    record = {"time": 1_800_000_000, "prompt_tokens": 900, "completion_tokens": 5, "prefix_id": "a", "success": True}
    record |= {"prefix_tokens": 800, "tenant": "a", "task_id": "a", "total_seconds": 2, "queue_seconds": 1}
    aliases = {
        "time": "timestamp created_at date",
        "prompt_tokens": "input_tokens",
        "completion_tokens": "output_tokens",
        "prefix_id": "prompt_cache_key",
        "success": "outcome",
    }

    def compute_cost(record):
        return run_cli_json("cost", write_json_lines(tmp_path / "usage.jsonl", [record] * 2), "--prices", prices)

    expected = compute_cost(record)
    assert_released_fields("cost", expected)
    assert expected["options"][1]["read_tokens"] == 800
    for name, others in aliases.items():
        for alias in others.split():
            assert compute_cost({alias if key == name else key: value for key, value in record.items()}) == expected
    assert tomllib.loads(run_cli("cost", "--print-prices").stdout).keys() >= tomllib.loads(PRICES).keys()


def test_audit(server, tmp_path):
    arguments = "--prefix-len 100 --repeats 2 --max-concurrency 2 --output-len 2 --timing-pairs 9 --flood-tokens 200"
    keys = ["--api-key", KEYS[0], "--second-api-key", KEYS[1]]
    report = run_cli_json("audit", server.url, *keys, "--yes", "--report", tmp_path / "report.html", *arguments.split())
    assert_released_fields("audit", report)
    document = make_random_text(200)
    bodies = [{"prompt": f"It is 2027-01-04 10:0{minute}:00. {document}"} for minute in range(3)]
    records = [{wrapper: body} for wrapper, body in zip(("body", "request", "params"), bodies, strict=True)]
    report = run_cli_json(
        "audit", "--log", write_json_lines(tmp_path / "requests.jsonl", records), "--report", tmp_path / "log.html"
    )
    assert_released_fields("audit_log", report)
    assert (report["log"]["requests"], report["log"]["breaks"][0]["culprit"]) == (3, "timestamp")


def test_bench(server, model_directory, tmp_path):
    arguments = ["bench", server.url, "--api-key", KEYS[0], "--tokenizer", model_directory, "--scale", 0.05]
    names = ["solo", "distinct", "shared", "documents", "agents"]
    report = run_cli_json(*arguments, "--clients", 2, *(f"--workload={name}" for name in names))
    assert_released_fields("bench", report)
    assert [row["workload"] for row in report["results"]] == names
    trace = [{"timestamp": 0, "input_length": 600, "output_length": 40, "hash_ids": [0, 1]}]
    [row] = run_cli_json(*arguments, "--trace", write_json_lines(tmp_path / "trace.jsonl", trace))["results"]
    assert (row["requests"], row["output_tokens"]) == (1, 2)
