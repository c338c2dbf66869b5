"""What a model could serve on given devices, by the engine's own arithmetic, and which settings would serve more."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from octavo.backends.cache_formats import CACHE_DTYPES, default_cache_dtype, gpu_activation_type
from octavo.core.default_speculation import Choice, choose_speculation
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.memory import MemorySizes, blocks_for_context, size_memory
from octavo.core.parallelism import Parallelism
from octavo.loading.model_spec import ModelSpec

USUAL_CONTEXT = 4096
_HIGH_UTILIZATION = 0.95
_LAYOUTS = ((1, 1), (2, 1), (4, 1), (8, 1), (8, 2), (8, 3), (8, 4), (8, 8))
"""Tensor and pipeline sizes to try. A node has up to 8 GPUs, and ranks that share a layer belong on one node."""


@dataclass(frozen=True)
class Setup:
    args: EngineArgs
    device: DeviceInfo
    parallel: Parallelism = field(default_factory=Parallelism)
    num_devices: int | None = None
    """How many there are. None means as many as it takes."""

    @property
    def num_ranks(self) -> int:
        return self.parallel.num_devices * self.args.data_parallel_size


@dataclass(frozen=True)
class Capacity:
    model: ModelInfo | None
    """What each rank would report, if the model can be split so."""
    sizes: MemorySizes | None
    """None if the engine would refuse to start."""
    refusal: str | None = None
    speculation: Choice | None = None

    @property
    def context(self) -> int:
        return self.sizes.max_model_len if self.sizes else 0

    def users(self, tokens: int) -> int:
        """The sequences of this length that can decode at once on one replica, sharing no prefix."""
        if (sizes := self.sizes) is None:
            return 0
        return min(sizes.layout.num_blocks // blocks_for_context(sizes.layout, tokens, 1), sizes.max_num_seqs)


class Sharding:
    """What a model would ask of each device under other layouts than its own, by the arithmetic that loading uses."""

    def __init__(self, spec: ModelSpec, default_cache_dtype: np.dtype[Any], bfloat16_bits: int) -> None:
        self._default_cache_dtype = default_cache_dtype
        self._describe = cache(lambda dtype, parallel: spec.describe(dtype, bfloat16_bits, parallel))
        self.whole = self.rank_info(Parallelism())

    @classmethod
    def on(cls, device: DeviceInfo, args: EngineArgs, spec: ModelSpec) -> "Sharding":
        is_exact = args.dtype in ("float", "float32")
        cache_dtype = default_cache_dtype(exact=is_exact, integer_products=device.bfloat16_bits < 16)
        if device.is_gpu:
            cache_dtype = gpu_activation_type(args.dtype, spec.activation_dtype)
        return cls(spec, cache_dtype, device.bfloat16_bits)

    @property
    def has_experts(self) -> bool:
        return self.whole.num_active_parameters < self.whole.num_parameters

    def rank_info(self, parallel: Parallelism, kv_cache_dtype: str = "auto") -> ModelInfo:
        """What every rank would report. Refuses a split that the model does not allow."""
        return self._describe(CACHE_DTYPES.get(kv_cache_dtype, self._default_cache_dtype), parallel)


class CapacityEstimator:
    def __init__(self, sharding: Sharding, environ: Mapping[str, str]) -> None:
        self._sharding = sharding
        self._environ = environ

    def capacity(self, setup: Setup) -> Capacity:
        model = None
        needed = setup.num_ranks
        try:
            model = self._sharding.rank_info(setup.parallel, setup.args.kv_cache_dtype)
            if setup.num_devices is not None and needed > setup.num_devices:
                raise SettingError(f"These flags need {needed} GPUs, not {setup.num_devices}.")
            device = setup.device
            if not device.is_gpu:  # Ranks on a CPU share its memory.
                total, free = device.total_memory_bytes // needed, device.free_memory_bytes // needed
                device = replace(device, total_memory_bytes=total, free_memory_bytes=free)
            choice = choose_speculation(setup.args, model, device, self._environ)
            return Capacity(choice.model, size_memory(choice.args, choice.model, device, self._environ), None, choice)
        except SettingError as error:
            return Capacity(model and (model.without_drafter or model), None, str(error))

    def longest_context(self, setup: Setup) -> int:
        return self.capacity(_with_args(setup, max_model_len=None)).context

    def remedies(self, setup: Setup, context: int) -> Iterator[Setup]:
        """Changed setups that serve `context` tokens, or as many as they say. Each is checked, and is enough alone."""
        asked = setup.args.max_model_len not in (None, -1)
        if asked and (longest := self.longest_context(setup)) and longest < context:
            yield _with_args(setup, max_model_len=longest)
        narrow = _with_args(setup, kv_cache_dtype="fp8" if setup.device.is_gpu else "int8")
        changes = [narrow] if setup.args.kv_cache_dtype in ("auto", "float16") else []
        share = setup.args.gpu_memory_utilization
        if (share or 0) < _HIGH_UTILIZATION and (share or setup.device.is_gpu):
            changes.append(_with_args(setup, gpu_memory_utilization=_HIGH_UTILIZATION))
        if setup.args.kv_cache_memory_bytes or setup.args.num_gpu_blocks_override:
            changes.append(_with_args(setup, kv_cache_memory_bytes=None, num_gpu_blocks_override=None))
        yield from (change for change in changes if self.capacity(change).context >= context)
        if setup.device.is_gpu:
            yield from self._other_layouts(setup, context, may_shorten=asked)

    def _other_layouts(self, setup: Setup, context: int, *, may_shorten: bool) -> Iterator[Setup]:
        """The longest context on the devices at hand, and then the fewest devices that serve `context`."""
        for tensor, pipeline in _LAYOUTS:
            for parallel in self._equal_layouts(tensor, pipeline, setup.parallel.experts):
                change = replace(setup, parallel=parallel, num_devices=None)
                if parallel == setup.parallel or self.capacity(change).model is None:
                    continue
                if self.capacity(change).context >= context:
                    yield change
                    return
                if may_shorten and change.num_ranks == setup.num_devices and (longest := self.longest_context(change)):
                    yield _with_args(change, max_model_len=min(longest, context))
                break

    def _equal_layouts(self, tensor: int, pipeline: int, experts: bool) -> Iterator[Parallelism]:
        """Ways to use that many devices, for a model whose heads or widths do not divide."""
        yield Parallelism(tensor, pipeline, experts)
        if self._sharding.has_experts and not experts:
            yield Parallelism(tensor, pipeline, experts=True)
        while tensor > 1:
            tensor, pipeline = tensor // 2, pipeline * 2
            yield Parallelism(tensor, pipeline, experts)


def _with_args(setup: Setup, **changes: object) -> Setup:
    return replace(setup, args=replace(setup.args, **changes))  # type: ignore[arg-type]
