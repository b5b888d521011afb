"""Tokenizes and validates the inputs of an embedding model or a reranker."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from trunkline.errors import InvalidRequestError
from trunkline.frontend.tokenizer.wrapper import replace_lone_surrogates
from trunkline.protocol.pooling import PoolingInfo, PoolingInput, PoolingTask

DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_FOREIGN_IDS_HINT = (
    "Use this model's tokenizer, with its special tokens. LangChain sends OpenAI's token ids unless it has "
    "check_embedding_ctx_length=False."
)
_MAX_TYPICAL_CHARACTERS_PER_TOKEN = 16
# An upper bound on the number of tokens that cutting a text can change.
_MAX_TOKENS_PER_CUT = 64


def split_token_budget(query_length: int, document_length: int, budget: int) -> tuple[int, int]:
    """Return how many tokens of each text fit in `budget`, if the longer one is shortened first."""
    if query_length <= document_length:
        query_length = min(query_length, max(budget // 2, budget - document_length))
        return query_length, budget - query_length
    return split_token_budget(document_length, query_length, budget)[::-1]


class PoolingTokenizer:
    """Each method takes `max_tokens`, the length to which inputs are truncated. With `None`, a long one is an error."""

    def __init__(self, task: PoolingTask, info: PoolingInfo) -> None:
        self._info, self._tokenizer = info, Tokenizer.from_str(info.tokenizer_json)
        # A document must not end the turn of the reranker's prompt and answer in the model's place.
        self._tokenizer.encode_special_tokens = info.is_decoder and task == "rerank"

    def tokenize_texts(self, texts: list[str], prompt_name: str | None, max_tokens: int | None) -> list[PoolingInput]:
        prompt, (prefix, _, suffix) = self._get_prompt(prompt_name), self._info.template
        budget, inputs = self._get_text_budget(max_tokens), []
        for index, tokens in enumerate(self._encode_texts([prompt + text for text in texts])):
            self._check_length(f"input[{index}]", len(tokens) + len(prefix) + len(suffix), max_tokens)
            kept = [*prefix, *tokens[:budget], *suffix]
            inputs.append(PoolingInput(kept, len(kept), prompt))
        return inputs

    def validate_token_ids(self, sequences: list[list[int]], max_tokens: int | None) -> list[PoolingInput]:
        """Require the model's special tokens: another tokenizer's ids lack them, and would be read as other text."""
        (prefix, _, suffix), budget, inputs = self._info.template, self._get_text_budget(max_tokens), []
        for index, tokens in enumerate(sequences):
            field, text_tokens = f"input[{index}]", tokens[len(prefix) : len(tokens) - len(suffix)]
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab_size:
                raise InvalidRequestError(
                    field, f"token ids must be from 0 to {self._info.vocab_size - 1}. {_FOREIGN_IDS_HINT}"
                )
            self._check_length(field, len(tokens), max_tokens)
            if tokens != [*prefix, *text_tokens, *suffix]:
                raise InvalidRequestError(
                    field, f"token ids must start with {[*prefix]} and end with {[*suffix]}. {_FOREIGN_IDS_HINT}"
                )
            inputs.append(PoolingInput(kept := [*prefix, *text_tokens[:budget], *suffix], len(kept)))
        return inputs

    def tokenize_pairs(
        self, query: str, documents: list[str], instruction: str | None, max_tokens: int | None
    ) -> list[PoolingInput]:
        if self._info.is_decoder:
            # No token spans the colon and the space, so the query is tokenized once.
            query = f"<Instruct>: {instruction or DEFAULT_INSTRUCTION}\n<Query>: {query}\n<Document>:"
            documents = [f" {document}" for document in documents]
        elif instruction:
            raise InvalidRequestError("instruction", "is supported only by Qwen3's rerankers.")
        query_tokens, *tokenized = self._encode_texts([self._get_prompt(None) + query, *documents])
        (prefix, separator, suffix), budget = self._info.template, self._get_text_budget(max_tokens)
        template_length, inputs = len(prefix) + len(separator) + len(suffix), []
        if self._info.is_decoder and len(query_tokens) >= budget:
            raise InvalidRequestError("query", f"leaves no tokens for a document: the limit for both is {budget}.")
        for index, tokens in enumerate(tokenized):
            self._check_length(f"documents[{index}]", template_length + len(query_tokens) + len(tokens), max_tokens)
            query_length, document_length = (
                (len(query_tokens), budget - len(query_tokens))
                if self._info.is_decoder
                else split_token_budget(len(query_tokens), len(tokens), budget)
            )
            first_segment = [*prefix, *query_tokens[:query_length], *separator]
            inputs.append(PoolingInput([*first_segment, *tokens[:document_length], *suffix], len(first_segment)))
        return inputs

    def _get_prompt(self, name: str | None) -> str:
        prompts = self._info.prompts
        if name is not None and name not in prompts:
            raise InvalidRequestError("prompt_name", f"must be one of this model's prompts: {sorted(prompts)}.")
        return prompts.get(name or self._info.default_prompt_name or "", "")

    def _get_text_budget(self, max_tokens: int | None) -> int:
        template_length = sum(map(len, self._info.template))
        if (budget := (max_tokens or self._info.max_model_len) - template_length) < 1:
            raise InvalidRequestError("truncate_prompt_tokens", f"must exceed the {template_length} special tokens.")
        return budget

    def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize `texts`. The tokens of a text that is far too long may be those of its beginning only."""

        def encode_batch(batch: list[str]) -> list[list[int]]:
            encodings = self._tokenizer.encode_batch_fast(
                [*map(replace_lone_surrogates, batch)], add_special_tokens=False
            )
            return [encoding.ids for encoding in encodings]

        enough_tokens = self._info.max_model_len + _MAX_TOKENS_PER_CUT
        max_characters = enough_tokens * _MAX_TYPICAL_CHARACTERS_PER_TOKEN
        return [
            encode_batch([text])[0] if len(text) > max_characters and len(tokens) < enough_tokens else tokens
            for text, tokens in zip(texts, encode_batch([text[:max_characters] for text in texts]), strict=True)
        ]

    def _check_length(self, field: str, token_count: int, max_tokens: int | None) -> None:
        if not token_count:
            raise InvalidRequestError(field, "must not be empty.")
        if max_tokens is None and token_count > self._info.max_model_len:
            # Clients detect a context overflow by the phrase "maximum context length is".
            raise InvalidRequestError(
                field,
                f"This model's maximum context length is {self._info.max_model_len} tokens, but the input has at least "
                f'{token_count}. Shorten it, or set "truncate": true.',
            )
