"""Schemas for the Responses API's input items and tools, and their conversion to a `Conversation`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from trunkline.errors import InvalidRequestError
from trunkline.frontend.chat.conversation import Conversation, ConversationItem, serialize_tool
from trunkline.frontend.tool_use import qualify_tool_name
from trunkline.server.apis.openai.cache_fields import DEFAULT_TTL_SECONDS, MAX_BREAKPOINTS, CacheableItem
from trunkline.server.apis.openai.messages import ContentPart, add_content
from trunkline.server.apis.openai.tool_media import omit_media
from trunkline.server.apis.schemas import (
    ApiBaseModel,
    BoundedList,
    JsonObject,
    TextOrList,
    ToolList,
    ToolName,
    UnsupportedFields,
    check_direct_caller,
    describe_content_type,
)

CUSTOM_INPUT_KEY = "input"
_TOOL_SEARCH_NAME = "tool_search"
# These items stay in effect for the rest of a conversation, also across `previous_response_id`.
_CONFIGURATION_ITEM_TYPES = ("additional_tools", "tool_search_output", "configuration_update")
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT_KEY: {"type": "string"}},
    "required": [CUSTOM_INPUT_KEY],
}
# Items that record provider-hosted tool calls are skipped. Those tools cannot have run on this server, and their
# results are already in the messages.
_HOSTED_TOOL_ITEM_TYPES = (
    "web_search_call",
    "file_search_call",
    "image_generation_call",
    "code_interpreter_call",
    "mcp_list_tools",
)
_BUILTIN_OUTPUT_TYPES = (
    "computer_call_output",
    "shell_call_output",
    "video_metadata_call_output",
    "video_read_call_output",
)


class LeafTool(CacheableItem):
    type: str
    name: ToolName | None = None
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False
    format: JsonObject | None = None
    allowed_callers: BoundedList[str] = ["direct"]
    execution: str = "server"

    def get_function_name(self, field_path: str) -> str | None:
        """Return the tool's unqualified name, or `None` if the tool is built into OpenAI's models."""
        if self.type == "tool_search" and self.execution == "client":
            return _TOOL_SEARCH_NAME
        if self.type not in ("function", "custom"):
            return None
        if self.name is None:
            raise InvalidRequestError(f"{field_path}.name", "is required.")
        return self.name

    def get_description_and_parameters(self) -> tuple[str, JsonObject | None]:
        if self.type != "custom":
            return self.description, self.parameters
        grammar = (self.format or {}).get("definition")
        suffix = f"\nThe {CUSTOM_INPUT_KEY} follows this grammar:\n{grammar}" if isinstance(grammar, str) else ""
        return self.description + suffix, _CUSTOM_TOOL_SCHEMA


class Tool(LeafTool):
    tools: ToolList[LeafTool] = []

    def get_described_tools(self) -> list[LeafTool]:
        """Return a namespace's tools. Templates have no namespaces, so the first tool carries its description."""
        if not (self.description and self.tools):
            return self.tools
        description = f"{self.tools[0].description}\nAbout the {self.name} tools: {self.description}".lstrip()
        return [self.tools[0].model_copy(update={"description": description}), *self.tools[1:]]


