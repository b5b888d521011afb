"""POST /infill: llama.cpp's route for code completion."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammar_builder import GrammarSpec
from trunkline.frontend.infill import ContextFile
from trunkline.frontend.input_processor import TokenizedRequest
from trunkline.frontend.request_params import RequestCacheOptions
from trunkline.protocol.cache_control import Namespace
from trunkline.server.apis.openai.schemas import GenerationRequest
from trunkline.server.apis.schemas import ApiBaseModel, BoundedList, rename_error_fields
from trunkline.server.http.errors import ErrorResponse
from trunkline.server.http.serialization import Json, JsonResponse, create_sse_response, format_sse_event, generate_id
from trunkline.server.request_context import MAX_REQUEST_TOKENS, CurrentRequestContext, RequestContext

router = APIRouter()


class InputFile(ApiBaseModel):
    filename: str = "file"
    text: str


class InfillRequest(GenerationRequest):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: BoundedList[InputFile] = []
    prompt: str = ""
    """The rest of the prefix. Editors send the current line here."""
    n_indent: int = Field(0, ge=0, le=1024)
    t_max_predict_ms: float = 0
    response_fields: BoundedList[str] = []
    samplers: BoundedList[str] = []
    """It has no effect, but editors always send it."""


class _InfillWriter:
    def __init__(self, context: RequestContext, body: InfillRequest, model: str) -> None:
        self._context, self._body, self._model = context, body, model
        self._start_time, self._first_token_time = time.monotonic(), 0.0
        self._stop_type, self._stop_string = "limit", ""
        self._outdented_line = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=\S)") if body.n_indent else None

    async def stream_text(self) -> AsyncIterator[str]:
        """Yield the text, up to the first line that has less indentation or that starts after the time limit."""
        # The indentation of an unfinished line is withheld, because the line may end the response.
        pending_text, time_limit = "", self._body.t_max_predict_ms / 1000
        async for batch in self._context.stream_deltas():
            for _, delta in batch:
                self._first_token_time = self._first_token_time or time.monotonic()
                pending_text += delta.text
                if delta.finish_reason == "stop":
                    self._stop_type, self._stop_string = "word" if delta.stop_string else "eos", delta.stop_string or ""
            match = self._outdented_line.search(pending_text) if self._outdented_line else None
            is_late = self._first_token_time and 0 < time_limit < time.monotonic() - self._first_token_time
            if match or (is_late and any("\n" in delta.text for _, delta in batch)):
                self._stop_type, self._stop_string = "limit", ""
                self._context.stats.close("length")
                self._context.output_processor.close()
                yield pending_text[: (match.start() if match else pending_text.rindex("\n")) + 1]
                return
            text = re.sub(r"\n[ \t]*\Z", "", pending_text) if self._outdented_line else pending_text
            pending_text = pending_text[len(text) :]
            yield text
        yield pending_text

    def serialize_result(self, text: str) -> Json:
        stats, now = self._context.stats, time.monotonic()
        usage = stats.usage
        timings: Json = {"cache_n": usage.cached_tokens}
        for phase, token_count, seconds in (
            ("prompt", usage.prompt_tokens - usage.cached_tokens, self._first_token_time - self._start_time),
            ("predicted", usage.output_tokens, now - self._first_token_time),
        ):
            timings |= {
                f"{phase}_n": token_count,
                f"{phase}_ms": 1000 * seconds,
                f"{phase}_per_token_ms": 1000 * seconds / max(1, token_count),
                f"{phase}_per_second": token_count / max(1e-9, seconds),
            }
        result = {
            "content": text,
            "stop": True,
            "stop_type": self._stop_type,
            "stopping_word": self._stop_string,
            "model": self._model,
            "tokens_predicted": usage.output_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
            "timings": timings,
            "prompt_cache": stats.prompt_cache,
        }
        fields_by_path = result | {f"timings/{name}": value for name, value in timings.items()}
        paths = self._body.response_fields
        return {path: fields_by_path[path] for path in paths if path in fields_by_path} if paths else result

    async def stream_events(self) -> AsyncIterator[str]:
        async for text in self.stream_text():
            yield format_sse_event({"content": text, "stop": False}) if text else ""
        yield format_sse_event(self.serialize_result(""))


async def tokenize_infill_prompts(
    context: RequestContext,
    prefixes: Sequence[str],
    suffix: str,
    cache_options: RequestCacheOptions,
    grammar: GrammarSpec | None = None,
    *,
    context_files: Sequence[ContextFile] = (),
) -> list[TokenizedRequest]:
    """Return a fill-in-the-middle prompt for each of `prefixes`."""
    owner = Namespace(context.principal.tenant, context.principal.subtenant)

    def encode_prompts() -> list[TokenizedRequest]:
        prompts, token_count = [], 0
        for prefix in prefixes:
            tokenized = context.state.infill_encoder.encode(prefix, suffix, cache_options, owner, context_files)
            prompts.append(replace(tokenized, grammar=grammar))
            if (token_count := token_count + len(tokenized.prompt.tokens)) > MAX_REQUEST_TOKENS:
                raise InvalidRequestError(
                    "suffix", f"the prompts may have at most {MAX_REQUEST_TOKENS:,} tokens in total."
                )
        return prompts

    # Every prompt repeats the suffix, so a small body can be a large input.
    context.has_small_input &= len(prefixes) == 1
    return await context.convert_input(encode_prompts)


@router.post("/infill", name="infill")
async def create_infill(body: InfillRequest, context: CurrentRequestContext) -> Response:
    state, cache_options = context.state, body.get_cache_options()
    writer = _InfillWriter(context, body, state.resolve_model_name(body.model))
    params = state.infill_encoder.add_stop_tokens(body.to_sampling_params())
    if params.n != 1:
        raise InvalidRequestError("n", "must be 1.")
    if output_format := body.get_output_format():
        raise InvalidRequestError(output_format.field_path, "is not supported. Omit it.")
    prefix, files = (
        body.input_prefix + body.prompt,
        [ContextFile(file.filename, file.text) for file in body.input_extra],
    )
    with rename_error_fields(suffix="input_suffix"):
        prompts = await tokenize_infill_prompts(
            context, [prefix], body.input_suffix, cache_options, context_files=files
        )
    await context.submit_prompts(generate_id("infill-"), prompts, params, cache_options)
    if body.stream:
        return create_sse_response(
            writer.stream_events(),
            lambda: ": keep-alive\n\n",
            lambda error: format_sse_event(ErrorResponse.from_exception(error).to_json("openai")),
        )
    return JsonResponse(writer.serialize_result("".join([text async for text in writer.stream_text()])))
