"""The health check, and the tokenizer routes, which use vLLM's request and response formats."""

from typing import ClassVar

from fastapi import APIRouter

from trunkline.errors import InvalidRequestError, PromptTooLongError
from trunkline.frontend.chat.renderer import ChatTemplateParams
from trunkline.frontend.request_params import ChatRequestParams
from trunkline.protocol.request import SamplingParams
from trunkline.server.apis.openai.messages import Message, Tool, parse_conversation
from trunkline.server.apis.schemas import BoundedList, RequestBody, TokenIds, ToolList, UnsupportedFields
from trunkline.server.http.authentication import HEALTH_PATH
from trunkline.server.http.serialization import JsonResponse
from trunkline.server.request_context import MAX_TOKENIZE_TOKENS, CurrentRequestContext
from trunkline.server.state import CurrentServerState

router = APIRouter(default_response_class=JsonResponse)


class TokenizeRequest(RequestBody):
    unsupported_fields: ClassVar[UnsupportedFields] = {"chat_template": (), "return_token_strs": (False,)}

    prompt: str | None = None
    messages: BoundedList[Message] | None = None
    tools: ToolList[Tool] = []
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class DetokenizeRequest(RequestBody):
    tokens: TokenIds


@router.get(HEALTH_PATH)
async def check_health(state: CurrentServerState) -> dict[str, str]:
    state.engine.check_alive()
    return {"status": "ok"}


@router.post("/tokenize")
async def tokenize_prompt(body: TokenizeRequest, context: CurrentRequestContext) -> JsonResponse:
    state = context.state
    state.resolve_model_name(body.model)
    body.reject_unsupported()
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("prompt", "specify exactly one of prompt and messages.")
    try:
        if body.prompt is None:
            template_params = ChatTemplateParams(
                body.chat_template_kwargs, body.add_generation_prompt, body.continue_final_message
            )
            chat_params = ChatRequestParams(
                await context.convert_input(parse_conversation, body.messages or [], body.tools),
                SamplingParams(),
                body.get_cache_options(),
                template_params,
            )
            tokens = await context.tokenize_chat(chat_params)
        else:
            encode = state.tokenizer.encode
            tokens = await context.convert_input(
                encode, body.prompt, MAX_TOKENIZE_TOKENS, add_special_tokens=body.add_special_tokens
            )
    except PromptTooLongError as error:
        raise InvalidRequestError(
            error.field, f"exceeds the tokenization limit of {MAX_TOKENIZE_TOKENS} tokens."
        ) from None
    return await context.render_json(
        lambda: {"count": len(tokens), "max_model_len": state.max_model_len, "tokens": tokens}
    )


@router.post("/detokenize")
async def detokenize_tokens(body: DetokenizeRequest, context: CurrentRequestContext) -> JsonResponse:
    state = context.state
    state.resolve_model_name(body.model)
    state.tokenizer.require_hf_tokenizer("tokens")
    await context.convert_input(state.engine.engine_info.check_token_ids, "tokens", body.tokens)
    return await context.render_json(lambda: {"prompt": state.tokenizer.decode(body.tokens)})
