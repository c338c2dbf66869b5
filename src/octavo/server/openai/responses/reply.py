"""A chat's events as a response, or as the stream that builds one."""

import secrets
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from octavo.api.outputs import RequestOutput
from octavo.server.chat.blocks import Block, BlockReply, Json
from octavo.server.chat.events import End, new_call_id
from octavo.server.chat.request import Chat
from octavo.server.errors import ApiError
from octavo.server.service import Service

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(self, service: Service, chat: Chat, settings: Json, on_end: Callable[[Json], object]) -> None:
        """`settings` are the request's fields that a response repeats. `on_end` gets the response once it is final."""
        super().__init__(service, chat)
        self._on_end = on_end
        self._numbers = count()
        self._output: list[Json] = []
        self._response = {
            "id": chat.job.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "queued",
            "output": self._output,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **settings,
        }

    def body(self) -> Json:
        return self._response

    def send(self, kind: str, **fields: Any) -> None:
        super().send(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def begin(self, output: RequestOutput) -> None:
        self._announce()

    def open_block(self, block: Block) -> None:
        item: Json = {"id": _ID_PREFIXES[block.kind] + secrets.token_hex(8), "status": "in_progress"}
        if block.kind == "call":
            call_id = new_call_id(self.chat, "call_")
            item |= {"type": "function_call", "call_id": call_id, "name": block.name, "arguments": ""}
        elif block.kind == "text":
            item |= {"type": "message", "role": "assistant", "content": []}
        else:
            item |= {"type": "reasoning", "summary": [], "content": []}
        self._output.append(item)
        self.send("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self.send("content_part.added", **self._place(block), part=_part(block))

    def extend_block(self, block: Block, text: str) -> None:
        self.send(f"{_STREAMS[block.kind]}.delta", **self._place(block), delta=text, **_no_logprobs(block))

    def close_block(self, block: Block, *, is_cut_off: bool) -> None:
        item, place, done = self._output[block.index], self._place(block), f"{_STREAMS[block.kind]}.done"
        item["status"] = "incomplete" if is_cut_off else "completed"
        if block.kind == "call":
            item["arguments"] = block.text
            self.send(done, **place, name=block.name, arguments=block.text)
        else:
            item["content"] = [_part(block)]
            self.send(done, **place, text=block.text, **_no_logprobs(block))
            self.send("content_part.done", **place, part=_part(block))
        self.send("output_item.done", output_index=block.index, item=item)

    def end(self, end: End) -> None:
        usage = end.usage
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        if end.reason in ("stop", "tool_calls"):
            self._finish("completed", "completed")
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
            self._finish("incomplete", "incomplete")

    def error_events(self, error: ApiError) -> str:
        self._response["error"] = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        self._response["error"]["message"] = str(error)
        return self._break_off("failed", "failed")

    def cancellation_events(self) -> str:
        return self._break_off("cancelled", "incomplete")

    def _break_off(self, status: str, event: str) -> str:
        if self._response["status"] == "queued":
            self._announce()
        self.close_open_block(is_cut_off=True)
        self._finish(status, event)
        return self.flush()

    def _announce(self) -> None:
        self._response["status"] = "in_progress"
        self.send("created", response=self._response)
        self.send("in_progress", response=self._response)

    def _finish(self, status: str, event: str) -> None:
        self._response["status"] = status
        self._on_end(self._response)
        self.send(event, response=self._response)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._output[block.index]["id"], "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": block.text}


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
