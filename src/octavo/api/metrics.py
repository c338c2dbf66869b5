"""The engine's counts under vLLM's names, for `get_metrics` and for a server's /metrics."""

from dataclasses import dataclass

from octavo.core.engine_info import EngineStats

# Each metric's name, its field of EngineStats, and its help.
GAUGES = (
    ("num_requests_running", "num_running", "Sequences in the running batch."),
    ("num_requests_waiting", "num_waiting", "Sequences waiting for room."),
    ("kv_cache_usage_perc", "cache_usage", "The share of the KV cache in use, from 0 to 1."),
    ("gpu_cache_usage_perc", "cache_usage", "The old name of vllm:kv_cache_usage_perc."),
)
COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("prompt_tokens_cached", "cached_prompt_tokens", "Prompt tokens that came from the prefix cache."),
    ("generation_tokens", "generated_tokens", "Generated tokens."),
    ("num_preemptions", "num_preemptions", "Times that a sequence gave up its blocks."),
    ("prefix_cache_queries", "prefix_cache_queries", "Tokens looked up in the prefix cache."),
    ("prefix_cache_hits", "prefix_cache_hits", "Tokens found in the prefix cache."),
)


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


# Scripts sort metrics with isinstance, so they import these two as well.
@dataclass
class Vector(Metric):
    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]


def read_metrics(stats: EngineStats, model_name: str) -> list[Metric]:
    return [
        kind(f"vllm:{name}", {"model_name": model_name, "engine": "0"}, getattr(stats, field))
        for kind, rows in ((Gauge, GAUGES), (Counter, COUNTERS))
        for name, field, _ in rows
    ]
