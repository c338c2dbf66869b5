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
    ("external_prefix_cache_hits", "restored_tokens", "Tokens loaded into it from host memory or a folder."),
)
SPECULATION_COUNTERS = (
    ("spec_decode_num_drafts", "num_drafts", "Drafts that the model checked."),
    ("spec_decode_num_draft_tokens", "draft_tokens", "Tokens in those drafts."),
    ("spec_decode_num_accepted_tokens", "accepted_tokens", "Drafted tokens that were accepted."),
)
ACCEPTED_BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos"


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


@dataclass
class Vector(Metric):
    values: list[int]


# Scripts sort metrics with isinstance, so they import this one as well.
@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]


def counters_of(stats: EngineStats) -> tuple[tuple[str, str, str], ...]:
    return COUNTERS + SPECULATION_COUNTERS if stats.accepted_by_position else COUNTERS


def read_metrics(stats: EngineStats, model_name: str, replica: int) -> list[Metric]:
    labels = {"model_name": model_name, "engine": str(replica)}
    metrics: list[Metric] = [
        kind(f"vllm:{name}", dict(labels), getattr(stats, field))
        for kind, rows in ((Gauge, GAUGES), (Counter, counters_of(stats)))
        for name, field, _ in rows
    ]
    if stats.accepted_by_position:
        metrics.append(Vector(ACCEPTED_BY_POSITION, labels, list(stats.accepted_by_position)))
    return metrics
