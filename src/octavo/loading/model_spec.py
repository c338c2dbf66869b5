"""A model between its config and its weights: it can be described at once, and loaded later."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np

from octavo.backends.accelerator import Accelerator
from octavo.backends.base import Backend
from octavo.backends.cache_formats import cache_name
from octavo.backends.select import chosen_backend
from octavo.checkpoint.fingerprints import OpenedSource, fingerprints
from octavo.checkpoint.formats import FLOAT32, IDS, WEIGHT_DTYPES, Weight, common_format
from octavo.checkpoint.fused_experts import separate_experts
from octavo.checkpoint.gguf.model import GgufModel
from octavo.checkpoint.gguf.source import GgufSource
from octavo.checkpoint.heads import has_own_head
from octavo.checkpoint.layered import LayeredTensors
from octavo.checkpoint.locate import config_metadata, open_model
from octavo.checkpoint.slices import FormatOf
from octavo.checkpoint.source import INDEX_FILE, SINGLE_FILE, ModelSource
from octavo.checkpoint.tensors import Checkpoint, Source, some_tensors
from octavo.checkpoint.text_names import TRANSPOSED_IN_TOWERS, is_of_a_tower, text_name, tower_name
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import SettingError, StartupError
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import SOLE_RANK, Parallelism, Rank
from octavo.core.pictures import VisionInfo
from octavo.loading.builder import RankBuilder
from octavo.loading.cache_space import size_limit
from octavo.loading.config_file import read_settings, unread_overrides
from octavo.loading.dummy_tensors import MetaTensors, RandomTensors
from octavo.loading.inventory import Inventory
from octavo.loading.loader import Loader, progress_bar
from octavo.loading.packed_image import open_image
from octavo.loading.quantisation import Quantisation
from octavo.loading.quantisation_config import check_quantiser_files, with_modelopt_config
from octavo.loading.shares import Share, Shares, SlicedTensors, check_layout
from octavo.loading.storage import Storage, is_mtp, mtp_layers
from octavo.loading.tower_spec import (
    NO_TOWER_WEIGHTS,
    check_stages,
    find_tower,
    flatten_towers,
    is_read_by,
    lacks_tower_weights,
)
from octavo.loading.weight_map import WeightMap, adapter_targets
from octavo.loading.weight_sizes import adapter_slot_bytes, matrix_bytes_by_format, vector_bytes
from octavo.models.base import Builder, FamilyConfig, LayeredModel, Model
from octavo.models.family import Family
from octavo.models.layers.decoder import DenseModel
from octavo.models.layers.rope import context_warning, for_context
from octavo.models.registry import find_family
from octavo.models.settings import Settings
from octavo.models.towers.base import TowerSpec

if TYPE_CHECKING:
    from octavo.checkpoint.gguf.tensors import GgufCheckpoint

logger = logging.getLogger(__name__)

CONVERSIONS = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
"""float32 is no conversion: kernels upcast weights as they read them, which loses nothing."""
_LIVE_ROWS = 4
"""A step's buffers, in rows of the widest product. DeepSeek-V3.2 was measured at 2, and V4-Flash at 3.4."""
_BUFFERS = ("e_score_correction_bias", ".gate.bias", "layer_scalar", "std_bias", "std_scale", "put_min", "put_max")
"""The endings of tensors that no gradient changes, and that a trainer's parameters therefore leave out."""

Reading: TypeAlias = tuple[Family[Any], FamilyConfig, Storage, range]
"""What a config says. The range has its multi-token prediction layers."""


