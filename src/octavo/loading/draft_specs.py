"""A model together with its drafter, between their configs and their weights.

`describe` counts the drafter's weights and cache states among the model's.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.backends.base import Backend
from octavo.checkpoint.formats import sibling
from octavo.checkpoint.fused_experts import first_weight
from octavo.checkpoint.locate import Source, open_model
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DrafterInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.parallelism import SOLE_RANK, Parallelism, Rank
from octavo.core.speculation import blaming_the_draft
from octavo.loading.inventory import Inventory
from octavo.loading.model_spec import ModelSpec
from octavo.loading.pooling_spec import open_model_spec, pools
from octavo.models.base import Model


def open_spec(args: EngineArgs, rank: Rank = SOLE_RANK) -> ModelSpec:
    method = args.speculation.method if args.speculation else None
    kind = {"draft_model": DraftModelSpec, "mtp": MtpSpec}.get(method or "")
    return open_model_spec(args, rank) if kind is None or pools(args, open_model(args)) else kind(args, rank)


class DraftModelSpec(ModelSpec):
    """The draft is small, so the rank that reports runs all of it. Its cache states come after the model's."""

    def __init__(self, args: EngineArgs, rank: Rank, source: Source | None = None) -> None:
        super().__init__(args, rank, source)
        assert args.draft_args is not None
        with blaming_the_draft():
            self._draft = ModelSpec(args.draft_args)
        if self._draft.config.vocab_size != self.config.vocab_size:
            raise SettingError(
                f"The draft model {args.draft_args.model} has a vocabulary of {self._draft.config.vocab_size} tokens, "
                f"not {self.config.vocab_size}; choose a draft with the model's vocabulary, or the method ngram."
            )

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        model = super().describe(cache_dtype, bfloat16_bits, parallel)
        with blaming_the_draft():
            draft = self._draft.describe(cache_dtype, bfloat16_bits)
        sizes = draft.num_parameters, draft.num_active_parameters, draft.weight_bytes
        return replace(
            model,
            weight_bytes=model.weight_bytes + draft.weight_bytes,
            states=model.states + draft.states,
            recurrent_states=model.recurrent_states + draft.recurrent_states,
            activation_bytes=model.activation_bytes + draft.activation_bytes,
            drafter=DrafterInfo(*sizes, draft.weight_dtype, draft.max_context),
        )

    def load_draft(self, backend: Backend, layout: CacheLayout) -> Model:
        with blaming_the_draft():
            return self._draft.load(backend, layout)[0]


class MtpSpec(ModelSpec):
    """The layer is built, split and loaded as a part of the model, on its last stage."""

    def __init__(self, args: EngineArgs, rank: Rank, source: Source | None = None) -> None:
        super().__init__(args, rank, source)
        has_layer = self.family.has_mtp(self.config) if self.family.has_mtp else self._mtp_layers
        if self.family.build_with_mtp is None or not has_layer:
            raise SettingError(
                f"{args.model} has no MTP layer, as DeepSeek, GLM, Nemotron 3, Qwen3-Next and Qwen3.5 may have; "
                "give --speculative-config the method ngram, or a draft model."
            )
        self._plain = copy(self)
        self.family = replace(self.family, build=self.family.build_with_mtp)

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        parallel = parallel or self._rank.parallel
        model = super().describe(cache_dtype, bfloat16_bits, parallel)
        one_stage = replace(parallel, pipeline=1)
        full = model if parallel == one_stage else super().describe(cache_dtype, bfloat16_bits, one_stage)
        plain = ModelSpec.describe(self._plain, cache_dtype, bfloat16_bits, one_stage)
        drafter = DrafterInfo(
            num_parameters=full.num_parameters - plain.num_parameters,
            num_active_parameters=full.num_active_parameters - plain.num_active_parameters,
            weight_bytes=full.weight_bytes - plain.weight_bytes,
            weight_dtype=model.weight_dtype,
            max_context=model.max_context,
        )
        return replace(
            model,
            num_parameters=plain.num_parameters,
            num_active_parameters=plain.num_active_parameters,
            adapter_targets=plain.adapter_targets,
            drafter=drafter,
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
