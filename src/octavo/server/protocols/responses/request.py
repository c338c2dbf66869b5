"""The body of a request for a response."""

from typing import Annotated, Literal

from pydantic import Field

from octavo.server.http.json_writer import Json
from octavo.server.protocols.generation import Effort, GenerationRequest, PlainFormat, TemplateFields, ToolName
from octavo.server.protocols.validation import (
    AnyType,
    Fields,
    Hidden,
    Items,
    Object,
    Shaped,
    TextOrItems,
    expecting,
    refused,
)


class FunctionTool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class FreeFormat(Fields):
    type: Literal["text"]


class GrammarFormat(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


_InputFormat = Annotated[Json, Shaped(by_type=(FreeFormat, GrammarFormat))]


class CustomTool(Fields):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[_InputFormat, expecting("text, or a grammar in lark or regex")] | None = None


class SearchTool(Fields):
    type: Literal["tool_search"]
    execution: str | None = None
    description: str | None = None
    parameters: Object | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Items[Annotated[Json, Shaped(AnyType, by_type=(FunctionTool, CustomTool, SearchTool))]]


_Tools = Items[Annotated[Json, Shaped(AnyType, by_type=(FunctionTool, CustomTool, SearchTool, Namespace))]]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Object]


_ToolChoice = Annotated[
    Literal["none", "auto", "required"] | Annotated[Json, Shaped(by_type=(NamedTool, AllowedTools))],
    expecting("none, auto, required, allowed_tools, or a function or custom tool by name"),
]


class ReasoningSettings(Fields):
    effort: Effort | None = None


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Object = Field(alias="schema")


class TextSettings(Fields):
    format: Annotated[Json, Shaped(by_type=(PlainFormat, SchemaFormat))] | None = None


class Settings(Fields):
    reasoning: Annotated[Json, Shaped(ReasoningSettings)] | None = None
    text: Annotated[Json, Shaped(TextSettings)] | None = None


class TextPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str | None = None


_Content = TextOrItems[Annotated[Json, Shaped(AnyType, by_type=(TextPart, RefusalPart, ImagePart))]]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class AgentMessageItem(Fields):
    type: Literal["agent_message"]
    author: str
    content: _Content


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: _Content | None = None
    summary: _Content | None = None


class CallItem(Fields):
    """It needs a `call_id` or an `id`, and a function's `arguments` or a custom tool's `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class CallOutputItem(Fields):
    """It needs a `call_id`, or the `name` of a function that nobody called."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: _Content


class ToolsItem(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    tools: _Tools


class ConfigurationItem(Settings):
    type: Literal["configuration_update"]
    tools: Annotated[Hidden, refused("only the request's tools or an additional_tools item can add one")] = None


_ITEMS = (MessageItem, AgentMessageItem, ReasoningItem, CallItem, CallOutputItem, ToolsItem, ConfigurationItem)


class ResponseInput(Settings, TemplateFields):
    """All that a response's prompt is made of."""

    nested_params = ("reasoning.effort", "text.format")

    input: TextOrItems[Annotated[Json, Shaped(AnyType, by_type=_ITEMS)]]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: _Tools = Field(default_factory=list)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    truncation: Annotated[Literal["disabled"], expecting("disabled, as Octavo drops no items")] = "disabled"

    conversation: Annotated[
        Hidden, refused("Octavo keeps no conversations; send previous_response_id, or the earlier items")
    ] = None
    prompt: Annotated[Hidden, refused("Octavo keeps no prompts")] = None
    context_management: Annotated[Hidden, refused("Octavo does not compact a conversation")] = None


class InputTokensRequest(ResponseInput):
    logs_unknown_fields = False  # Clients send the whole request that they want counted.


class ResponseRequest(ResponseInput, GenerationRequest):
    max_output_tokens: int | None = Field(None, ge=1)
    include_reasoning: bool = True
    store: bool = True
    background: bool = False
    metadata: Object | None = None
    include: Items[str] | None = Field(None, max_length=64)

    top_logprobs: Annotated[Hidden, refused("logprobs come only from chat completions")] = None
    service_tier: Hidden = None
    safety_identifier: Hidden = None
    prompt_cache_key: Hidden = None
    prompt_cache_retention: Hidden = None
    prompt_cache_options: Hidden = None
    max_tool_calls: Hidden = None
    client_metadata: Hidden = None
    access_programs: Hidden = None
