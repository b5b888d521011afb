"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field, Tag
from starlette.responses import Response

from trunkline.errors import InvalidRequestError
from trunkline.frontend.detokenizer import Completion
from trunkline.frontend.grammar_builder import build_grammar
from trunkline.frontend.tokenizer.wrapper import replace_lone_surrogates
from trunkline.protocol.outputs import Logprobs
from trunkline.server.apis.infill import tokenize_infill_prompts
from trunkline.server.apis.openai.completion_output import create_completion_response
from trunkline.server.apis.openai.schemas import GenerationRequest
from trunkline.server.apis.schemas import MAX_PROMPTS, Text, TokenIds, discriminate_by_shape
from trunkline.server.http.serialization import Json, generate_id
from trunkline.server.request_context import CurrentRequestContext, RequestContext

MAX_ECHO_ENTRIES = 1 << 22
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

router = APIRouter()


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        Text
        | Annotated[list[str], Field(max_length=MAX_PROMPTS, fail_fast=True), Tag("<list>")]
        | Annotated[TokenIds, Tag("<ids>")]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True), Tag("<lists of ids>")],
        discriminate_by_shape("text, token ids, or a list of either"),
    ]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str = ""


class _TextChoiceSerializer:
    response_object_type = chunk_object_type = "text_completion"

    def __init__(self, context: RequestContext, body: CompletionRequest, prompts: list[str | list[int]]) -> None:
        self._output_processor = context.output_processor
        self._tokenizer = context.state.tokenizer
        self._body = body
        self._prompts = prompts
        self._text_offsets: dict[int, int] = {}

    def serialize_fields(self, choice_index: int, delta: Completion, *, streamed: bool) -> Json:
        text, tokens = delta.text, delta.token_ids
        entries: list[Logprobs | None] = [*delta.logprobs]
        if self._body.echo and choice_index not in self._text_offsets:
            index = choice_index // self._output_processor.choices_per_prompt
            prompt, prompt_output = self._prompts[index], self._output_processor.prompts[index]
            echoed_text = replace_lone_surrogates(prompt) if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            # The tokenizer may have prepended a BOS token or a space to the text.
            self._text_offsets[choice_index] = len(echoed_text) - sum(
                map(self._count_characters, prompt_output.token_ids)
            )
            text, tokens = echoed_text + text, [*prompt_output.token_ids, *tokens]
            entries = [None, *(prompt_output.logprobs or ()), *entries]
        return {
            "text": text,
            "logprobs": None
            if self._body.logprobs is None
            else self._serialize_logprobs(choice_index, tokens, entries),
        }

    def _count_characters(self, token: int) -> int:
        return len(self._tokenizer.get_token_bytes(token).translate(None, _CONTINUATION_BYTES))

    def _serialize_logprobs(self, choice_index: int, tokens: Sequence[int], entries: list[Logprobs | None]) -> Json:
        get_token_text, offset, offsets = self._tokenizer.get_token_text, self._text_offsets.get(choice_index, 0), []
        for token in tokens:
            offsets.append(max(0, offset))
            offset += self._count_characters(token)
        self._text_offsets[choice_index] = offset
        return {
            "tokens": [get_token_text(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": (
                entry and {get_token_text(token): value for token, value in [*entry.top, (entry.token, entry.logprob)]}
                for entry in entries
            ),
            "text_offset": offsets,
        }


@router.post("/v1/completions", name="completions")
async def create_completion(body: CompletionRequest, context: CurrentRequestContext) -> Response:
    model = context.state.resolve_model_name(body.model)
    params = await context.convert_input(
        body.to_sampling_params, logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
    )
    is_single_prompt = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_single_prompt else body.prompt
    if len(prompts) * params.n > MAX_PROMPTS:
        raise InvalidRequestError(
            "n", f"the number of prompts ({len(prompts)}) * n ({params.n}) must be at most {MAX_PROMPTS}."
        )
    context.reserve_sequences(len(prompts) * params.n)
    # Each choice repeats its prompt in the response.
    context.has_small_input &= not body.echo
    output_format, cache_options = await context.convert_input(body.get_output_format), body.get_cache_options()
    grammars = [build_grammar(None, {}, output_format)] if output_format else []
    if body.suffix:
        if body.echo or not isinstance(prompts[0], str):
            raise InvalidRequestError("suffix", "requires a prompt of text, and cannot be combined with echo.")
        tokenized_prompts = await tokenize_infill_prompts(context, prompts, body.suffix, cache_options, *grammars)
        params = context.state.infill_encoder.add_stop_tokens(params)
    else:
        tokenized_prompts = await context.tokenize_raw_prompts(
            prompts, cache_options, grammars, add_special_tokens=body.add_special_tokens
        )
    if (
        body.echo
        and sum(len(prompt.prompt.tokens) for prompt in tokenized_prompts) * params.n * (1 + (body.logprobs or 0))
        > MAX_ECHO_ENTRIES
    ):
        raise InvalidRequestError("echo", f"prompt tokens * n * (1 + logprobs) must be at most {MAX_ECHO_ENTRIES}.")
    await context.submit_prompts(
        generate_id("cmpl-"),
        tokenized_prompts,
        params,
        cache_options,
        output_format.field_path if output_format else "",
    )
    serializer = _TextChoiceSerializer(context, body, prompts)
    return await create_completion_response(context, body, model, serializer, echoes_prompt=body.echo)
