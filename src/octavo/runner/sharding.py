"""What a model would ask of each device under other layouts than its own, by the arithmetic that loading uses."""

from functools import cache
from typing import Any

import numpy as np

from octavo.backends.cache_formats import CACHE_DTYPES
from octavo.core.engine_info import ModelInfo
from octavo.core.parallelism import Parallelism
from octavo.runner.model_spec import ModelSpec


class Sharding:
    def __init__(self, spec: ModelSpec, default_cache_dtype: np.dtype[Any], bfloat16_bits: int) -> None:
        self._default_cache_dtype = default_cache_dtype
        self._describe = cache(lambda dtype, parallel: spec.describe(dtype, bfloat16_bits, parallel))
        self.whole = self.rank_info(Parallelism())

    @property
    def has_experts(self) -> bool:
        return self.whole.num_active_parameters < self.whole.num_parameters

    def rank_info(self, parallel: Parallelism, kv_cache_dtype: str = "auto") -> ModelInfo:
        """What every rank would report. Refuses a split that the model does not allow."""
        return self._describe(CACHE_DTYPES.get(kv_cache_dtype, self._default_cache_dtype), parallel)
