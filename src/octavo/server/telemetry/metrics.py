"""Prometheus metrics under vLLM's names, which dashboards, routers and autoscalers read."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from octavo.api.async_llm import AsyncLLM
from octavo.api.metrics import ACCEPTED_BY_POSITION, GAUGES, counters_of
from octavo.api.outputs import RequestMetrics, RequestOutput
from octavo.api.pooling_outputs import PoolingRequestOutput
from octavo.api.step_log import TOKEN_SECONDS, StepLog
from octavo.core.engine_info import EngineInfo, EngineStats
from octavo.core.sampling_params import SamplingParams
from octavo.core.sequence import FinishReason

_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_HTTP_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)


class HasRegistry(Protocol):
    registry: CollectorRegistry


class Metrics(Collector):
    """Each replica's series carry its number in their `engine` label."""

    def __init__(self, model_name: str, llm: AsyncLLM) -> None:
        self.replicas = [_ReplicaMetrics(model_name, llm, index) for index in range(len(llm.step_logs))]
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        for first, *others in zip(*(replica.registry.collect() for replica in self.replicas), strict=True):
            first.samples += (sample for family in others for sample in family.samples)
            yield first


class _ReplicaMetrics:
    def __init__(self, model_name: str, llm: AsyncLLM, index: int) -> None:
        info = llm.info
        self.registry = CollectorRegistry()
        self.max_model_len = info.max_model_len
        labels = {"model_name": model_name, "engine": str(index)}
        self.registry.register(_EngineCollector(labels, info, lambda: llm.replica_stats()[index]))
        self.registry.register(_StepCollector(labels, llm.step_logs[index]))

        def histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(f"vllm:{name}", description, labels, buckets=buckets, registry=self.registry)
            return family.labels(**labels)

        sizes = [size for power in range(9) for digit in (1, 2, 5) if (size := digit * 10**power) <= info.max_model_len]
        self.first_token = histogram("time_to_first_token_seconds", "Time to the first token.", _FIRST_TOKEN_SECONDS)
        self.per_token = histogram("request_time_per_output_token_seconds", "Mean time per token.", TOKEN_SECONDS)
        self.latency = histogram("e2e_request_latency_seconds", "Time from arrival to the end.", _REQUEST_SECONDS)
        self.queue_time = histogram("request_queue_time_seconds", "Time until the first step.", _REQUEST_SECONDS)
        self.inference_time = histogram("request_inference_time_seconds", "Prefill and decode time.", _REQUEST_SECONDS)
        self.prefill_time = histogram("request_prefill_time_seconds", "Time spent on the prompt.", _REQUEST_SECONDS)
        self.decode_time = histogram("request_decode_time_seconds", "Time from first token to last.", _REQUEST_SECONDS)
        self.prompt_tokens = histogram("request_prompt_tokens", "Tokens in a prompt.", sizes)
        self.sample_tokens = histogram("request_generation_tokens", "Tokens in a sample.", sizes)
        self.longest_sample = histogram("request_max_num_generation_tokens", "Tokens in the longest sample.", sizes)
        self.max_tokens = histogram("request_params_max_tokens", "A request's max_tokens.", sizes)
        self.num_samples = histogram("request_params_n", "A request's n.", (1, 2, 5, 10, 20))
        ended = Counter("vllm:request_success", "Ended samples.", [*labels, "finished_reason"], registry=self.registry)
        reasons = get_args(FinishReason)
        self.ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in reasons}

    def observe_pooled(self, outputs: Sequence[PoolingRequestOutput[Any]]) -> None:
        """Each input counts as a request whose whole time in the engine is prefill."""
        for output in outputs:
            self.prompt_tokens.observe(len(output.prompt_token_ids))
            self.observe_times(output.metrics)

    def observe_times(self, times: RequestMetrics) -> None:
        if times.finished_time is not None:
            self.latency.observe(times.finished_time - times.arrival_time)
            if (scheduled := times.scheduled_time) is not None:
                self.queue_time.observe(scheduled - times.arrival_time)
                self.prefill_time.observe((times.first_token_time or times.finished_time) - scheduled)
                self.inference_time.observe(times.finished_time - scheduled)


