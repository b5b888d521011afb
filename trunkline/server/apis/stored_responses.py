"""Retrieval of a stored response, which the Responses and Interactions APIs share."""

from trunkline.protocol.cache_control import Namespace
from trunkline.server.http.serialization import JsonResponse, encode_large_json
from trunkline.server.state import ServerState
from trunkline.server.storage.response_store import load_response
from trunkline.server.tenants import Principal


async def render_stored_response(
    state: ServerState, principal: Principal, response_id: str, field_path: str
) -> JsonResponse:
    """Load and serialize a response. It may be as large as a request body, so it counts as one."""
    owner = Namespace(principal.tenant, principal.subtenant)
    async with state.large_body_semaphore.acquire(owner):
        response = (await load_response(state, principal, response_id, field_path))["response"]
        return JsonResponse(await state.thread_pool.run_blocking(owner, lambda: encode_large_json(response)))
