"""POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from octavo.core import environment
from octavo.core.checks import check_flag, check_integer, check_list, check_text, wrong
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.server.anthropic.reply import MessageReply
from octavo.server.body import Body, read_body
from octavo.server.chat.blocks import Json, check_one_sample
from octavo.server.chat.request import INLINE_BYTES, ChatRequest, Conversation, admit_chat, template_variables
from octavo.server.chat.tools import Mode, ToolUse
from octavo.server.openai.fields import read_options, read_sampling
from octavo.server.responses import JobResponse, json_response
from octavo.server.service import Service
from octavo.text.messages import bad_message

_MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_THINKS = {"enabled": True, "adaptive": True, "disabled": False}


async def create_message(service: Service, request: Request) -> Response:
    body = await read_body(request)
    options = read_options(service, body, request.headers)
    # Clients send limits that suit Claude's context, so one that is too large is cut and not refused.
    if (max_tokens := body.integer("max_tokens", 1)) is None:
        raise ValidationError("max_tokens is required.", "max_tokens")
    conversation = _read_conversation(body)
    params = _add_own_fields(service, body, read_sampling(service, body, options, max_tokens=max_tokens, logprobs=None))
    check_one_sample(params)
    chat_request = ChatRequest(
        f"msg_{options.request_id}",
        conversation,
        params,
        options,
        include_reasoning=(body.mapping("thinking") or {}).get("display") != "omitted",
        field_names={"prompt": "messages", "thinking_token_budget": "thinking"},
    )
    body.skip("metadata", "service_tier", "cache_control")
    service.unknown_fields.note(body)
    chat = await admit_chat(service, chat_request)
    return JobResponse(service, chat.job, MessageReply(service, chat))


async def count_tokens(service: Service, request: Request) -> Response:
    body = await read_body(request)
    service.find_model(body.text("model"))
    prompt = await _read_conversation(body).render(service)
    assert service.tokenizer is not None
    token_ids = await asyncio.to_thread(service.tokenizer.encode, prompt, add_special_tokens=False)
    return json_response({"input_tokens": len(token_ids)})


def _read_conversation(body: Body) -> Conversation:
    for name in ("mcp_servers", "container"):
        if body.take(name):
            raise ValidationError(f"{name} cannot be honoured, as Octavo runs no tools itself.", name)
    if not (given := body.mappings("messages")):
        raise bad_message("messages", "must be a list that is not empty")
    system = _text(body.take("system", ""), "system")
    messages = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(given):
        messages += _translate(message, f"messages[{index}]")

    kind = (body.mapping("thinking") or {}).get("type")
    if kind not in (None, *_THINKS):
        raise wrong("thinking", f"of type {', '.join(_THINKS)}", kind)
    effort = (body.mapping("output_config") or {}).get("effort")
    variables = template_variables(body, effort, "output_config.effort", None if kind is None else _THINKS[kind])
    is_prefill = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
    is_large = body.num_bytes > INLINE_BYTES
    return Conversation(messages, _read_tool_use(body), variables, is_large, not is_prefill, is_prefill)


def _translate(message: Json, where: str) -> Iterator[Json]:
    """One message in the form of OpenAI's chat API, after one for each tool result that it holds."""
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        raise bad_message(f"{where}.role", "must be user, assistant or system")
    texts, thoughts, calls, has_results = [], [], [], False
    for block, place in _blocks(message.get("content"), f"{where}.content"):
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Only Anthropic can read it.
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                has_results = True
                result = _text(block.get("content") or "", f"{place}.content")
                yield {"role": "tool", "tool_call_id": call_id, "content": result}
            case _:
                texts.append(_block_text(block, place))
    if texts or not has_results:
        yield {"role": role, "content": "\n".join(texts), "reasoning": "".join(thoughts) or None, "tool_calls": calls}


def _blocks(content: Any, where: str) -> list[tuple[Json, str]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise bad_message(where, "must be a string or a list of blocks")
    return [(block, f"{where}[{index}]") for index, block in enumerate(blocks)]


def _text(content: Any, where: str) -> str:
    return "\n".join(_block_text(*placed) for placed in _blocks(content, where))


def _block_text(block: Json, where: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "text" | "thinking" | "tool_use" | "tool_result" as kind}:
            raise bad_message(where, f"is a {kind} block that lacks a field, or is in the wrong role's message")
    raise bad_message(where, f"has the type {str(block.get('type'))[:40]!r}, but this model reads only text")


def _read_tool_use(body: Body) -> ToolUse:
    functions = []
    for tool in body.mappings("tools") or ():
        if tool.get("type") not in (None, "custom"):
            raise wrong("tools", "custom tools, as Octavo has none built in", tool["type"])
        function = {"name": tool.get("name"), "description": tool.get("description")}
        function |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
        functions.append({key: value for key, value in function.items() if value is not None})
    choice = body.mapping("tool_choice") or {"type": "auto"}
    kind, name = choice.get("type"), choice.get("name")
    if kind not in list(_MODES) or (kind == "tool" and not isinstance(name, str)):
        raise wrong("tool_choice", "of type auto, any, none, or tool with a name", choice)
    is_single = check_flag("disable_parallel_tool_use", choice.get("disable_parallel_tool_use") or False)
    return ToolUse(functions, _MODES[str(kind)], name if kind == "tool" else None, not is_single)


def _add_own_fields(service: Service, body: Body, params: SamplingParams) -> SamplingParams:
    changes: Json = {}
    if (stops := body.take("stop_sequences")) is not None:
        stops = check_list("stop_sequences", stops, environment.count("VLLM_MAX_STOP_STRINGS"))
        changes["stop"] = [check_text("stop_sequences", one) for one in stops]
    budget = (body.mapping("thinking") or {}).get("budget_tokens")
    if budget is not None and service.parsers.reasoning:
        changes["thinking_token_budget"] = check_integer("thinking.budget_tokens", budget, 0)
    match (body.mapping("output_config") or {}).get("format") or body.take("output_format"):
        case None:
            pass
        case {"type": "json_schema", "schema": dict(schema)}:
            changes["structured_outputs"] = StructuredOutputsParams(json=schema, param="output_config.format")
        case other:
            raise wrong("output_config.format", "of type json_schema, with a schema", other)
    return replace(params, **changes)
