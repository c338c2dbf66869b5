"""The figures of `octavo bench`, under the names that vLLM's result files use."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from octavo.cli.bench_client import Timing
from octavo.cli.http_client import RequestError

_LATENCIES = {
    "ttft": "Time to first token",
    "itl": "Inter-token latency",
    "tpot": "Time per output token",
    "e2el": "Request latency",
}
_TOTALS = {
    "model_id": "Model",
    "endpoint": "Endpoint",
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Request throughput (req/s)",
    "output_throughput": "Output throughput (tok/s)",
    "total_token_throughput": "Total throughput (tok/s)",
}
_STATISTICS = ("mean", "median", "p99")


def summarise(outcomes: Sequence[Timing | RequestError], seconds: float) -> dict[str, Any]:
    """Failed requests are counted, and enter no other figure. A figure that nothing measured is None."""
    timings = [outcome for outcome in outcomes if isinstance(outcome, Timing)]
    counted = all(timing.input_tokens is not None for timing in timings)
    input_tokens = sum(timing.input_tokens or 0 for timing in timings)
    output_tokens = sum(timing.output_tokens for timing in timings)
    result: dict[str, Any] = {
        "completed": len(timings),
        "failed": len(outcomes) - len(timings),
        "errors": dict(Counter(str(o) for o in outcomes if isinstance(o, RequestError)).most_common()),
        "duration": seconds,
        "total_input_tokens": input_tokens if counted else None,
        "total_output_tokens": output_tokens,
        "request_throughput": len(timings) / seconds,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (input_tokens + output_tokens) / seconds if counted else None,
    }
    spoken = [timing for timing in timings if timing.arrivals]
    samples = {
        "ttft": [t.arrivals[0] - t.sent for t in spoken],
        "itl": [later - earlier for t in spoken for earlier, later in pairwise(t.arrivals)],
        "tpot": [(t.done - t.arrivals[0]) / (t.output_tokens - 1) for t in spoken if t.output_tokens > 1],
        "e2el": [t.done - t.sent for t in timings],
    }
    for name, values in samples.items():
        figures = (statistics.fmean(values), statistics.median(values), _p99(values)) if values else (None,) * 3
        for statistic, figure in zip(_STATISTICS, figures, strict=True):
            result[f"{statistic}_{name}_ms"] = figure and 1000 * figure
    return result


def _p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[98] if len(values) > 1 else values[0]


def format_table(result: dict[str, Any]) -> str:
    lines = [f"{label:30}{_cell(result[key])}" for key, label in _TOTALS.items()]
    lines += ["", f"{'Latency (ms)':24}" + "".join(f"{statistic:>12}" for statistic in _STATISTICS)]
    for name, label in _LATENCIES.items():
        lines.append(f"{label:24}" + "".join(f"{_cell(result[f'{s}_{name}_ms']):>12}" for s in _STATISTICS))
    if result["total_input_tokens"] is None:
        lines += ["", "The server reported no usage, so each chunk is counted as one output token."]
    if result["errors"]:
        lines += ["", "Failures", *(f"{count:6} x {message}" for message, count in result["errors"].items())]
    return "\n".join(lines)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