class RequestTracker:
    """Feeds the metrics from one prompt's outputs, be they deltas or a single final one."""

    def __init__(self, metrics: Metrics, params: SamplingParams) -> None:
        self._replicas = metrics.replicas
        self._metrics = metrics.replicas[0]
        self._max_tokens = params.max_tokens
        self._lengths = [0] * params.n
        self._num_open = params.n
        self._awaits_token = True

    def count_under(self, replica: int) -> None:
        self._metrics = self._replicas[replica]

    def observe(self, output: RequestOutput) -> None:
        metrics = self._metrics
        times = output.metrics
        if self._awaits_token and times.first_token_time is not None:
            self._awaits_token = False
            metrics.first_token.observe(times.first_token_time - times.arrival_time)
        for sample in output.outputs:
            self._lengths[sample.index] += len(sample.token_ids)
            if sample.finish_reason is not None:
                self._num_open -= 1
                metrics.ended[sample.finish_reason].inc()
                metrics.sample_tokens.observe(self._lengths[sample.index])
        if output.finished:
            self._observe_end(output)

    def close(self, *, failed: bool) -> None:
        """Count the samples whose end no output reported."""
        self._metrics.ended["error" if failed else "abort"].inc(self._num_open)

    def _observe_end(self, output: RequestOutput) -> None:
        metrics = self._metrics
        times = output.metrics
        longest = max(self._lengths)
        room = metrics.max_model_len - len(output.prompt_token_ids)
        metrics.prompt_tokens.observe(len(output.prompt_token_ids))
        metrics.longest_sample.observe(longest)
        metrics.max_tokens.observe(room if self._max_tokens is None else min(room, self._max_tokens))
        metrics.num_samples.observe(len(self._lengths))
        metrics.observe_times(times)
        if times.first_token_time is not None and times.last_token_time is not None:
            metrics.decode_time.observe(decode_seconds := times.last_token_time - times.first_token_time)
            if longest > 1:
                metrics.per_token.observe(decode_seconds / (longest - 1))


class AdapterCollector(Collector):
    """Routers read the labels of the series with the highest value, which is a time. There is only ever one here."""

    def __init__(self, max_loras: int, read_stats: Callable[[], EngineStats]) -> None:
        self._max_loras = max_loras
        self._read_stats = read_stats

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        labels = {
            "max_lora": str(self._max_loras),
            "running_lora_adapters": ",".join(sorted(stats.running_adapters)),
            "waiting_lora_adapters": ",".join(sorted(stats.waiting_adapters)),
        }
        family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters of open requests.", labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        yield family


class _StepCollector(Collector):
    """The histograms that the engine's thread keeps."""

    def __init__(self, labels: dict[str, str], log: StepLog) -> None:
        self._labels = labels
        self._rows = (
            ("iteration_tokens_total", log.step_tokens, "Tokens computed in a step."),
            ("inter_token_latency_seconds", log.token_seconds, "Time between a sample's tokens."),
            ("time_per_output_token_seconds", log.token_seconds, "The old name of inter-token latency."),
        )

    def collect(self) -> Iterator[Metric]:
        for name, tally, description in self._rows:
            family = HistogramMetricFamily(f"vllm:{name}", description, labels=list(self._labels))
            buckets = zip([*map(floatToGoString, tally.bounds), "+Inf"], accumulate(tally.counts), strict=True)
            family.add_metric(list(self._labels.values()), list(buckets), tally.total)
            yield family


class _EngineCollector(Collector):
    """Reads the engine's own counts when scraped, so they cost a step nothing."""

    def __init__(self, labels: dict[str, str], info: EngineInfo, read_stats: Callable[[], EngineStats]) -> None:
        self._labels = labels
        self._read_stats = read_stats
        self._cache_config = {
            "engine": labels["engine"],
            "block_size": str(info.block_size),
            "num_gpu_blocks": str(info.num_blocks),
            "cache_dtype": info.model.cache_dtype,
            "kv_cache_memory_bytes": str(info.cache_bytes),
            "enable_prefix_caching": str(info.enable_prefix_caching),
        }

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for kind, rows in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, counters_of(stats))):
            for name, field, description in rows:
                family = kind(f"vllm:{name}", description, labels=list(self._labels))
                family.add_metric(list(self._labels.values()), getattr(stats, field))
                yield family
        if stats.accepted_by_position:
            accepted = CounterMetricFamily(
                ACCEPTED_BY_POSITION, "Accepted tokens, by their place in a draft.", labels=[*self._labels, "position"]
            )
            for position, count in enumerate(stats.accepted_by_position):
                accepted.add_metric([*self._labels.values(), str(position)], count)
            yield accepted
        waiting = GaugeMetricFamily(
            "vllm:num_requests_waiting_by_reason", "Deferred ones await an adapter.", labels=[*self._labels, "reason"]
        )
        waiting.add_metric([*self._labels.values(), "capacity"], stats.num_waiting - stats.num_deferred)
        waiting.add_metric([*self._labels.values(), "deferred"], stats.num_deferred)
        yield waiting
        config = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's settings.", labels=list(self._cache_config)
        )
        config.add_metric(list(self._cache_config.values()), 1)
        yield config


class HttpMetrics:
    """Under the names and labels that vLLM's HTTP instrumentation gives them."""

    def __init__(self, registry: CollectorRegistry) -> None:
        labels = ["method", "handler"]
        self.requests = Counter("http_requests", "Ended requests.", [*labels, "status"], registry=registry)
        self.seconds = Histogram(
            "http_request_duration_seconds",
            "Time to a response's end.",
            labels,
            buckets=_HTTP_SECONDS,
            registry=registry,
        )
