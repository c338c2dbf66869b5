"""The requests of `octavo bench`: streamed, timed, and using only what every OpenAI-compatible server has."""

import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from octavo.cli.http_client import HttpClient, read_chunks, reading_answer


@dataclass
class Timing:
    """One answered request. Times are readings of `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)
    """When each chunk with output came."""
    done: float = 0.0
    input_tokens: int | None = None
    """None when the server reports no usage, and `output_tokens` then counts chunks."""
    output_tokens: int = 0


class Client(HttpClient):
    def stream(self, endpoint: str, body: dict[str, Any]) -> Timing:
        timing, usage = Timing(time.perf_counter()), None
        with reading_answer(), closing(self.lines(endpoint, body)) as lines:
            for chunk in read_chunks(lines):
                now = time.perf_counter()
                usage = chunk.get("usage") or usage
                timing.arrivals += [now for choice in chunk.get("choices") or () if _has_output(choice)]
            timing.done = time.perf_counter()
            timing.input_tokens = int(usage["prompt_tokens"]) if usage else None
            timing.output_tokens = int(usage["completion_tokens"]) if usage else len(timing.arrivals)
        return timing


def _has_output(choice: dict[str, Any]) -> bool:
    """Chunks that only open or close a choice are no tokens. Other empty ones are: part of a character, say."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for key, value in delta.items() if key != "role"):
        return True
    return not delta.get("role") and not choice.get("finish_reason")
