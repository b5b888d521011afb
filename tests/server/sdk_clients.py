"""Tool-calling clients for each official SDK. Each keeps its conversation history as that SDK's users do."""

import json
from typing import NamedTuple

import openai
import pydantic
from google.genai import types

from tests.server.harness import MODEL

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTIONS = {"weather": SCHEMA, "ping": {"type": "object", "properties": {}}}
_RESPONSE_EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)


class SdkResponse(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list
    """`(name, arguments)` pairs. `arguments` is `None` if it was truncated."""
    is_truncated: bool
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def _parse_arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def _validate_model(response):
    """Validate `response` against its model class, because the OpenAI SDK constructs objects without validation."""
    return type(response).model_validate(response.model_dump(exclude_unset=True))


class SdkClient:
    def __init__(self, server, system, stream):
        self.server, self.system, self.stream = server, system, stream
        self.history, self.tool_call_ids = [], []

    def add_tool_results(self, text):
        for tool_call_id in self.tool_call_ids:
            self.add_tool_result(tool_call_id, text)


class ChatCompletionsClient(SdkClient):
    def add_user_message(self, text):
        self.history.append({"role": "user", "content": text})

    def add_tool_result(self, tool_call_id, text):
        self.history.append({"role": "tool", "tool_call_id": tool_call_id, "content": text})

    def send_request(self, max_tokens=400, choice="auto"):
        tools = [
            {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": schema}}
            for name, schema in FUNCTIONS.items()
        ]
        fields = {
            "model": MODEL,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": tools,
        }
        fields |= {"max_tokens": max_tokens, "temperature": 0}
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}} if choice in FUNCTIONS else choice
        client = self.server.create_openai_client()
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(_validate_model(chunk))
            response = state.current_completion_snapshot
        else:
            response = _validate_model(client.chat.completions.create(**fields))
        [choice], usage = response.choices, response.usage
        message, tool_calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason in ("length", "tool_calls" if tool_calls else "stop")
        self.history.append(message.model_dump(exclude_none=True))
        self.tool_call_ids = [tool_call.id for tool_call in tool_calls]
        return SdkResponse(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(tool_call.function.name, _parse_arguments(tool_call.function.arguments)) for tool_call in tool_calls],
            choice.finish_reason == "length",
            *(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
        )