class ModelSpec:
    why_no_mtp: str | None = None

    def __init__(
        self, args: EngineArgs, rank: Rank = SOLE_RANK, source: ModelSource | GgufSource | None = None
    ) -> None:
        """Refuses a split that the model does not allow. `source` is the model's, if that is open already."""
        self._args = args
        self._rank = rank
        self._source = source or open_model(args)
        self._shows_progress = args.use_tqdm_on_load
        if args.revision and self._source.is_folder:
            logger.warning("--revision has no effect, since %s is on this machine", args.model)
        metadata = config_metadata(args, self._source)
        settings = read_settings(metadata, args.hf_overrides)
        if not isinstance(self._source, GgufSource):
            settings = with_modelopt_config(settings, self._source.metadata)
        self._stated_config = settings.values, isinstance(metadata, Path) and (metadata / "config.json").read_bytes()
        self.family, self.config, self._storage, self._mtp_layers = self._read(settings)
        if isinstance(self.config, ModelConfig):
            self.config = for_context(self.config, args.max_model_len)
        found = self._find_tower(settings)
        self.tower: TowerSpec | None = None if isinstance(found, str) else found
        self._why_no_vision = found if isinstance(found, str) else ""
        if self.tower:
            self.config = self.tower.text
        if unread := list(unread_overrides(metadata, args.hf_overrides, self._read_with_tower)):
            logger.warning("This model has no use for %s in --hf-overrides; check the spelling", ", ".join(unread))
        if isinstance(self._source, GgufSource):
            self._storage.stated_format = _gguf_tensors(self._source.metadata).stated_format
        else:
            check_quantiser_files(settings, self._source.metadata)
        self._quantisation = Quantisation(
            args, "gguf" if isinstance(self._source, GgufSource) else self._storage.method
        )
        self._is_dummy = args.load_format == "dummy"
        self._conversion = _asked_conversion(args)
        self.is_update = False
        """Whether the weights replace those of the start. They will soon be replaced too, so no cache keeps them."""
        self._opened: OpenedSource | None = None
        """The checkpoint, once it has been loaded."""
        self._fingerprints: object = None
        """Of its files, as they were throughout the load. Only stored prefixes need them."""
        self._layered: LayeredTensors | None = None
        self._needs_checkpoint = True
        _check_range(args, self.family)
        self._has_seen_tables = False
        self._untie_own_head(download=False)
        if rank != SOLE_RANK:
            check_layout(rank.parallel, self.inventory(FLOAT32))
        elif args.enable_expert_parallel:
            check_layout(Parallelism(experts=True), self.inventory(FLOAT32))
        if args.quantization:
            size_limit()  # Refuses a malformed limit before any weight is read.

    @property
    def activation_dtype(self) -> str | None:
        """What `--dtype auto` goes by on a GPU: the checkpoint's type, unless the family is known to overflow it."""
        return "bfloat16" if self.family.conventions.overflows_float16 else self.config.dtype

    @property
    def source(self) -> ModelSource | GgufSource:
        return self._source

    def with_tensors(self, updates: Sequence[Sequence[Path]], *, is_partial: bool) -> Self:
        """The loaded model, with the tensors of these files over its checkpoint's. The new update comes first."""
        assert self._opened is not None
        spec = copy(self)
        spec.is_update = True
        spec._conversion = _asked_conversion(self._args)
        if self._may_untie and has_own_head(self._headers(updates[0]).stored, self.family.conventions.tables):
            spec.config = replace(cast(ModelConfig, self.config), tied_embeddings=False)
        inventory, is_spare = spec._outline(FLOAT32)
        layers = [spec._open(files, inventory) for files in updates]
        new = layers[0]
        given = {name: weight for name, weight in inventory.weights.items() if name in new}
        new.check(given, is_spare)
        missing = self._missing_parameters(inventory, given)
        if missing and not is_partial:
            raise StartupError(f"The update lacks {some_tensors(missing)}, and is not marked as partial.")
        base = self._opened.source
        holders = {
            name: next((layer for layer in layers if layer.has_in_own_files(name)), new if name in new else base)
            for name in inventory.weights
        }
        spec._layered = LayeredTensors(holders)
        spec._needs_checkpoint = base in holders.values()
        return spec

    def check_unchanged(self) -> None:
        """Refuse to load again from files that no longer hold what was loaded."""
        if self._opened and self._needs_checkpoint and (path := self._opened.changed_file()):
            raise StartupError(
                f"{path} has changed or gone since it was loaded, so reload the weights or send all of them."
            )

    @property
    def has_mtp_layer(self) -> bool:
        """By its config."""
        is_stated = self.family.has_mtp(self.config) if self.family.has_mtp else bool(self._mtp_layers)
        return is_stated and self.family.build_with_mtp is not None

    def identify_weights(self) -> object | None:
        """Once loaded: a value whose `repr` tells this model from any other, or None if no files vouch for it."""
        if self.is_update or not self._fingerprints:
            return None
        try:
            code = Path(inspect.getfile(self.family.build)).read_bytes()  # A plugin's is not in Octavo's source.
        except (OSError, TypeError):
            return None
        build = code, self.family.build.__qualname__
        return self._fingerprints, build, self.config, self._stated_config, bool(self.tower)

    def inventory(self, cache_dtype: np.dtype[Any]) -> Inventory:
        """Every tensor and cache state of the model."""
        return self._outline(cache_dtype)[0]

    def describe(
        self, cache_dtype: np.dtype[Any], bfloat16_bits: int = 16, parallel: Parallelism | None = None
    ) -> ModelInfo:
        """With bytes and states that cover any one rank, of this or another layout. Reads and downloads no weight."""
        inventory, is_spare = self._outline(cache_dtype)
        format_of = self._expected_formats(inventory, is_spare)
        shares = Shares(self._build, parallel or self._rank.parallel, inventory, format_of)
        fullest = shares.fullest
        vision = self._describe_tower(inventory, fullest[0], bfloat16_bits)
        sizes = []
        slot_bytes = 0
        for share in fullest:
            formats = self._quantisation.formats(share)
            sizes.append(matrix_bytes_by_format(share.inventory, formats, self._conversion, bfloat16_bits))
            if self._args.enable_lora:
                slot_bytes = max(slot_bytes, adapter_slot_bytes(share.inventory, formats, self._args.max_lora_rank))
        weight_bytes = [size.total() + vector_bytes(s.inventory) for size, s in zip(sizes, fullest, strict=True)]
        weight_bytes[0] += vision.weight_bytes if vision else 0
        return ModelInfo(
            family=self.family.model_type,
            vocab_size=self.config.vocab_size,
            max_context=self.config.max_context,
            context_warning=context_warning(self.config.rope) if isinstance(self.config, ModelConfig) else None,
            eos_token_ids=self.config.eos_token_ids,
            num_parameters=inventory.num_parameters - inventory.num_tower_parameters,
            num_active_parameters=inventory.num_active_parameters,
            weight_bytes=max(weight_bytes),
            weight_dtype=sum(sizes, Counter[str]()).most_common(1)[0][0],
            cache_dtype=cache_name(inventory.cache_dtype),
            states=shares.states,
            why_no_mtp=self.why_no_mtp,
            recurrent_states=shares.recurrent_states,
            adapter_targets=adapter_targets(inventory) if self._args.enable_lora else {},
            interleaves_experts=bool(self.family.conventions.interleaved),
            adapter_bytes=self._args.max_loras * slot_bytes,
            activation_bytes=_LIVE_ROWS * max(s.inventory.widest_row for s in fullest) * FLOAT32.itemsize,
            vision=vision,
            why_no_vision=self._why_no_vision,
            tower_bytes=vision.token_activation_bytes * vision.max_tile_tokens if vision else 0,
        )

    def _describe_tower(self, whole: Inventory, first: Share, bfloat16_bits: int) -> VisionInfo | None:
        if self.tower is None:
            return None
        check_stages(self.tower, first.rank.parallel)
        sizes = matrix_bytes_by_format(first.inventory, first.format_of, self._conversion, bfloat16_bits, tower=True)
        return replace(self.tower.info, num_parameters=whole.num_tower_parameters, weight_bytes=sizes.total())

    def lack_of_weights(self) -> str | None:
        """Why `load` would not find its files."""
        if self._is_dummy or isinstance(self._source, GgufSource):
            return None
        return self._source.lack_of_weights(self._skipping(self._lazy_spares()))

    def check_files(self) -> None:
        """Refuse what `load` would refuse on the files' headers, as far as those are at hand."""
        if isinstance(self._source, GgufSource) and not self._is_dummy:
            _gguf_tensors(self._source.metadata).check(self.inventory(FLOAT32).weights)
        elif files := self._weight_files(self._lazy_spares(), download=False):
            inventory, is_spare = self._outline(FLOAT32)
            self._open(files, inventory).check(inventory.weights, is_spare)

    def download(self) -> None:
        """Fetch the files that `load` will read, and refuse what it would refuse on their headers."""
        self._untie_own_head(download=True)
        self._checked_tensors(*self._outline(FLOAT32))

    def load(self, backend: Backend, last_in: CacheLayout | None = None) -> tuple[Model, WeightMap]:
        """The rank's part of the model, and its weights. A draft model's states are the last in their layout."""
        if isinstance(backend, Accelerator) and not backend.takes_values:
            shares, weights = self._load_meta(backend)
        else:
            shares, weights = self._load_values(backend)
        return shares.build(self._rank, backend, weights, last_in), weights

    def _load_values(self, backend: Backend) -> tuple[Shares, WeightMap]:
        self._untie_own_head(download=True)
        whole, is_spare = self._outline(backend.cache_dtype)
        source, files = self._checked_tensors(whole, is_spare)
        if self._layered is None:
            self._opened = OpenedSource(source, files)
        files = [] if self.is_update else files
        before = fingerprints(files) if self._args.prefix_cache_dir is not None else None
        shares = Shares(self._build, self._rank.parallel, whole, source.format)
        share = shares.of(self._rank)
        sliced = SlicedTensors(source, share.inventory.slices)
        with (
            self._quantisation.applied(sliced, share, files, self._storage.config) as tensors,
            progress_bar(
                "Loading weights", share.inventory.num_parameters, shown=self._rank.reports and self._shows_progress
            ) as advance,
        ):
            # Quantised weights are small on disk already, or have their own place in the cache.
            is_plain = all(isinstance(tensors.format(name), np.dtype) for name in share.inventory.weights)
            reading = self.family.model_type, self.family.conventions.transposed, self.family.conventions.interleaved
            recipe = reading, self._conversion, share.inventory.products, share.inventory.slices
            image = open_image(backend, files, recipe) if is_plain else None
            ready = image.read() if image else None
            weights = Loader(backend, tensors, self._conversion, advance).load(share.inventory, ready)
        self._fingerprints = before if before and before == fingerprints(files) else None
        if image and ready is None:
            image.write([loaded.matrix for loaded in weights.loaded])
        return shares, weights

    def _load_meta(self, backend: Backend) -> tuple[Shares, WeightMap]:
        """With the shapes and formats that real weights would end up with, and no values."""
        whole, is_spare = self._outline(backend.cache_dtype)
        shares = Shares(self._build, self._rank.parallel, whole, self._expected_formats(whole, is_spare))
        share = shares.of(self._rank)
        format_of = self._quantisation.formats(share)
        weights = {
            name: Weight(weight.shape, common_format([format_of(name)], self._conversion))
            for name, weight in share.inventory.weights.items()
        }
        return shares, Loader(backend, MetaTensors(weights), self._conversion, lambda count: None).load(share.inventory)

    def _read(self, settings: Settings) -> Reading:
        return read_family(find_family(settings), settings)

    def _build(self, builder: Builder) -> Model:
        model = self.family.build(builder, self.config)
        if self.tower:
            cast(DenseModel[Any], model).attach(self.tower.build(builder.for_tower()), self.tower.num_deepstack)
        return model

    def _find_tower(self, settings: Settings) -> TowerSpec | str:
        return find_tower(self._args, settings, self.family.model_type, self.config, self._source)

    def _read_with_tower(self, settings: Settings) -> object:
        return self._read(settings), self._find_tower(settings)

    def _expected_formats(self, inventory: Inventory, is_spare: Callable[[str], bool]) -> FormatOf:
        """Configs often misstate the weights' type, so ask the files' headers if they are at hand."""
        if self._layered:
            return self._layered.format
        headers = self._open(self._weight_files(is_spare, download=False), inventory)
        return lambda name: headers.format(name) if name in headers else inventory.weights[name].format

    def _outline(self, cache_dtype: np.dtype[Any]) -> tuple[Inventory, Callable[[str], bool]]:
        """The inventory, and a test for the tensors that a checkpoint may hold beyond it, in any spelling."""
        inventory = Inventory(self._storage, cache_dtype)
        model = self._build(RankBuilder(inventory))
        inventory.num_layers = len(model.layers) if isinstance(model, LayeredModel) else None

        def is_spare(spelling: str) -> bool:
            if is_of_a_tower(spelling):
                return not (self.tower and is_read_by(self.tower, tower_name(spelling)))
            name = text_name(spelling)
            return is_mtp(name, self._mtp_layers) or model.is_spare(self.family.conventions.rename(name))

        return inventory, is_spare

    def _lazy_spares(self) -> Callable[[str], bool]:
        """The test for spare tensors, made on first use: listing a large model is slow, and only shards need it."""
        outline = cache(lambda: self._outline(FLOAT32))
        return lambda name: outline()[1](name)

    def _checked_tensors(self, inventory: Inventory, is_spare: Callable[[str], bool]) -> tuple[Source, list[Path]]:
        """The weights, and the files that hold them."""
        if self._layered:
            return self._layered, []
        if self._is_dummy:
            return RandomTensors(inventory.weights), []
        if isinstance(self._source, GgufSource):
            self.check_files()
            model = self._source.download()
            return _gguf_tensors(model), sorted({tensor.file.path for tensor in model.tensors.values()})
        checkpoint = self._open(files := self._weight_files(is_spare, download=True), inventory)
        if self.tower and lacks_tower_weights(self._source):
            raise StartupError(f"The download shows that {NO_TOWER_WEIGHTS}; start again to serve the text model.")
        checkpoint.check(inventory.weights, is_spare)
        return checkpoint, files

    def _missing_parameters(self, inventory: Inventory, given: Collection[str]) -> list[str]:
        """A trainer may lack a tower or an MTP layer, but only as a whole."""

        def part(name: str) -> str:
            return "tower" if is_of_a_tower(name) else "mtp" if is_mtp(name, self._mtp_layers) else "model"

        parts = {"model", *map(part, given)}
        trained = (
            name for name, (_, kind) in inventory.weights.items() if not (kind is IDS or name.endswith(_BUFFERS))
        )
        return [name for name in trained if name not in given and part(name) in parts]

    @property
    def _may_untie(self) -> bool:
        return isinstance(self.config, ModelConfig) and self.config.tied_embeddings

    def _untie_own_head(self, *, download: bool) -> None:
        """A head that differs from the embedding beats `tie_word_embeddings`. Only the weights can show one."""
        if self._has_seen_tables or self._layered or not self._may_untie:
            return
        tables = self.family.conventions.tables
        if isinstance(self._source, GgufSource):
            is_own = self._storage.stated_format(tables.head) is not None
        else:
            files = self._weight_files(self._lazy_spares(), download=download)
            self._has_seen_tables = bool(files)
            is_own = has_own_head(self._headers(files).stored, tables)
        self.config = replace(cast(ModelConfig, self.config), tied_embeddings=not is_own)

    def _weight_files(self, is_spare: Callable[[str], bool], *, download: bool) -> list[Path]:
        """The safetensors files. Without `download`, none unless all are here."""
        source = self._source
        if self._is_dummy or isinstance(source, GgufSource):
            return []
        return (source.weight_files if download else source.present_weight_files)(self._skipping(is_spare))

    def _skipping(self, is_spare: Callable[[str], bool]) -> Callable[[str], bool]:
        """The tensors that are no reason to fetch a shard. A tied head is one, as it has to be compared."""
        conventions = self.family.conventions
        return lambda name: is_spare(name) and conventions.model_name(name) != conventions.tables.head

    def _headers(self, paths: Sequence[Path]) -> Checkpoint:
        return Checkpoint(paths, self.family.conventions.model_name, self._storage.scheme.fp8_block)

    def _open(self, paths: Sequence[Path], inventory: Inventory) -> Checkpoint:
        checkpoint = self._headers(paths)
        conventions = self.family.conventions
        height = self._storage.scheme.fp8_block[0]
        checkpoint.stored = separate_experts(checkpoint.stored, conventions.rename, inventory.shapes, height)
        flatten_towers(checkpoint.stored, inventory.shapes)
        transposed = conventions.transposed + TRANSPOSED_IN_TOWERS
        checkpoint.rearrange(transposed=transposed, interleaved=conventions.interleaved)
        embedding, head = conventions.tables
        if head not in inventory.weights and head in checkpoint:  # Of two tied weights, a writer may keep either.
            checkpoint.stored.setdefault(embedding, checkpoint.stored[head])
        checkpoint.recognise(inventory.shapes if paths else {}, self._storage.scheme.dialect)
        return checkpoint


