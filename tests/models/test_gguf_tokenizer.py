"""Compares the tokenizers that GGUF metadata describes with the originals."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tests.engine_helpers import SMOL
from tests.models.gguf_writer import write_gguf
from trunkline import StartupError
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.models.end_tokens import resolve_end_tokens
from trunkline.models.generation_config import read_generation_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.gguf.tokenizer import _PRE_TOKENIZERS

TEXT = (Path(__file__).parents[2] / "trunkline/worker/kv_quantization/self_check.txt").read_text()
FRAGMENTS = [*TEXT.split()[:200], " ", "  ", "\n", "\n\n", "\t", "12345", "'S", "é", "日本語", "🦙", "/", "<|im_end|>"]


def make_random_texts():
    return ["".join(random.choices(FRAGMENTS, [1] * 200 + [30] * 12, k=30)) for _ in range(100)]


def load_checkpoint(directory, metadata, **other_metadata):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | other_metadata
    return Checkpoint.from_pretrained(str(write_gguf(directory / "vocabulary.gguf", "llama", metadata, {})))


def test_byte_level_tokenizer_template_and_end_tokens_match_the_original(tmp_path):
    # AutoTokenizer would replace the pre-tokenizer of tokenizer.json, which splits digits, with GPT-2's.
    original = TokenizersBackend.from_pretrained(SMOL)
    tokens = original.convert_ids_to_tokens(range(len(original)))
    metadata = {
        **{"model": "gpt2", "pre": "smollm", "tokens": tokens, "bos_token_id": 1, "eos_token_id": 0},
        "token_type": [3 if index in original.added_tokens_decoder else 1 for index in range(len(tokens))],
        "merges": [*map(" ".join, json.loads(original.backend_tokenizer.to_str())["model"]["merges"])],
    }
    settings = {"tokenizer.chat_template": original.chat_template, "general.sampling.temp": 0.6}
    checkpoint = load_checkpoint(tmp_path, metadata, **settings)
    tokenizer, texts = checkpoint.load_tokenizer(), make_random_texts()
    assert tokenizer(texts).input_ids == original(texts).input_ids
    assert [TokenizerWrapper(tokenizer).decode(tokenizer.encode(text)) for text in texts[:9]] == texts[:9]
    messages = [{"role": "user", "content": texts[0]}]
    assert tokenizer.apply_chat_template(messages) == original.apply_chat_template(messages)
    assert resolve_end_tokens(checkpoint) == {0, original.eos_token_id}
    assert read_generation_config(checkpoint).sampling_defaults == {"temperature": 0.6}


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_split_pattern_is_that_of_transformers(name):
    actual, expected = (
        pre_tokenizers.Split(Regex(pattern), "isolated")
        for pattern in (*_PRE_TOKENIZERS[name].patterns, GGUF_PRE_TOKENIZER_SPLITS[name])
    )
    for text in make_random_texts():
        assert actual.pre_tokenize_str(text + "e\u0301") == expected.pre_tokenize_str(text + "e\u0301")


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece_tokenizer_matches_the_original(tmp_path, add_space_prefix):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2, "num_threads": 1},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        add_dummy_prefix=add_space_prefix,
        user_defined_symbols=[] if add_space_prefix else ["▁" * count for count in range(2, 12)],
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = original.id_to_piece([*range(len(original))])
    checks = {TokenType.UNKNOWN: original.is_unknown, TokenType.CONTROL: original.is_control}
    checks |= {TokenType.BYTE: original.is_byte, TokenType.USER_DEFINED: lambda index: "▁▁" in tokens[index]}
    metadata = {
        **{"model": "llama", "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": add_space_prefix},
        "tokens": [token.replace("▁", " ") if "▁▁" in token else token for token in tokens],
        "scores": original.get_score([*range(len(tokens))]),
        "token_type": [next((int(kind) for kind, check in checks.items() if check(i)), 1) for i in range(len(tokens))],
    }
    tokenizer = load_checkpoint(tmp_path, metadata).load_tokenizer()
    texts = [text.lstrip() for text in make_random_texts()]
    assert tokenizer(texts).input_ids == original.encode(texts, add_bos=True)
    assert [TokenizerWrapper(tokenizer).decode(original.encode(text)) for text in texts] == texts


@pytest.mark.parametrize("metadata", [{"model": "gpt2", "pre": "novel"}, {"model": "novel"}], ids=str)
def test_unknown_tokenizer_is_rejected_by_name(tmp_path, metadata):
    with pytest.raises(StartupError, match="'novel'"):
        load_checkpoint(tmp_path, metadata | {"tokens": ["a"]}).load_tokenizer()