class Reasoning(ApiBaseModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {"experimental": ({},), "mode": ("standard",)}

    effort: str | None = None


def _reject_tool_update(tools: Any) -> Any:
    if isinstance(tools, dict):
        raise ValueError("tool updates are not supported. Change the request's tools instead")
    return tools


class InputItem(ApiBaseModel):
    unsupported_fields: ClassVar[UnsupportedFields] = {"text": ()}
    """These are checked only on a configuration item."""

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: TextOrList[ContentPart] = ""
    summary: BoundedList[ContentPart] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: str = ""
    output: TextOrList[ContentPart] = ""
    execution: str = "server"
    tools: Annotated[ToolList[Tool], BeforeValidator(_reject_tool_update)] = []
    reasoning: Reasoning | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_hosted_tool_fields(cls, body: Any) -> Any:
        """Keep only the type of a hosted tool's item, because its fields reuse our names with other shapes."""
        is_hosted = isinstance(body, dict) and body.get("type") in (*_HOSTED_TOOL_ITEM_TYPES, *_BUILTIN_OUTPUT_TYPES)
        return {"type": body["type"]} if is_hosted else body

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @property
    def is_client_search_output(self) -> bool:
        return self.type == "tool_search_output" and self.execution == "client"

    @property
    def is_configuration(self) -> bool:
        return self.type in _CONFIGURATION_ITEM_TYPES


@dataclass
class ToolRegistry:
    """The tools of one request. Every supported tool type is presented to the model as a function."""

    tools_by_function_name: dict[str, tuple[str, LeafTool]] = field(default_factory=dict)
    """Maps the function name that the model sees to the tool's namespace and definition."""
    ignored_paths: list[str] = field(default_factory=list)
    """The field paths of provider-hosted tools, which this server cannot run."""

    _field_paths: dict[str, str] = field(default_factory=dict)
    _listed_names: set[str] = field(default_factory=set)

    def register_listed_tools(self, list_path: str, tools: Sequence[LeafTool]) -> None:
        self._listed_names.update(self._register_tools(list_path, tools))

    def register_item_tools(self, list_path: str, item: InputItem) -> str:
        """Register the tools of `item`. For a client's search output, return the text that defines them."""
        names = self._register_tools(list_path, item.tools)
        if not item.is_client_search_output:
            self._listed_names.update(names)
            return ""
        return "\n".join(
            serialize_tool(list_path, name, *self.tools_by_function_name[name][1].get_description_and_parameters())
            for name in names
        )

    def _register_tools(self, list_path: str, tools: Sequence[LeafTool], namespace: str = "") -> list[str]:
        """Register `tools` and return their function names. A tool replaces an earlier one that has the same name."""
        names = []
        for index, tool in enumerate(tools):
            field_path = f"{list_path}[{index}]"
            if isinstance(tool, Tool) and tool.type == "namespace":
                names += self._register_tools(f"{field_path}.tools", tool.get_described_tools(), tool.name or "")
            elif name := tool.get_function_name(field_path):
                check_direct_caller(tool.allowed_callers, field_path)
                names.append(qualify_tool_name(namespace, name))
                self.tools_by_function_name[names[-1]] = namespace, tool
                self._field_paths[names[-1]] = field_path
            else:
                self.ignored_paths.append(field_path)
        return names

    def add_to_conversation(self, conversation: Conversation, ttl: float) -> None:
        """Add the registered tools. Their breakpoints precede those of the conversation's turns."""
        turn_breakpoints, conversation.breakpoints = conversation.breakpoints, []
        for name, (_, tool) in self.tools_by_function_name.items():
            description, parameters = tool.get_description_and_parameters()
            item = conversation.add_tool(self._field_paths[name], name, description, parameters, tool.strict)
            # A template explains its tool call format only if a tool is listed.
            if self._listed_names and name not in self._listed_names:
                conversation.defer_tool(item)
            else:
                tool.add_breakpoint(conversation, item, ttl)
        conversation.breakpoints = [*conversation.breakpoints, *turn_breakpoints][-MAX_BREAKPOINTS:]


def _add_input_items(
    conversation: Conversation, tool_registry: ToolRegistry, items: str | list[InputItem], ttl: float
) -> None:
    if isinstance(items, str):
        conversation.add_text("input", "user", items)
        return
    for index, item in enumerate(items):
        field_path, item_type = f"input[{index}]", item.type
        if item_type == "message" and item.role:
            role = "system" if item.role == "developer" else item.role
            # Reasoning, text and tool calls are separate input items, but one message to the chat template.
            add_content(
                conversation, f"{field_path}.content", role, item.content, ttl, starts_message=role != "assistant"
            )
        elif item_type == "reasoning":
            parts = item.content if isinstance(item.content, list) and item.content else item.summary
            conversation.add_reasoning(field_path, "\n".join(part.text for part in parts))
        elif item_type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item_type == "function_call" else {CUSTOM_INPUT_KEY: item.input}
            conversation.add_tool_call(
                field_path, item.call_id, qualify_tool_name(item.namespace, item.name), arguments
            )
        elif item_type in ("function_call_output", "custom_tool_call_output"):
            output = omit_media(item.output)
            add_content(conversation, f"{field_path}.output", "tool", output, ttl, tool_call_id=item.call_id)
        elif item_type == "tool_search_call":
            if item.execution == "client":
                conversation.add_tool_call(field_path, item.call_id, _TOOL_SEARCH_NAME, item.arguments)
        elif item.is_configuration:
            item.reject_unsupported(f"{field_path}.")
            definitions = tool_registry.register_item_tools(f"{field_path}.tools", item)
            if item.is_client_search_output:
                conversation.add_text(field_path, "tool", definitions, call_id=item.call_id)
        elif item_type == "message":
            raise InvalidRequestError(f"{field_path}.role", "is required.")
        elif item_type not in _HOSTED_TOOL_ITEM_TYPES:
            raise InvalidRequestError(
                field_path, f"an item of type {describe_content_type(item_type)} is not supported."
            )


class ResponseInput(ApiBaseModel):
    input: TextOrList[InputItem] = []
    instructions: str | None = None
    tools: ToolList[Tool] = []

    @property
    def items(self) -> list[InputItem]:
        return self.input if isinstance(self.input, list) else []

    def build_conversation(
        self,
        previous_turns: list[ConversationItem],
        ttl: float = DEFAULT_TTL_SECONDS,
        previous_configuration: Sequence[InputItem] = (),
    ) -> tuple[Conversation, ToolRegistry]:
        conversation, tool_registry = Conversation(), ToolRegistry()
        tool_registry.register_listed_tools("tools", self.tools)
        for item in previous_configuration:
            tool_registry.register_item_tools("previous_response_id.tools", item)
        if self.instructions:
            conversation.add_text("instructions", "system", self.instructions)
        conversation.turns += previous_turns
        _add_input_items(conversation, tool_registry, self.input, ttl)
        tool_registry.add_to_conversation(conversation, ttl)
        return conversation, tool_registry
