"""A model with an EAGLE-3 draft. The ranks of the last stage split the draft between them, as they do a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from octavo.backends.base import Backend, Floats, Matrix
from octavo.checkpoint.formats import FLOAT32
from octavo.checkpoint.locate import Source
from octavo.checkpoint.source import ModelSource
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DrafterInfo, ModelInfo
from octavo.core.errors import SettingError, StartupError
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import Parallelism, Rank
from octavo.core.speculation import blaming_the_draft
from octavo.loading.builder import RankBuilder
from octavo.loading.config_file import modernised
from octavo.loading.inventory import Inventory
from octavo.loading.model_spec import Reading, read_family
from octavo.loading.torch_file_spec import TorchFileSpec
from octavo.loading.with_draft import SpecWithDraft
from octavo.models import eagle3
from octavo.models.base import Builder, Model
from octavo.models.eagle3 import Eagle3, Eagle3Config
from octavo.models.layers.decoder import DenseModel
from octavo.models.settings import Settings
from octavo.models.splits import End

"""The only form in which the authors publish their drafts."""


class EagleSpec(SpecWithDraft):
    draft: "_DraftSpec"

    def __init__(self, args: EngineArgs, rank: Rank, source: Source | None = None) -> None:
        self._lends_embedding = False
        super().__init__(args, rank, source)
        config = self.draft.config
        model = self._build(RankBuilder(Inventory(self._storage, FLOAT32)))
        if not (isinstance(self.config, ModelConfig) and _shows_residuals(model, self.config)):
            raise SettingError(f"{args.model} has no plain residual at each layer for EAGLE-3; use the method ngram.")
        if config.feature_width != self.config.hidden_size:
            raise SettingError(
                f"The EAGLE-3 draft reads rows of {config.feature_width} values, not {self.config.hidden_size}; "
                "choose one that was trained for this model."
            )
        depth = self.config.num_layers
        layers = self.feature_layers = config.feature_layers or tuple(sorted(eagle3.default_feature_layers(depth)))
        if not (layers[0] >= 0 and layers[-1] <= depth):
            raise SettingError(
                f"The EAGLE-3 draft reads the layers {list(layers)}, but the model has {depth}; "
                "choose one that was trained for this model."
            )
        self._settle_tables(download=False)

    @property
    def runs_draft(self) -> bool:
        return self._rank.in_last_stage

    def load(self, backend: Backend, last_in: CacheLayout | None = None) -> Any:
        self._settle_tables(download=self.runs_draft)
        return super().load(backend, last_in)

    def load_draft(self, backend: Backend, layout: CacheLayout, model: Model) -> Any:
        draft = cast(Eagle3, super().load_draft(backend, layout, model))
        draft.target = model
        if self._lends_embedding:
            draft.embed_tokens = cast(DenseModel[Any], model).embed_tokens
        with blaming_the_draft():
            if (target_ids := self.draft.read_target_ids()) is not None:
                draft.target_ids = backend.load_vector(target_ids)
        return draft

    def _open_draft(self, args: EngineArgs) -> "_DraftSpec":
        return _DraftSpec(args, Rank(self._draft_layout(self._rank.parallel), self._rank.tensor))

    def _draft_layout(self, parallel: Parallelism) -> Parallelism:
        return Parallelism(parallel.tensor)

    def _as_drafter(self, draft: ModelInfo, model: ModelInfo) -> DrafterInfo:
        """Its config's context is only the length that it was trained on. Past that, its guesses speak for it."""
        config = self.draft.config
        table = config.vocab_size * config.hidden_size
        return replace(
            super()._as_drafter(draft, model),
            num_active_parameters=draft.num_parameters - table * config.has_embedding,
            max_context=model.max_context,
            num_head_parameters=0 if config.has_head else table,
        )

    def _settle_tables(self, *, download: bool) -> None:
        with blaming_the_draft():
            config = self.draft.find_tables(download=download)
            if not (config.has_embedding and config.has_head) and config.hidden_size != config.feature_width:
                raise StartupError("It lacks an embedding or a head, and the model's are of another width.")
        self._lends_embedding = not config.has_embedding

    def _build(self, builder: Builder) -> Model:
        if self._lends_embedding:
            module = self.family.conventions.tables.embedding.removesuffix(".weight")
            builder = _EmbeddingAtEnd(**vars(builder), embedding=module)
        return super()._build(builder)


class _DraftSpec(TorchFileSpec):
    config: Eagle3Config

    def find_tables(self, *, download: bool) -> Eagle3Config:
        """Until the weights are at hand, it counts as having both an embedding and a head of its own."""
        if files := self._weight_files(self._lazy_spares(), download=download):
            stored = self._headers(files)
            has_head = f"{eagle3.HEAD}.weight" in stored or self.config.draft_vocab_size != self.config.vocab_size
            self.config = replace(self.config, has_embedding=f"{eagle3.EMBEDDING}.weight" in stored, has_head=has_head)
        return self.config

    def read_target_ids(self) -> Floats | None:
        """The file has each token's distance from its row of the head. None if there is none."""
        rows = np.arange(self.config.draft_vocab_size)
        files = self._weight_files(self._lazy_spares(), download=False)
        stored = self._headers(files).stored.get(eagle3.DRAFT_TO_TARGET)
        if stored is None and len(rows) == self.config.vocab_size:
            return None
        if files and (stored is None or stored.shape != rows.shape or stored.dtype.kind not in "iu"):
            raise StartupError(f"It needs a tensor 'd2t' of {len(rows)} integers; download it again.")
        ids = rows + stored.map().astype(np.int64) if stored else rows
        if ids.min() < 0 or ids.max() >= self.config.vocab_size or len(np.unique(ids)) < len(ids):
            raise StartupError("Its tensor 'd2t' does not give distinct tokens of the vocabulary; download it again.")
        return ids.astype(np.float32)

    def _read(self, settings: Settings) -> Reading:
        if not isinstance(self._source, ModelSource):
            raise StartupError("An EAGLE-3 draft is not read from GGUF; use its original files.")
        if settings.has(eagle3.LAYER_CONFIG):
            layer = modernised(settings.section(eagle3.LAYER_CONFIG).values)
            settings = settings.replaced(**{eagle3.LAYER_CONFIG: layer})
        return read_family(eagle3.FAMILY, settings)

    def _find_tower(self, settings: Settings) -> str:
        return "it is a draft"

    def _weight_files(self, is_spare: Callable[[str], bool], *, download: bool) -> list[Path]:
        return super()._weight_files(lambda name: False, download=download)


@dataclass(frozen=True)
class _EmbeddingAtEnd(RankBuilder):
    """Gives the last stage the embedding too."""

    embedding: str = ""

    def matrix(self, outputs: Mapping[str, int], inputs: int, **options: Any) -> Matrix:
        builder = self.used_by(*self.users, End.FINISH) if self.embedding in outputs else self
        return RankBuilder.matrix(builder, outputs, inputs, **options)


def _shows_residuals(model: Model, config: ModelConfig) -> bool:
    """Hyper-connections widen the residual, and layers that share keys run as one."""
    shape = config.num_layers, config.hidden_size
    return isinstance(model, DenseModel) and (len(model.layers), model.residual_width) == shape
