"""OpenAI's cache fields, and Anthropic's `cache_control`, which some clients also send to the OpenAI routes."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from trunkline.frontend.chat.conversation import Conversation, ConversationItem
from trunkline.frontend.request_params import RequestCacheOptions
from trunkline.server.apis.schemas import ApiBaseModel, CacheControlField, Duration, RequestBody

DEFAULT_TTL_SECONDS = 1800.0
MAX_BREAKPOINTS = 4


class Breakpoint(ApiBaseModel):
    ttl: Duration | None = None


class CacheableItem(ApiBaseModel):
    prompt_cache_breakpoint: Breakpoint | None = None
    cache_control: CacheControlField | None = None

    def add_breakpoint(self, conversation: Conversation, item: ConversationItem, default_ttl: float) -> None:
        if marker := self.prompt_cache_breakpoint or self.cache_control:
            conversation.breakpoints = [*conversation.breakpoints, (item, marker.ttl or default_ttl)][-MAX_BREAKPOINTS:]


class PromptCacheOptions(ApiBaseModel):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: Duration = DEFAULT_TTL_SECONDS
    prewarm: bool = False
    comparison_response_id: str | None = None


class OpenAiRequestBody(RequestBody):
    prompt_cache_key: str = Field("", max_length=1024)
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    cache_control: CacheControlField | None = None

    @property
    def breakpoint_ttl(self) -> float:
        return self.prompt_cache_options.ttl if self.prompt_cache_options else DEFAULT_TTL_SECONDS

    def get_cache_options(self) -> RequestCacheOptions:
        cache_options, options, retention = (
            super().get_cache_options(),
            self.prompt_cache_options,
            self.prompt_cache_retention,
        )
        implicit_marker = options if options and options.mode == "implicit" else self.cache_control
        return replace(
            cache_options,
            ttl=cache_options.ttl or (implicit_marker.ttl if implicit_marker else None),
            store_only_to_breakpoints=options is not None and options.mode == "explicit",
            max_age=86_400 if retention == "24h" else cache_options.max_age,
            to_disk=retention in (None, "24h"),
            group=self.prompt_cache_key,
        )