class ResponsesClient(ChatCompletionsClient):
    def add_tool_result(self, tool_call_id, text):
        self.history.append({"type": "function_call_output", "call_id": tool_call_id, "output": text})

    def send_request(self, max_tokens=400, choice="auto", **extra_fields):
        tools = [
            {"type": "function", "name": name, "description": "Asks.", "parameters": schema, "strict": False}
            for name, schema in FUNCTIONS.items()
        ]
        fields = {"model": MODEL, "instructions": self.system, "input": self.history, "tools": tools, "temperature": 0}
        fields |= {
            "max_output_tokens": max_tokens,
            "tool_choice": {"type": "function", "name": choice} if choice in FUNCTIONS else choice,
        }
        if self.stream:
            raw_events = self.server.create_openai_client().responses.create(**fields, **extra_fields, stream=True)
            events = [_RESPONSE_EVENT.validate_python(event.model_dump(exclude_unset=True)) for event in raw_events]
            response = events[-1].response
            assert events[0].type == "response.created" and [event.sequence_number for event in events] == list(
                range(len(events))
            )
            assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
            assert (
                "".join(event.delta for event in events if event.type == "response.output_text.delta")
                == response.output_text
            )
        else:
            response = _validate_model(self.server.create_openai_client().responses.create(**fields, **extra_fields))
        self.last_response, usage = response, response.usage
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        tool_calls = [item for item in response.output if item.type == "function_call"]
        self.tool_call_ids = [tool_call.call_id for tool_call in tool_calls]
        return SdkResponse(
            response.output_text,
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            [(tool_call.name, _parse_arguments(tool_call.arguments)) for tool_call in tool_calls],
            response.status == "incomplete",
            *(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
        )


class StoredResponsesClient(ResponsesClient):
    last_response = None

    def send_request(self, *arguments, **fields):
        response = super().send_request(
            *arguments, **fields, **({"previous_response_id": self.last_response.id} if self.last_response else {})
        )
        self.history = []
        return response


class MessagesClient(ChatCompletionsClient):
    def add_tool_result(self, tool_call_id, text):
        self.history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": tool_call_id, "content": text}]}
        )

    def send_request(self, max_tokens=400, choice="auto"):
        tools = [{"name": name, "description": "Asks.", "input_schema": schema} for name, schema in FUNCTIONS.items()]
        fields = {
            "model": MODEL,
            "system": self.system,
            "messages": self.history,
            "tools": tools,
            "max_tokens": max_tokens,
        }
        fields["tool_choice"] = (
            {"type": "tool", "name": choice}
            if choice in FUNCTIONS
            else {"type": {"required": "any"}.get(choice, choice)}
        )
        fields |= {
            "thinking": {"type": "adaptive"},
            "cache_control": {"type": "ephemeral"},
            "extra_body": {"temperature": 0},
        }
        client = self.server.create_anthropic_client()
        if self.stream:
            with client.messages.stream(**fields) as stream:
                response = stream.get_final_message()
        else:
            response = client.messages.create(**fields)
        usage, tool_calls = response.usage, [block for block in response.content if block.type == "tool_use"]
        assert response.stop_reason in ("max_tokens", "tool_use" if tool_calls else "end_turn")
        self.history.append(
            {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in response.content]}
        )
        self.tool_call_ids = [tool_call.id for tool_call in tool_calls]
        return SdkResponse(
            "".join(block.text for block in response.content if block.type == "text"),
            "".join(block.thinking for block in response.content if block.type == "thinking" and block.signature),
            [(tool_call.name, tool_call.input) for tool_call in tool_calls],
            response.stop_reason == "max_tokens",
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            *(usage.cache_read_input_tokens, usage.output_tokens),
        )


class GeminiClient(SdkClient):
    def add_user_message(self, text):
        self.history.append(types.UserContent(text))

    def add_tool_result(self, tool_call_id, text):
        self.history.append(types.UserContent(types.Part.from_function_response(name="any", response={"result": text})))

    def send_request(self, max_tokens=400, choice="auto"):
        functions = [
            {"name": name, "description": "Asks.", "parameters_json_schema": schema}
            for name, schema in FUNCTIONS.items()
        ]
        calling_config = {"mode": {"auto": "AUTO", "none": "NONE"}.get(choice, "ANY")}
        config = {"system_instruction": self.system, "tools": [{"function_declarations": functions}], "temperature": 0}
        config |= {"max_output_tokens": max_tokens, "thinking_config": {"include_thoughts": True}}
        config["tool_config"] = {
            "function_calling_config": calling_config
            | ({"allowed_function_names": [choice]} if choice in FUNCTIONS else {})
        }
        client, fields = (
            self.server.create_gemini_client(),
            {"model": MODEL, "contents": self.history, "config": config},
        )
        chunks = (
            list(client.models.generate_content_stream(**fields))
            if self.stream
            else [client.models.generate_content(**fields)]
        )
        self.history += (contents := [chunk.candidates[0].content for chunk in chunks])
        parts, usage = [part for content in contents for part in content.parts], chunks[-1].usage_metadata
        tool_calls = [part.function_call for part in parts if part.function_call]
        self.tool_call_ids = [tool_call.id for tool_call in tool_calls]
        return SdkResponse(
            "".join(part.text or "" for part in parts if not part.thought),
            "".join(part.text for part in parts if part.thought),
            [(tool_call.name, tool_call.args) for tool_call in tool_calls],
            chunks[-1].candidates[0].finish_reason == "MAX_TOKENS",
            *(
                usage.prompt_token_count,
                usage.cached_content_token_count,
                usage.total_token_count - usage.prompt_token_count,
            ),
        )


SDK_CLIENTS = {
    "chat": ChatCompletionsClient,
    "responses": ResponsesClient,
    "stored responses": StoredResponsesClient,
    "messages": MessagesClient,
    "gemini": GeminiClient,
}
