"""A pooling model between its config and its weights: any family's network, with a pooling head for its own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from octavo.backends.base import Matrix
from octavo.checkpoint import locate
from octavo.checkpoint.formats import FLOAT32, WEIGHT_DTYPES
from octavo.checkpoint.gguf.header import Strings
from octavo.checkpoint.safetensors_file import read_header
from octavo.checkpoint.slices import FormatOf
from octavo.checkpoint.source import SINGLE_FILE, TORCH_FILE, ModelSource
from octavo.checkpoint.tensors import Checkpoint, Source
from octavo.checkpoint.torch_file import read_torch_file
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import SettingError, StartupError
from octavo.core.parallelism import SOLE_RANK, Parallelism, Rank
from octavo.loading.builder import RankBuilder
from octavo.loading.config_file import read_settings
from octavo.loading.inventory import Inventory
from octavo.loading.model_spec import ModelSpec, Reading, read_family
from octavo.loading.pooling_config import (
    DenseModule,
    PoolingSetup,
    find_backbone,
    is_encoder,
    is_pooling,
    read_pooling,
    refuse_both_ways,
)
from octavo.loading.torch_file_spec import TorchFileSpec
from octavo.models.base import Builder, Model
from octavo.models.encoders.base import EncoderFamily
from octavo.models.layers.heads import Dense, HeadLayer, Norm, PoolingModel, TokenScores
from octavo.models.settings import Settings
from octavo.models.splits import End

logger = logging.getLogger(__name__)

_SCORE = "score"
_MODULE_NORM_EPS = 1e-5


def pools(args: EngineArgs, source: locate.Source) -> bool:
    metadata = locate.config_metadata(args, source)
    return is_pooling(args, read_settings(metadata, args.hf_overrides), metadata)


def open_model_spec(args: EngineArgs, rank: Rank = SOLE_RANK) -> ModelSpec:
    """Of the model alone, whether it generates or pools."""
    source = locate.open_model(args)
    return (PoolingSpec if pools(args, source) else ModelSpec)(args, rank, source)


class PoolingSpec(TorchFileSpec):
    setup: PoolingSetup

    def __init__(self, args: EngineArgs, rank: Rank = SOLE_RANK, source: locate.Source | None = None) -> None:
        if args.drafting:
            raise SettingError("A pooling model generates no tokens to guess; remove --speculative-config.")
        super().__init__(args, rank, source)

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        self._check_split(parallel or self._rank.parallel)
        model = super().describe(cache_dtype, bfloat16_bits, parallel)
        wanted = max(self.setup.trained_length or model.max_context, self._args.max_model_len or 0)
        if self._args.enable_lora and self.setup.head in ("classifier", "token_classifier"):
            self._build_classifier(RankBuilder(head := self.inventory(cache_dtype).emptied()))
            model = replace(model, classifier_shapes=head.shapes)
        return replace(model, max_context=min(model.max_context, wanted), pooling=self.setup.info)

    def _read(self, settings: Settings) -> Reading:
        family = find_backbone(settings)[0]
        if not is_encoder(family):
            refuse_both_ways(settings)
        reading = read_family(family, settings)
        setup = read_pooling(self._args, settings, locate.config_metadata(self._args, self._source), reading[1])
        if not hasattr(self, "setup"):  # Later calls only try overrides out.
            self.setup = setup
            self._check_split(self._rank.parallel)
            self._warn_of_own_code(settings, family.known_as or family.architecture)
        return reading

    def _warn_of_own_code(self, settings: Settings, family: str) -> None:
        """Wrong vectors look as good as right ones, and some such code only drops the causal mask."""
        if self._rank.reports and any(key.startswith("AutoModel") for key in settings.section("auto_map").values):
            logger.warning(
                "This model's auto_map names code of its own, which Octavo never runs. It computes plain %s; "
                "compare a few outputs with the model's own before relying on them.",
                family,
            )

    def _find_tower(self, settings: Settings) -> str:
        return "it pools text"

    def _check_split(self, parallel: Parallelism) -> None:
        remedy = "use --data-parallel-size"
        if parallel.tensor > 1 and self.setup.info.is_encoder:
            raise SettingError(f"An encoder is too small to gain from --tensor-parallel-size; {remedy}.")
        if parallel.pipeline > 1:
            remedy += "" if self.setup.info.is_encoder else " or --tensor-parallel-size"
            raise SettingError(f"A pooling model runs one step at a time, which would idle a pipeline; {remedy}.")

    def _build(self, builder: Builder) -> Model:
        head = self.family.conventions.tables.head.removesuffix(".weight")
        if self.setup.head != "tokens":
            builder = _Headless(**vars(builder), omitted=head)
        backbone = self.family.build(builder, self.config)
        return PoolingModel(backbone, self._build_head(builder.used_by(End.FINISH), backbone), (f"{head}.", _SCORE))

    def _build_head(self, build: Builder, backbone: Model) -> Sequence[HeadLayer]:
        setup = self.setup
        if setup.head == "tokens":
            return [TokenScores(backbone, *self._scored_token_ids)]
        if setup.head in ("none", "modules"):
            return [
                Dense(build, f"{one.folder}.linear", one.outputs, one.inputs, bias=one.bias, activation=one.activation)
                if isinstance(one, DenseModule)
                else Norm(build, f"{one.folder}.norm", one.size, _MODULE_NORM_EPS)
                for one in setup.modules
            ]
        return self._build_classifier(build)

    def _build_classifier(self, build: Builder) -> Sequence[HeadLayer]:
        setup, family = self.setup, self.family
        per_token = setup.head == "token_classifier"
        if isinstance(family, EncoderFamily):
            build_head = family.build_token_classifier if per_token else family.build_classifier
            return build_head(build, self.config, setup.info.width)
        return [Dense(build, _SCORE, setup.info.width, cast(Any, self.config).hidden_size, bias=per_token)]

    @cached_property
    def _scored_token_ids(self) -> tuple[list[int], int | None]:
        assert self.setup.scored_tokens is not None
        tokens, against = self.setup.scored_tokens
        is_spelled = any(isinstance(token, str) for token in (*tokens, against))
        vocabulary = _read_vocabulary(self._args, self._source) if is_spelled else {}

        def find(token: str | int) -> int:
            token_id = vocabulary.get(token) if isinstance(token, str) else token
            if token_id is None or token_id >= self.config.vocab_size:
                raise SettingError(f"The model has no token {token!r} to classify by; set classifier_from_token.")
            return token_id

        return list(map(find, tokens)), None if against is None else find(against)

    @property
    def _may_untie(self) -> bool:
        return self.setup.head == "tokens" and super()._may_untie

    def _expected_formats(self, inventory: Inventory, is_spare: Callable[[str], bool]) -> FormatOf:
        self._narrow_float32(format_of := super()._expected_formats(inventory, is_spare))
        return format_of

    def _checked_tensors(self, inventory: Inventory, is_spare: Callable[[str], bool]) -> tuple[Source, list[Path]]:
        source, files = super()._checked_tensors(inventory, is_spare)
        self._narrow_float32(source.format)
        # The modules' files identify the weights too, for the caches on disk.
        return source, files and [*files, *(self._module_file(module.folder) for module in self.setup.modules)]

    def _narrow_float32(self, format_of: FormatOf) -> None:
        """Most of these models are published in float32. As float16 they multiply several times faster."""
        if self._args.dtype == "auto" and format_of(self.family.conventions.tables.embedding) == FLOAT32:
            self._conversion = WEIGHT_DTYPES["float16"]

    def _weight_files(self, is_spare: Callable[[str], bool], *, download: bool) -> list[Path]:
        """Those of the network. The modules' are fetched too, and without `download` they must be here as well."""
        files = super()._weight_files(is_spare, download=download)
        source = self._source
        if not (files and isinstance(source, ModelSource)):
            return files
        for folder in (module.folder for module in self.setup.modules):
            if download and not any(source.files.fetch(f"{folder}/{name}") for name in (SINGLE_FILE, TORCH_FILE)):
                raise StartupError(f"{source.name} lacks {folder}/{SINGLE_FILE}; download or copy the model again.")
            if not self._module_file(folder).is_file():
                return []
        return files

    def _headers(self, paths: Sequence[Path]) -> Checkpoint:
        checkpoint = super()._headers(paths)
        embedding, head = self.family.conventions.tables
        base, _, bare_embedding = embedding.partition(".")
        if embedding not in checkpoint and bare_embedding in checkpoint:  # It was saved with no head around it.
            stored = checkpoint.stored.items()
            checkpoint.stored = {name if name == head else f"{base}.{name}": tensor for name, tensor in stored}
        for module in self.setup.modules if paths else ():
            path = self._module_file(module.folder)
            tensors = read_header(path) if path.name == SINGLE_FILE else read_torch_file(path)
            own = {f"{module.folder}.{name}": tensor for name, tensor in tensors.items()}
            checkpoint.stored = own | checkpoint.stored  # An update may bring them too.
        return checkpoint

    def _module_file(self, folder: str) -> Path:
        path = cast(Path, self._source.metadata) / folder / SINGLE_FILE
        return path if path.is_file() else path.with_name(TORCH_FILE)


@dataclass(frozen=True)
class _Headless(RankBuilder):
    """Leaves a language model's head out."""

    omitted: str = ""

    def matrix(self, outputs: Mapping[str, int], inputs: int, **options: Any) -> Matrix:
        return None if self.omitted in outputs else super().matrix(outputs, inputs, **options)


def _read_vocabulary(args: EngineArgs, source: locate.Source) -> Mapping[str, int]:
    import tokenizers

    metadata = locate.tokenizer_metadata(args, source)
    if not isinstance(metadata, Path):
        return {token: index for index, token in enumerate(metadata.get("tokenizer.ggml.tokens", Strings))}
    try:
        return dict(tokenizers.Tokenizer.from_file(str(metadata / "tokenizer.json")).get_vocab())
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"The tokens to classify by need a tokenizer.json ({error}); pass --tokenizer.") from None
