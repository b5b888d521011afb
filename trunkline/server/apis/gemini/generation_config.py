"""The generation settings that `generateContent` and the Interactions API share."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammar_builder import OutputFormat
from trunkline.frontend.request_params import RequestCacheOptions
from trunkline.protocol.request import SamplingParams
from trunkline.server.apis.gemini.contents import GeminiBaseModel
from trunkline.server.apis.gemini.schema_conversion import convert_schema
from trunkline.server.apis.reasoning import convert_budget_to_effort, get_reasoning_template_kwargs
from trunkline.server.apis.schemas import BoundedList, JsonObject, RequestBody, UnsupportedFields, rename_error_fields

_DYNAMIC_THINKING_BUDGET = -1
_NON_BLOCKING_THRESHOLDS = ("OFF", "BLOCK_NONE", "HARM_BLOCK_THRESHOLD_UNSPECIFIED")


class ThinkingConfig(GeminiBaseModel):
    include_thoughts: bool = False
    thinking_budget: int | None = Field(default=None, ge=_DYNAMIC_THINKING_BUDGET)
    thinking_level: str = ""

    def to_template_kwargs(self) -> JsonObject:
        level, budget = self.thinking_level.lower(), self.thinking_budget
        if level not in ("", "thinking_level_unspecified"):
            return get_reasoning_template_kwargs(level)
        if budget == _DYNAMIC_THINKING_BUDGET:
            return {"enable_thinking": True}
        return {} if budget is None else get_reasoning_template_kwargs(convert_budget_to_effort(budget))


class GenerationConfig(GeminiBaseModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        "audio_timestamp": (False,),
        "enable_affective_dialog": (False,),
        "logprobs": (0,),
        "response_format": ([],),
        "tool_choice": ("auto", "none"),
        **dict.fromkeys(("audio_config", "audio_transcription_config", "speech_config", "transcription_config"), ({},)),
        **dict.fromkeys(("image_config", "proactivity_config", "translation_config", "video_config"), ({},)),
        **dict.fromkeys(("model_selection_config", "routing_config"), ({},)),
    }

    max_output_tokens: int | None = None
    candidate_count: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    stop_sequences: BoundedList[str] = []
    response_modalities: BoundedList[Literal["TEXT"]] = []
    response_logprobs: Literal[False] = False
    response_mime_type: Literal["text/plain", "application/json", "text/x.enum"] = "text/plain"
    response_schema: JsonObject | None = None
    response_json_schema: JsonObject | None = None
    thinking_config: ThinkingConfig = ThinkingConfig()

    def to_sampling_params(self) -> SamplingParams:
        with rename_error_fields(
            max_tokens="maxOutputTokens", n="candidateCount", stop="stopSequences", top_p="topP", top_k="topK"
        ):
            return SamplingParams(
                max_tokens=self.max_output_tokens,
                n=self.candidate_count,
                stop=self.stop_sequences,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                seed=self.seed,
            )

    def get_output_format(self) -> OutputFormat | None:
        field_path = "generationConfig.responseSchema"
        schema = convert_schema(self.response_json_schema, self.response_schema, field_path)
        if self.response_mime_type != "text/x.enum":
            is_json = schema or self.response_mime_type == "application/json"
            return OutputFormat("json", schema or {"type": ["object", "array"]}, field_path) if is_json else None
        match schema:
            case {"enum": [str(), *_] as members} if all(isinstance(member, str | None) for member in members):
                return OutputFormat("choice", [member for member in members if member is not None], field_path)
        raise InvalidRequestError(field_path, "must have an enum of strings when responseMimeType is text/x.enum.")


class SafetySetting(GeminiBaseModel):
    threshold: str = "OFF"


class CacheControl(GeminiBaseModel):
    mode: str = ""


class GenerationBody(RequestBody, GeminiBaseModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        "continuation_token": (),
        "generation_output_config": ({},),
        "model_armor_config": ({},),
    }

    generation_config: GenerationConfig = GenerationConfig()
    safety_settings: BoundedList[SafetySetting] = []
    cache_control: CacheControl | str = ""

    def reject_unsupported(self, path_prefix: str = "") -> None:
        super().reject_unsupported(path_prefix)
        for index, setting in enumerate(self.safety_settings):
            if setting.threshold.upper() not in _NON_BLOCKING_THRESHOLDS:
                raise InvalidRequestError(
                    f"safetySettings[{index}].threshold", "must be OFF or BLOCK_NONE. There is no content filter."
                )

    def get_cache_options(self) -> RequestCacheOptions:
        mode = self.cache_control if isinstance(self.cache_control, str) else self.cache_control.mode
        cache_options = super().get_cache_options()
        return replace(cache_options, store=False) if mode.upper() == "OFF" else cache_options
