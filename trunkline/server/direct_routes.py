"""Calls the endpoints that take a JSON body, without FastAPI's request handler.

That handler parses and validates the body on the event loop, and it costs more than all the rest of a short request.
FastAPI still declares these routes, generates their OpenAPI schema and serves all other routes.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

from fastapi import FastAPI
from fastapi.routing import APIRoute, RouteContext, iter_route_contexts
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.errors import TrunklineError
from trunkline.server.http.body_parser import validate_body
from trunkline.server.http.errors import ErrorResponse, render_error_response
from trunkline.server.request_context import CurrentRequestContext, RequestContext
from trunkline.server.state import CurrentServerState


@dataclass(frozen=True)
class DirectRoute:
    """A route whose endpoint takes `body`, either `context` or `state`, and only string parameters otherwise."""

    route: APIRoute
    path_pattern: re.Pattern[str]
    endpoint: Callable[..., Awaitable[Any]]
    body_model: type[BaseModel]
    query_names: tuple[str, ...]
    takes_context: bool


def find_direct_route(route_context: RouteContext) -> DirectRoute | None:
    route = route_context.original_route
    if not isinstance(route, APIRoute) or route.body_field is None:
        return None
    hints = get_type_hints(route.endpoint, include_extras=True)
    hints.pop("return", None)
    body_model, takes_context = hints.pop("body", None), hints.get("context") == CurrentRequestContext
    if body_model is None or not (takes_context or hints.get("state") == CurrentServerState):
        return None
    del hints["context" if takes_context else "state"]
    if any(hint is not str for hint in hints.values()):
        return None
    path_pattern = route_context.path_regex
    query_names = tuple(hints.keys() - path_pattern.groupindex)
    return DirectRoute(route, path_pattern, route.endpoint, body_model, query_names, takes_context)


class DirectRouteMiddleware:
    """This must run inside `ConnectionGuard`, which reads the body."""

    def __init__(self, app: ASGIApp, application: FastAPI) -> None:
        self._app, self._state = app, application.state.server_state
        self._fixed_routes: dict[tuple[str, str | None], DirectRoute] = {}
        self._parameterized_routes: list[tuple[str, DirectRoute]] = []
        for route_context in iter_route_contexts(application.routes):
            if route := find_direct_route(route_context):
                for method in route_context.methods or ():
                    if route.path_pattern.groups:
                        self._parameterized_routes.append((method, route))
                    else:
                        self._fixed_routes[method, route_context.path] = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (match := self._match_route(scope["method"], scope["path"])) is None:
            return await self._app(scope, receive, send)
        route, arguments = match
        scope["route"] = route.route
        if route.query_names:
            query = Request(scope).query_params
            arguments |= {name: query[name] for name in route.query_names if name in query}
        context = None
        try:
            try:
                context = RequestContext(self._state, scope["state"]["principal"], route.route.name)
                response = await _call_endpoint(route, context, (await receive())["body"], arguments)
            except TrunklineError as error:
                response = render_error_response(scope, ErrorResponse.from_exception(error))
            return await response(scope, receive, send)
        finally:
            if context:
                context.close()

    def _match_route(self, method: str, path: str) -> tuple[DirectRoute, dict[str, str]] | None:
        if route := self._fixed_routes.get((method, path)):
            return route, {}
        for route_method, route in self._parameterized_routes:
            if route_method == method and (match := route.path_pattern.match(path)):
                return route, match.groupdict()
        return None


async def _call_endpoint(
    route: DirectRoute, context: RequestContext, data: bytes, arguments: dict[str, str]
) -> Response:
    await context.admit_body(len(data))
    body = await context.convert_input(validate_body, route.body_model, data)
    dependency: dict[str, Any] = {"context": context} if route.takes_context else {"state": context.state}
    result = await route.endpoint(body=body, **dependency, **arguments)
    return result if isinstance(result, Response) else await context.render_json(lambda: result)
