"""Request fields shared by OpenAI's generation routes."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammar_builder import OutputFormat
from trunkline.protocol.request import MAX_STOP_TOKEN_IDS, SamplingParams
from trunkline.server.apis.openai.cache_fields import OpenAiRequestBody
from trunkline.server.apis.openai.unsupported_fields import UNSUPPORTED_GENERATION_FIELDS
from trunkline.server.apis.schemas import (
    ApiBaseModel,
    BoundedList,
    JsonObject,
    TextOrList,
    UnsupportedFields,
    rename_error_fields,
)

Choices = Annotated[BoundedList[str], Field(min_length=1)]


class NamedSchema(ApiBaseModel):
    schema_: JsonObject | None = Field(None, alias="schema")
    description: str = ""
    strict: bool | None = None

    def get_described_schema(self) -> JsonObject | None:
        """Return the schema with the format's description added to its own, which is what a template renders."""
        if self.schema_ is None or not self.description:
            return self.schema_
        return self.schema_ | {"description": f"{self.description}\n{self.schema_.get('description', '')}".strip()}


class ResponseFormat(NamedSchema):
    """Chat Completions nests the schema under `json_schema`; Responses puts it at the top level."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_output_format(self, field_path: str) -> OutputFormat | None:
        schema = (self.json_schema or self).get_described_schema()
        if self.type == "json_schema" and schema is None:
            raise InvalidRequestError(field_path, "schema is required when type is json_schema.")
        if self.type == "text":
            return None
        # Clients of other servers omit `strict` and expect enforcement, so only an explicit false loosens the schema.
        strict = (self.json_schema or self).strict is not False
        return OutputFormat("json", {"type": "object"} if schema is None else schema, field_path, strict)


class StructuredOutputs(ApiBaseModel):
    """vLLM's `structured_outputs` field."""

    unsupported_fields: ClassVar[UnsupportedFields] = {
        "disable_additional_properties": (False,),
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    schema_: JsonObject | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


class StreamOptions(ApiBaseModel):
    include_usage: bool = False


class GenerationRequest(OpenAiRequestBody):
    unsupported_fields: ClassVar[UnsupportedFields] = UNSUPPORTED_GENERATION_FIELDS

    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = Field(default_factory=dict, max_length=1 << 16, fail_fast=True)
    seed: int | None = None
    stop: TextOrList[str] = ""
    stop_token_ids: list[StrictInt] = Field(default_factory=list, max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    min_tokens: int = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    # The remaining fields are llama.cpp's.
    n_predict: int | None = Field(None, ge=-1)
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    json_schema: JsonObject | None = None

    def _get_max_tokens(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        if self.n_predict is None:
            return self.max_tokens
        return None if self.n_predict == -1 else self.n_predict

    def _get_repetition_penalty(self) -> float | None:
        penalty = self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        if self.repeat_penalty not in (None, penalty):
            raise InvalidRequestError("repeat_penalty", "must equal repetition_penalty if both are set.")
        if self.repeat_last_n == 0:
            return 1.0
        if self.repeat_last_n != -1 and penalty not in (None, 1):
            raise InvalidRequestError("repeat_last_n", "must be -1 or 0. The penalty covers the whole context.")
        return penalty

    def to_sampling_params(self, **overrides: Any) -> SamplingParams:
        self.reject_unsupported()
        values: dict[str, Any] = {
            "max_tokens": self._get_max_tokens(),
            "n": self.n,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self._get_repetition_penalty(),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "seed": self.seed,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "skip_special_tokens": self.skip_special_tokens,
            "priority": self.priority,
            "min_tokens": self.min_tokens,
        }
        penalty_field = "repetition_penalty" if self.repeat_penalty is None else "repeat_penalty"
        with rename_error_fields(repetition_penalty=penalty_field):
            return SamplingParams(**values | overrides)

    def get_output_format(self, *other_formats: OutputFormat | None) -> OutputFormat | None:
        structured = self.structured_outputs or StructuredOutputs()
        candidates: list[tuple[Any, Any, str]] = [
            ("json", {"type": "object"} if structured.json_object else structured.schema_, "structured_outputs.json"),
            ("regex", structured.regex, "structured_outputs.regex"),
            ("choice", structured.choice, "structured_outputs.choice"),
            ("json", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("json", self.json_schema, "json_schema"),
        ]
        formats = [OutputFormat(*entry) for entry in candidates if entry[1] is not None]
        formats += filter(
            None,
            [
                self.response_format.to_output_format("response_format") if self.response_format else None,
                *other_formats,
            ],
        )
        if len(formats) > 1:
            raise InvalidRequestError(formats[1].field_path, f"cannot be combined with {formats[0].field_path}.")
        return formats[0] if formats else None
