"""Builds the tokenizer, chat template and end tokens that GGUF metadata describes.

transformers' converter imports PyTorch, and its tokens differ from the original's for SmolLM2 and Mistral's Tekken.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from trunkline.errors import StartupError
from trunkline.models.loader.gguf.header import Metadata

_SPACE = "▁"


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Regular expressions that split the text, one after another."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, even if the merges would not produce it."""
    normalizes_nfc: bool = False
    adds_bos: bool = False
    """The default for files that do not set `add_bos_token`."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPERCASE, _LOWERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _make_word_pattern(letters: str, digits: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_WORD_PREFIX}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}",)


def _make_cased_word_pattern(suffix: str, digits: str) -> tuple[str]:
    words = "|".join(f"{_WORD_PREFIX}{_UPPERCASE}{upper}{_LOWERCASE}{lower}{suffix}" for upper, lower in ("*+", "+*"))
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}",)


_LLAMA_3 = _PreTokenizer(_make_word_pattern(r"\p{L}", _THREE_DIGITS), ignore_merges=True, adds_bos=True)
_PRE_TOKENIZERS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), _LLAMA_3),
    "smaug-bpe": _LLAMA_3._replace(adds_bos=False),
    "dbrx": _PreTokenizer(_LLAMA_3.patterns),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _PreTokenizer(_make_word_pattern(r"\p{L}", _DIGIT), normalizes_nfc=True)
    ),
    "qwen35": _PreTokenizer(_make_word_pattern(r"\p{L}\p{M}", _DIGIT), normalizes_nfc=True),
    **dict.fromkeys(
        ("tekken", "pixtral"), _PreTokenizer(_make_cased_word_pattern("", _DIGIT), ignore_merges=True, adds_bos=True)
    ),
    "gpt-4o": _PreTokenizer(_make_cased_word_pattern(f"{_CONTRACTION}?", _THREE_DIGITS), ignore_merges=True),
    "gpt-2": _PreTokenizer((_GPT_2_PATTERN,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((_DIGIT, _GPT_2_PATTERN))),
    "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)),
}
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# GGUF keeps one ID of the list in generation_config.json. These are the others in the supported families.
_END_TOKENS = frozenset(
    "</s> <|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|return|> <|call|> <eos> <end_of_turn> "  # noqa: SIM905
    "<turn|> <|tool_response>".split()
)


def _read_vocabulary(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Return the text and the `_TokenType` of each token."""
    tokens = list(metadata.get("tokenizer.ggml.tokens", ()))
    token_types = list(metadata.get("tokenizer.ggml.token_type") or [_TokenType.NORMAL] * len(tokens))
    if metadata.get("tokenizer.ggml.model") == "gemma4":
        # The converter demotes Gemma 4's tool and channel markers, because llama.cpp would not print them otherwise.
        token_types = [
            _TokenType.CONTROL if token_type == _TokenType.USER_DEFINED and "|" in token else token_type
            for token, token_type in zip(tokens, token_types, strict=False)
        ]
    return tokens, token_types


def list_end_tokens(metadata: Metadata) -> list[int]:
    declared = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return [token for token in declared if token is not None] + [
        index
        for index, (token, token_type) in enumerate(zip(*_read_vocabulary(metadata), strict=False))
        if token_type == _TokenType.CONTROL and token in _END_TOKENS
    ]


def _read_merges(metadata: Metadata) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in metadata.get("tokenizer.ggml.merges", ())]


