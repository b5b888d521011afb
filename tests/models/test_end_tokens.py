"""Generation stops at every token that ends a turn in the configs, the tokenizer or the chat template."""

import json
import logging

import httpx
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from testing.random_models import BASE_CONFIG
from tests.engine_helpers import make_tiny_engine
from tests.server.harness import wait_until
from tests.server.processes import get_engine_processes, run_server_process
from trunkline import SamplingParams
from trunkline.models.end_tokens import find_template_end_tokens

SPECIAL_TOKENS = ["<eos>", "<start>", "<turn>", "<message>", "<handoff>", "<call>", "</call>", "<other>", "<pad>"]
TOOL_CALLS = "{% for call in m.tool_calls %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}"


def make_template(message_source):
    return "{% for m in messages %}" + message_source + "{% endfor %}"


TURN_TEMPLATE = make_template("<start>{{ m.content }}" + TOOL_CALLS + "<turn>\n")


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(["<plain>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=TURN_TEMPLATE)


TOKEN_IDS = make_tokenizer().get_vocab()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(TURN_TEMPLATE, {"<turn>"}, id="one-end-token"),
        pytest.param(make_template("{{ m.content }}{{ eos_token }}"), {"<eos>"}, id="eos-variable"),
        pytest.param(make_template("<start>{{ m.content }}<plain>"), {"<plain>"}, id="end-token-is-not-special"),
        pytest.param(make_template("{{ m.content }}<plain><turn>"), {"<turn>"}, id="markup-before-end-token"),
        pytest.param(TURN_TEMPLATE + "<start><other>", {"<turn>"}, id="unconditional-generation-prompt"),
        pytest.param(
            make_template("{{ '<turn>' if m.role == 'user' else '<start>' }}{{ m.content }}" + TOOL_CALLS),
            {"<turn>"},
            id="next-role-ends-turn",
        ),
        pytest.param(
            make_template("{{ m.content }}" + TOOL_CALLS + "{{ '<handoff>' if m.tool_calls else '<turn>' }}"),
            {"<turn>", "<handoff>"},
            id="tool-call-has-own-end-token",
        ),
        pytest.param(
            make_template("{% if m.thinking %}{{ m.thinking }}<message>{% endif %}{{ m.content }}<message><turn>"),
            {"<turn>"},
            id="message-end-inside-turn",
        ),
        pytest.param(
            make_template("{% if m.thinking %}{{ m.thinking }}<message><start>{% endif %}{{ m.content }}<message>"),
            set(),
            id="only-message-ends",
        ),
        pytest.param(make_template("{{ m.role }}: {{ m.content }}\n"), set(), id="plain-text"),
        pytest.param("{{ raise_exception('rejected') }}", set(), id="rejects-every-conversation"),
    ],
)
def test_template_end_tokens(template, expected):
    assert find_template_end_tokens(make_tokenizer(), template, {}) == {TOKEN_IDS[token] for token in expected}


@pytest.fixture
def model_directory(tmp_path):
    """A checkpoint whose configs omit the end tokens of its tokenizer and of its template."""
    make_tokenizer().save_pretrained(tmp_path)
    text_config = BASE_CONFIG | {"model_type": "mistral", "vocab_size": len(TOKEN_IDS), "eos_token_id": 3}
    config = {"model_type": "mistral3", "eos_token_id": [2], "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    return tmp_path


def test_engine_stops_at_the_end_tokens_of_every_source_and_logs_them(model_directory, caplog):
    with caplog.at_level(logging.INFO):
        engine = make_tiny_engine(model_directory, load_format="dummy")
    assert "End tokens: 1, 2, 3, <eos> (256), <turn> (258)." in caplog.text
    tokens = range(len(TOKEN_IDS))
    results = engine.generate([[5]] * len(tokens), [SamplingParams(1, logit_bias={token: 100}) for token in tokens])
    stop_tokens = [result.token_ids[0] for result in results if result.choices[0].finish_reason == "stop"]
    assert stop_tokens == [1, 2, 3, TOKEN_IDS["<eos>"], TOKEN_IDS["<turn>"]]


def test_server_and_grammars_stop_at_the_end_token_of_a_custom_template_after_a_restart_too(model_directory):
    template_path = model_directory / "custom.txt"
    template_path.write_text(make_template("<start>{{ m.content }}<other>"))
    arguments = ("--load-format", "dummy", "--threads", 1, "--chat-template", template_path)
    with run_server_process(model_directory, *arguments) as (process, url):

        def generate(token, **fields):
            body = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {TOKEN_IDS[token]: 100}} | fields
            response = httpx.post(f"{url}/chat/completions", json=body | {"max_tokens": 8}, timeout=60).json()
            return response["choices"][0]["finish_reason"], response["usage"]["completion_tokens"]

        def assert_end_tokens():
            assert [generate(token) for token in ("<eos>", "<turn>", "<other>")] == [("stop", 1)] * 3
            assert generate("<pad>") == ("length", 8)
            assert generate("<other>", guided_regex="a{2,}") == ("stop", 3)

        assert_end_tokens()
        get_engine_processes(process)[0].kill()
        for status in (503, 200):
            wait_until(lambda status=status: httpx.get(url.removesuffix("v1") + "health").status_code == status, 120)
        assert_end_tokens()
