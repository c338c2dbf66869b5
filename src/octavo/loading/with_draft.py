"""A model together with a draft from another checkpoint, between their configs and their weights."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from octavo.backends.base import Backend
from octavo.checkpoint.locate import Source
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DrafterInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.parallelism import Parallelism, Rank
from octavo.core.speculation import blaming_the_draft
from octavo.loading.model_spec import ModelSpec
from octavo.models.base import Model


class SpecWithDraft(ModelSpec):
    """The draft is small, so the rank that reports runs all of it. Its cache states come after the model's."""

    def __init__(self, args: EngineArgs, rank: Rank, source: Source | None = None) -> None:
        super().__init__(args, rank, source)
        self._draft_args = cast(EngineArgs, args.draft_args)
        with blaming_the_draft():
            self.draft = self._open_draft(self._draft_args)
        if self.draft.config.vocab_size != self.config.vocab_size:
            raise SettingError(
                f"The draft model {self._draft_args.model} has a vocabulary of {self.draft.config.vocab_size} tokens, "
                f"not {self.config.vocab_size}; choose a draft with the model's vocabulary, or the method ngram."
            )

    @property
    def runs_draft(self) -> bool:
        return self._rank.reports

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        """It counts the draft's weights and cache states among the model's."""
        parallel = parallel or self._rank.parallel
        model = super().describe(cache_dtype, bfloat16_bits, parallel)
        with blaming_the_draft():
            draft = self.draft.describe(cache_dtype, bfloat16_bits, self._draft_layout(parallel))
        return replace(
            model,
            weight_bytes=model.weight_bytes + draft.weight_bytes,
            states=model.states + draft.states,
            recurrent_states=model.recurrent_states + draft.recurrent_states,
            activation_bytes=model.activation_bytes + draft.activation_bytes,
            drafter=self._as_drafter(draft, model),
        )

    def identify_weights(self) -> object | None:
        """Only a rank that runs the draft has read its files, and has its states among its pages."""
        own = super().identify_weights()
        if not self.runs_draft:
            return own
        draft = self.draft.identify_weights()
        return own and draft and (own, draft, self._draft_args.quantization)

    def load_draft(self, backend: Backend, layout: CacheLayout, model: Model) -> Model:
        """`model` is what `load` gave."""
        with blaming_the_draft():
            return self.draft.load(backend, layout)[0]

    def _open_draft(self, args: EngineArgs) -> ModelSpec:
        return ModelSpec(args)

    def _draft_layout(self, parallel: Parallelism) -> Parallelism:
        return Parallelism()

    def _as_drafter(self, draft: ModelInfo, model: ModelInfo) -> DrafterInfo:
        sizes = draft.num_parameters, draft.num_active_parameters, draft.weight_bytes
        return DrafterInfo(*sizes, draft.weight_dtype, draft.max_context)
