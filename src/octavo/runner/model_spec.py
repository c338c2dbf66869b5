"""A model between its config and its weights: it can be described at once, and loaded later."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from octavo.backends.base import Backend
from octavo.checkpoint.progress import progress_bar
from octavo.checkpoint.source import ModelSource
from octavo.checkpoint.tensors import WEIGHT_DTYPES, Checkpoint, RandomTensors, Tensors
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.models.base import Model
from octavo.models.builders import Inventory, Loader, common_dtype
from octavo.models.config_file import read_settings
from octavo.models.registry import find_family

logger = logging.getLogger(__name__)

FLOAT32 = WEIGHT_DTYPES["float32"]
CONVERSIONS = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
"""float32 is no conversion: kernels widen weights as they read them, which loses nothing."""
TILE_OUTPUTS, TILE_INPUTS, INPUTS_PER_SCALE = 64, 4, 256
"""Bounds on a back end's packing: it pads a matrix to whole tiles, and may keep a scale for each run of inputs."""


class ModelSpec:
    def __init__(self, args: EngineArgs) -> None:
        self._source = ModelSource(args.model, args.revision, args.download_dir, args.hf_token)
        if args.revision and self._source.is_folder:
            logger.warning("--revision has no effect, since %s is a folder", args.model)
        settings = read_settings(self._source.metadata_folder(), args.hf_overrides)
        self.family = find_family(settings)
        self.config = self.family.read_config(settings)
        self._is_dummy = args.load_format == "dummy"
        self._conversion = WEIGHT_DTYPES[CONVERSIONS[args.dtype]] if args.dtype in CONVERSIONS else None

    def inventory(self, cache_dtype: np.dtype[Any]) -> Inventory:
        """Every tensor and cache state of the model."""
        inventory = Inventory(cache_dtype)
        self.family.build(inventory, self.config)
        return inventory

    def describe(self, cache_dtype: np.dtype[Any]) -> ModelInfo:
        """Reads no weight and downloads none."""
        inventory, stored = self.inventory(cache_dtype), self._stored_dtypes()
        sizes: dict[np.dtype[Any], int] = {}
        for names in inventory.products:
            dtype = common_dtype(stored.get(name, self._assumed_dtype()) for name in names)
            values = sum(_packed_values(*inventory.shapes[name]) for name in names)
            sizes[dtype] = sizes.get(dtype, 0) + values * dtype.itemsize
        vector_values = sum(_round_up(shape[0], TILE_OUTPUTS) for shape in inventory.shapes.values() if len(shape) == 1)
        return ModelInfo(
            family=self.family.model_type,
            vocab_size=self.config.vocab_size,
            max_context=self.config.max_context,
            eos_token_ids=self.config.eos_token_ids,
            num_parameters=inventory.num_parameters,
            weight_bytes=sum(sizes.values()) + vector_values * FLOAT32.itemsize,
            weight_dtype=max(sizes, key=sizes.__getitem__).name,
            cache_dtype=cache_dtype.name,
            states=tuple(inventory.states),
        )

    def load(self, backend: Backend) -> Model:
        inventory = Inventory(backend.cache_dtype)
        outline = self.family.build(inventory, self.config)
        tensors: Tensors
        if self._is_dummy:
            tensors = RandomTensors(self._assumed_dtype())
        else:
            tensors = checkpoint = Checkpoint(self._source.weight_files())
            checkpoint.check(inventory.shapes, outline.is_spare)
        with progress_bar("Loading weights", inventory.num_parameters) as advance:
            return self.family.build(Loader(backend, tensors, self._conversion, advance), self.config)

    def _assumed_dtype(self) -> np.dtype[Any]:
        if self._conversion is not None:
            return self._conversion
        return WEIGHT_DTYPES.get(self.config.dtype or "", FLOAT32)

    def _stored_dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Configs often misstate the weights' type, so ask the files' headers if they are at hand."""
        if self._is_dummy or self._conversion is not None:
            return {}
        stored = Checkpoint(self._source.present_weight_files()).stored
        return {name: tensor.dtype for name, tensor in stored.items()}


def _packed_values(outputs: int, inputs: int) -> int:
    return _round_up(outputs, TILE_OUTPUTS) * (_round_up(inputs, TILE_INPUTS) + math.ceil(inputs / INPUTS_PER_SCALE))


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