def _index_tokens(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _get_pre_tokenizer(metadata: Metadata) -> _PreTokenizer:
    if (name := metadata.get("tokenizer.ggml.pre")) not in _PRE_TOKENIZERS:
        raise StartupError(
            f"The file sets tokenizer.ggml.pre={name!r}, but the supported values are {', '.join(_PRE_TOKENIZERS)}. "
            "A file without a value was converted before llama.cpp stored one, and must be converted again."
        )
    return _PRE_TOKENIZERS[name]


def _configure_byte_level(tokenizer: Tokenizer, metadata: Metadata, tokens: list[str]) -> None:
    settings = _get_pre_tokenizer(metadata)
    tokenizer.model = models.BPE(_index_tokens(tokens), _read_merges(metadata), ignore_merges=settings.ignore_merges)
    if metadata.get("tokenizer.ggml.normalizer.nfc", settings.normalizes_nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in settings.patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    tokenizer.decoder = decoders.ByteLevel()


def _derive_merges(metadata: Metadata, tokens: list[str], token_types: list[int]) -> list[tuple[str, str]]:
    """Return the merges of SentencePiece, which matches user-defined tokens first and then joins the best pair."""
    scores, vocabulary = metadata.get("tokenizer.ggml.scores") or [0] * len(tokens), set(tokens)
    ranked = sorted(
        (token_type != _TokenType.USER_DEFINED, -score, index)
        for index, (token_type, score) in enumerate(zip(token_types, scores, strict=True))
        if token_type == _TokenType.NORMAL or (token_type == _TokenType.USER_DEFINED and _SPACE in tokens[index])
    )
    return [
        (token[:split], token[split:])
        for token in (tokens[index] for *_, index in ranked)
        for split in range(len(token) - 1, 0, -1)
        if token[:split] in vocabulary and token[split:] in vocabulary
    ]


def _configure_sentencepiece(
    tokenizer: Tokenizer, metadata: Metadata, tokens: list[str], token_types: list[int]
) -> None:
    merges = _read_merges(metadata) or _derive_merges(metadata, tokens, token_types)
    unknown = tokens[token_types.index(_TokenType.UNKNOWN)] if _TokenType.UNKNOWN in token_types else None
    tokenizer.model = models.BPE(_index_tokens(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", metadata["tokenizer.ggml.model"] == "llama"):
        # As in transformers, for which chat templates are written, no space is added after a special token.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)


def _read_chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    default, names = metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_templates", ())
    named = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    return {"default": default} | named if named and default else default


def build_tokenizer(metadata: Metadata) -> Any | None:
    """Return a transformers tokenizer, or `None` if the file has no vocabulary."""
    from transformers import TokenizersBackend  # The import is slow, and the engine's process rarely needs it.

    model_name = metadata.get("tokenizer.ggml.model", "none")
    if model_name in ("none", "no_vocab"):
        return None
    tokens, token_types = _read_vocabulary(metadata)
    # The constructor copies its argument through JSON, which for a full vocabulary takes longer than building it.
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()), chat_template=_read_chat_template(metadata))
    backend, adds_bos = tokenizer.backend_tokenizer, True
    if model_name == "gpt2":
        _configure_byte_level(backend, metadata, tokens)
        adds_bos = _get_pre_tokenizer(metadata).adds_bos
    elif model_name in ("llama", "gemma4"):
        # The converter writes the spaces of user-defined tokens literally.
        tokens = [token.replace(" ", _SPACE) for token in tokens]
        _configure_sentencepiece(backend, metadata, tokens, token_types)
    else:
        raise StartupError(f"The file sets tokenizer.ggml.model={model_name!r}, but only gpt2, llama and gemma4 load.")
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type != _TokenType.USER_DEFINED)
            for token, token_type in zip(tokens, token_types, strict=True)
            if _TokenType.UNKNOWN <= token_type <= _TokenType.USER_DEFINED
        ]
    )
    for name, key in _SPECIAL_TOKEN_KEYS.items():
        if 0 <= (token_id := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens):
            tokenizer.add_special_tokens({name: AddedToken(tokens[token_id], normalized=False, special=True)})
    tokenizer.add_bos_token = metadata.get("tokenizer.ggml.add_bos_token", adds_bos)
    tokenizer.add_eos_token = metadata.get("tokenizer.ggml.add_eos_token", False)
    return tokenizer
