"""One page of metrics for a set of models, whose counters go on through unloading and loading."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from octavo.server.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from octavo.server.model_set.member import Member


class Totals:
    """One model's metrics. Its counters and histograms include its earlier loads; it has gauges only while loaded."""

    def __init__(self, model_name: str) -> None:
        self._label = {"model_name": model_name}
        self._live: Metrics | None = None
        self._earlier: list[Metric] = []

    def follow(self, live: Metrics | None) -> None:
        self._earlier = [family for family in self.collect() if family.type != "gauge"]
        self._live = live

    def collect(self) -> Iterator[Metric]:
        live = [one for one in self._live.registry.collect() if one.name.startswith("vllm:")] if self._live else []
        for family in live:
            family.samples = [sample._replace(labels=sample.labels | self._label) for sample in family.samples]
        return _merge([*self._earlier, *live])


class SetMetrics(Collector):
    def __init__(self, members: Sequence["Member"]) -> None:
        self._members = members
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        yield from _merge([family for member in self._members for family in member.totals.collect()])
        labels = ["model_name"]
        loaded = GaugeMetricFamily("octavo:model_loaded", "1 while the model is loaded.", labels=labels)
        waiting = GaugeMetricFamily("octavo:model_requests_waiting", "Requests that await their model.", labels=labels)
        loads = CounterMetricFamily("octavo:model_loads", "Times that the model was loaded.", labels=labels)
        failures = CounterMetricFamily("octavo:model_failures", "Failed loads and failed engines.", labels=labels)
        for member in self._members:
            loaded.add_metric([member.name], int(member.state == "loaded"))
            waiting.add_metric([member.name], member.num_waiting)
            loads.add_metric([member.name], member.num_loads)
            failures.add_metric([member.name], member.num_failures)
        yield from (loaded, waiting, loads, failures)


def _merge(families: Sequence[Metric]) -> Iterator[Metric]:
    """One family for each name. The values of a series add up, but its time of creation stays the first."""
    by_name: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, series = by_name.setdefault(family.name, (Metric(family.name, family.documentation, family.type), {}))
        for sample in family.samples:
            first = series.setdefault(key := (sample.name, frozenset(sample.labels.items())), sample)
            if first is not sample and not sample.name.endswith("_created"):
                series[key] = first._replace(value=first.value + sample.value)
    for family, series in by_name.values():
        family.samples = list(series.values())
        yield family
