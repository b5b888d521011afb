import pytest
from transformers import AutoTokenizer

from testing.random_models import save_tiny_model
from tests.engine_helpers import SMOL
from tests.server.harness import run_server, wait_until
from trunkline.worker import model_runner


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, tokenizer):
    """A checkpoint with random weights, a real tokenizer and a real chat template."""
    path = tmp_path_factory.mktemp("chat")
    save_tiny_model(
        path, vocab_size=len(tokenizer), max_position_embeddings=16_384, eos_token_id=tokenizer.eos_token_id
    )
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def shared_server(model_directory):
    """One server per module, so that no test depends on which modules its worker ran earlier."""
    with run_server(model_directory) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.engine_enabled.set()
    wait_until(shared_server.is_idle)


@pytest.fixture
def set_model_output(scripted_tokens, tokenizer):
    """Return a function that sets the text that the model generates."""

    def set_text(text):
        scripted_tokens[:] = tokenizer.encode(text)

    return set_text


@pytest.fixture
def scripted_tokens(monkeypatch, tokenizer):
    """Return a list of tokens that the model is forced to generate, followed by EOS. `None` produces NaN logits."""
    tokens, sample = [], model_runner.sample_tokens

    def sample_scripted(ops, logits, chunks, states, *args):
        rows = (
            (state, chunk.start + count)
            for chunk, state in zip(chunks, states, strict=True)
            for count in range(1 if len(logits) > len(chunks) else chunk.num_tokens, chunk.num_tokens + 1)
        )
        for row, (state, position) in enumerate(rows):
            index = max(0, position - len(state.prompt))
            token = tokens[index] if index < len(tokens) else tokenizer.eos_token_id
            logits[row, token or 0] += float("nan") if token is None else 1000
        return sample(ops, logits, chunks, states, *args)

    monkeypatch.setattr(model_runner, "sample_tokens", sample_scripted)
    return tokens
