"""A model together with its drafter, between their configs and their weights.

`describe` counts the drafter's weights and cache states among the model's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.backends.select import chosen_backend
from octavo.checkpoint.formats import FLOAT32, sibling
from octavo.checkpoint.fused_experts import first_weight
from octavo.checkpoint.locate import Source, open_model
from octavo.core import default_speculation
from octavo.core.default_speculation import find_obstacle
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DrafterInfo, ModelInfo
from octavo.core.errors import SettingError, StartupError
from octavo.core.parallelism import SOLE_RANK, Parallelism, Rank
from octavo.loading.eagle_spec import EagleSpec
from octavo.loading.inventory import Inventory
from octavo.loading.model_spec import ModelSpec
from octavo.loading.pooling_spec import PoolingSpec, open_model_spec, pools
from octavo.loading.shares import check_layout
from octavo.loading.with_draft import SpecWithDraft


def open_spec(args: EngineArgs, rank: Rank = SOLE_RANK) -> ModelSpec:
    if args.drafting and args.drafting.model and not pools(args, open_model(args)):
        return (EagleSpec if args.drafting.method == "eagle3" else SpecWithDraft)(args, rank)
    spec = open_model_spec(args, rank)
    if args.drafting:
        return MtpSpec(args, rank, plain=spec) if args.drafting.method == "mtp" else spec
    if isinstance(spec, PoolingSpec) or not spec.has_mtp_layer or find_obstacle(args, chosen_backend(args)):
        return spec
    with_layer = MtpSpec(args, rank, plain=spec)
    spec.why_no_mtp = with_layer.find_fault_as_default()
    return spec if spec.why_no_mtp else with_layer


class MtpSpec(ModelSpec):
    """The layer is built, split and loaded as a part of the model, on its last stage."""

    def __init__(
        self, args: EngineArgs, rank: Rank, source: Source | None = None, *, plain: ModelSpec | None = None
    ) -> None:
        plain = plain or ModelSpec(args, rank, source)
        vars(self).update(vars(plain))  # Reading the config again would repeat its warnings.
        if self.family.build_with_mtp is None or not plain.has_mtp_layer:
            raise SettingError(
                f"{args.model} has no MTP layer, as DeepSeek, GLM, Nemotron 3, Qwen3-Next and Qwen3.5 may have; "
                "give --speculative-config the method ngram, or a draft model."
            )
        self._plain = plain
        self.family = replace(self.family, build=self.family.build_with_mtp)

    def find_fault_as_default(self) -> str | None:
        """Why the layer should be used only on request."""
        if chosen_backend(self._args) == "gpu":
            return default_speculation.NO_MTP_ON_A_GPU
        if self._args.enable_sleep_mode or self._args.weight_transfer_config:
            return "a trainer's weights may come without it; --spec-method mtp uses it"
        try:
            plain, full = self._plain.inventory(FLOAT32), self.inventory(FLOAT32)
            work = plain.num_active_parameters - sum(plain.table_sizes)
            share = (full.num_active_parameters - plain.num_active_parameters) / work
            if share > default_speculation.MAX_PROMPT_SHARE:
                return f"it would add {share:.1%} to the work of every prompt; --spec-method mtp uses it"
            check_layout(self._rank.parallel, full)
            self.check_files()
        except StartupError as error:
            return f"it cannot be used ({error})"
        return None

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        parallel = parallel or self._rank.parallel
        model = super().describe(cache_dtype, bfloat16_bits, parallel)
        one_stage = replace(parallel, pipeline=1)
        full = model if parallel == one_stage else super().describe(cache_dtype, bfloat16_bits, one_stage)
        plain = self._plain.describe(cache_dtype, bfloat16_bits, one_stage)
        drafter = DrafterInfo(
            num_parameters=full.num_parameters - plain.num_parameters,
            num_active_parameters=full.num_active_parameters - plain.num_active_parameters,
            weight_bytes=full.weight_bytes - plain.weight_bytes,
            weight_dtype=model.weight_dtype,
            max_context=model.max_context,
            num_head_parameters=max(self._plain.inventory(FLOAT32).table_sizes, default=0),
        )
        alone = plain if parallel == one_stage else self._plain.describe(cache_dtype, bfloat16_bits, parallel)
        return replace(
            model,
            num_parameters=plain.num_parameters,
            num_active_parameters=plain.num_active_parameters,
            adapter_targets=plain.adapter_targets,
            drafter=drafter,
            without_drafter=None if self._args.drafting else alone,
        )

    def _outline(self, cache_dtype: np.dtype[Any]) -> tuple[Inventory, Callable[[str], bool]]:
        """The MTP layer's tensors and their scales are needed, so they do not count as spare."""
        inventory, was_spare = super()._outline(cache_dtype)

        def is_spare(spelling: str) -> bool:
            name = first_weight(self.family.conventions.model_name(spelling))
            return was_spare(spelling) and not (
                name in inventory.weights or sibling(name, "weight") in inventory.weights
            )

        return inventory, is_spare
