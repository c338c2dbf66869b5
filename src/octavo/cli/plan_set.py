"""`octavo plan` for several models: each one's own report, within its part of the budget."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from octavo.cli.plan_report import describe, format_report
from octavo.core.errors import SettingError
from octavo.core.memory import format_bytes
from octavo.loading.capacity import CapacityEstimator, Setup, Sharding
from octavo.server.args import ModelSettings
from octavo.server.model_set.sizing import divide, measure, memory_budget, with_part


@dataclass(frozen=True, eq=False)
class Subject:
    """A model that is being planned."""

    settings: ModelSettings
    setup: Setup
    sharding: Sharding
    refusals: list[str]

    def report(self, setup: Setup | None = None) -> dict[str, Any]:
        estimator = CapacityEstimator(self.sharding, os.environ)
        return describe(estimator, self.sharding.whole, setup or self.setup, self.refusals)


def describe_set(subjects: Sequence[Subject], memory_share: float | None) -> dict[str, Any]:
    args = subjects[0].settings.args
    budget = memory_budget(args, subjects[0].setup.device, memory_share)
    max_loaded = min(args.max_loaded_models or len(subjects), len(subjects))
    footprints = {}
    for one in subjects:
        with suppress(SettingError):  # Its own report says why.
            footprints[one] = measure(one.setup.args, one.sharding, one.setup.device, budget)
    parts = dict(zip(footprints, divide(list(footprints.values()), budget, max_loaded), strict=True))
    models: list[dict[str, Any]] = []
    for one in subjects:
        setup = replace(one.setup, device=replace(one.setup.device, free_memory_bytes=budget))
        if one in parts:
            setup = replace(setup, args=with_part(setup.args, setup.device, parts[one]))
        own = {"names": one.settings.names, "part_bytes": parts.get(one)}
        models.append(one.report(setup) | own | ({"remedies": []} if one in parts else {}))
    largest = sorted(parts.values(), reverse=True)
    return {
        "models": models,
        "fits": all(model["fits"] for model in models),
        "budget_bytes": budget,
        "max_loaded_models": max_loaded,
        "least_bytes_for_all": sum(footprint.least_bytes for footprint in footprints.values()),
        "num_always_fitting": max(count for count in range(max_loaded + 1) if sum(largest[:count]) <= budget),
    }


def format_set_report(report: Mapping[str, Any]) -> str:
    texts = [
        format_report(model) + (f"\nPart      Up to {format_bytes(part)} of the budget" if part else "")
        for model in report["models"]
        for part in [model["part_bytes"]]
    ]
    count = report["num_always_fitting"]
    if not report["fits"]:
        together = "A model does not fit even alone."
    elif count == len(report["models"]):
        together = "All can be loaded at once."
    elif count == report["max_loaded_models"]:
        together = f"They take turns, {count} at a time, the limit of --max-loaded-models."
    else:
        together = (
            f"They take turns, at least {count} at a time. To load all at once takes "
            f"{format_bytes(report['least_bytes_for_all'])}, or a lower --max-model-len."
        )
    return "\n\n".join([*texts, f"Budget    {format_bytes(report['budget_bytes'])}\nTogether  {together}"])
