"""GET /v1/models, in the response format of OpenAI, Anthropic or Gemini."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request

from trunkline.server.http.errors import ApiProtocol, detect_api_protocol
from trunkline.server.http.serialization import Json
from trunkline.server.state import CurrentServerState, ServerState

router = APIRouter()


def _get_pooling_limits(state: ServerState) -> dict[str, int]:
    """Return the context length of the embedding model and the reranker, by name."""
    models = (model for model in state.pooling_models.values() if model.name not in state.options.model_names)
    return {model.name: model.info.max_model_len for model in models}


def _build_model_card(state: ServerState, name: str, api: ApiProtocol) -> Json:
    max_model_len = _get_pooling_limits(state).get(name, state.max_model_len)
    if api == "gemini":
        methods = ["generateContent", "countTokens", "createCachedContent"]
        limits = {"inputTokenLimit": max_model_len, "outputTokenLimit": max_model_len}
        return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods, **limits}
    if api == "anthropic":
        created = datetime.fromtimestamp(state.start_time, UTC).isoformat()
        fields = {"display_name": name, "created_at": created, "lifecycle": "active", "max_input_tokens": max_model_len}
        return {"id": name, "type": "model", **fields}
    return {
        "id": name,
        "object": "model",
        "created": state.start_time,
        "owned_by": "trunkline",
        "max_model_len": max_model_len,
    }


@router.get("/v1/models")
@router.get("/v1beta/models", include_in_schema=False)
async def list_models(request: Request, state: CurrentServerState) -> Json:
    api, names = detect_api_protocol(request.scope), state.options.model_names
    if api == "openai":
        names = [*names, *_get_pooling_limits(state)]
    cards = [_build_model_card(state, name, api) for name in names]
    if api == "anthropic":
        return {"data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"models": cards} if api == "gemini" else {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}")
@router.get("/v1beta/models/{name:path}", include_in_schema=False)
async def retrieve_model(name: str, request: Request, state: CurrentServerState) -> Json:
    name = name if name in _get_pooling_limits(state) else state.resolve_model_name(name)
    return _build_model_card(state, name, detect_api_protocol(request.scope))