def read_family(family: Family[Any], settings: Settings) -> Reading:
    if settings.text("transformers_weights", SINGLE_FILE) not in (SINGLE_FILE, INDEX_FILE):
        raise settings.invalid("transformers_weights", f"{SINGLE_FILE} or {INDEX_FILE}")
    config = family.read_config(settings)
    return family, config, Storage(settings, family.conventions, config.dtype), mtp_layers(settings, config)


def _gguf_tensors(model: GgufModel) -> "GgufCheckpoint":
    """Other checkpoints start without the table of GGUF's architectures."""
    from octavo.checkpoint.gguf.tensors import GgufCheckpoint

    return GgufCheckpoint(model)


def _asked_conversion(args: EngineArgs) -> np.dtype[Any] | None:
    return WEIGHT_DTYPES[CONVERSIONS[args.dtype]] if args.dtype in CONVERSIONS else None


def _check_range(args: EngineArgs, family: Family[Any]) -> None:
    """On a CPU, `--dtype` is only about the weights."""
    if family.conventions.overflows_float16 and args.dtype in ("half", "float16") and chosen_backend(args) == "gpu":
        raise SettingError(
            f"--dtype {args.dtype} cannot be honoured on a GPU, as the activations of {family.known_as} "
            "exceed float16's range; use auto or bfloat16."
        )
