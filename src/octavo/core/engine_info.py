"""Facts about a model and a running engine, for the layers above them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from octavo.core.cache_layout import LayerState, RecurrentState, SlotLayout
from octavo.core.pictures import VisionInfo
from octavo.core.pooling import PoolingInfo


@dataclass(frozen=True)
class DrafterInfo:
    """A draft of any kind, or an MTP layer. Its bytes and cache states are counted in those of the `ModelInfo`."""

    num_parameters: int
    num_active_parameters: int
    weight_bytes: int
    weight_dtype: str
    max_context: int
    num_head_parameters: int = 0
    """Of the model's head, if each guess reads that as well."""


@dataclass(frozen=True)
class ModelInfo:
    """What a runner knows before it reads any weight."""

    family: str
    vocab_size: int
    max_context: int
    context_warning: str | None = field(default=None, kw_only=True)
    eos_token_ids: tuple[int, ...]
    """From config.json alone."""
    num_parameters: int
    num_active_parameters: int
    """Those that a token meets: all but the experts that it is not routed to."""
    weight_bytes: int
    """The most that the weights will take on the device."""
    weight_dtype: str
    cache_dtype: str
    states: tuple[LayerState, ...]
    recurrent_states: tuple[RecurrentState, ...] = field(default=(), kw_only=True)
    adapter_targets: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False, kw_only=True)
    """The [outputs, inputs] of each module that an adapter may change. Without --enable-lora there are none."""
    classifier_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False, kw_only=True)
    """Those of the tensors in a classifier's head, which an adapter may replace. The labels' layer is last."""
    interleaves_experts: bool = field(default=False, kw_only=True)
    """Whether the rows of a fused expert's two halves take turns, in the checkpoint and so in its adapters."""
    adapter_bytes: int = field(default=0, kw_only=True)
    """The most that the adapters' slots will take on the device."""
    activation_bytes: int = field(default=0, kw_only=True)
    """A generous estimate of the memory that a step needs for each of its tokens."""
    drafter: DrafterInfo | None = field(default=None, kw_only=True)
    without_drafter: "ModelInfo | None" = field(default=None, repr=False, kw_only=True)
    """The model alone, if its MTP layer is there by default, and so has to yield where memory is short."""
    why_no_mtp: str | None = field(default=None, kw_only=True)
    """For a model with an MTP layer that the default leaves out."""
    pooling: PoolingInfo | None = field(default=None, kw_only=True)
    """None for a model that generates."""
    vision: VisionInfo | None = field(default=None, kw_only=True)
    why_no_vision: str = field(default="it is a text model", kw_only=True)
    """Without `vision`, this ends the sentence "This model takes no pictures, as ..."."""
    tower_bytes: int = field(default=0, kw_only=True)
    """A generous estimate of the device's memory that reading the largest tile needs, beside the weights."""

    @property
    def max_overrun(self) -> int:
        """The tokens by which a step may exceed its budget, to take a picture that cannot be cut."""
        return self.vision.max_tile_tokens if self.vision and self.vision.attends_both_ways else 0

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("generate",) if self.pooling is None else self.pooling.tasks

    @property
    def is_encoder(self) -> bool:
        return self.pooling is not None and self.pooling.is_encoder


@dataclass(frozen=True)
class DeviceInfo:
    backend: str
    name: str
    kernels: str
    """For people: the instruction set and threads, or the array library."""
    total_memory_bytes: int
    free_memory_bytes: int
    flops: float
    """A rough rate of arithmetic, which sizes the default token budget."""
    bfloat16_bits: int = 16
    """What a bfloat16 weight takes once it is loaded."""
    flops_per_core: float | None = None
    few_rows_share: float = 1.0
    """Of `flops`, what the few rows of a draft can count on."""

    @property
    def is_gpu(self) -> bool:
        return self.backend == "gpu"


@dataclass(frozen=True)
class EngineInfo:
    """The settings that the engine ended up with."""

    model: ModelInfo
    device: DeviceInfo
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    cache_bytes: int
    """Of blocks and slots together."""
    loaded_weight_bytes: int
    enable_prefix_caching: bool
    enable_chunked_prefill: bool
    overlaps_planning: bool = False
    has_tiers: bool = False
    """Whether prefixes are also kept outside the cache."""
    speculation: str = ""
    """For people: where drafts come from, or why there are none."""
    slots: SlotLayout = field(default_factory=SlotLayout)


@dataclass(slots=True)
class StepSummary:
    """What a caller with a clock needs to know of a step."""

    num_tokens: int = 0
    started_ids: Sequence[int] = ()
    """The sequences that it admitted for the first time."""
    is_stalled: bool = False
    """Whether nothing could run. Until a sequence is added or a late mask comes, nothing will."""
    is_under_way: bool = False
    """Only from an engine in another process, with `is_stalled`: its step has not ended yet."""
    began_at: float | None = None
    """Only from such an engine: when its step began, as `time.time` gives it."""


@dataclass(frozen=True)
class EngineStats:
    """A snapshot. The counts of tokens and preemptions run from the engine's start."""

    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0
    """The share of blocks that sequences hold, from 0 to 1."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    restored_tokens: int = 0
    """Those that were loaded from host memory or a folder."""
    num_preemptions: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    num_deferred: int = 0
    """Of the waiting, those that were passed over as it is not their adapter's turn."""
    num_drafts: int = 0
    """The times that a step checked some guessed tokens of a sequence."""
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    """The accepted tokens at each place in a draft. Without speculation there are no places."""

    @classmethod
    def total(cls, replicas: Sequence["EngineStats"]) -> "EngineStats":
        if len(replicas) == 1:
            return replicas[0]
        combine: dict[type, Callable[[Any], Any]] = {
            int: sum,
            float: lambda shares: sum(shares) / len(shares),
            frozenset: lambda sets: frozenset().union(*sets),
            tuple: lambda rows: tuple(map(sum, zip(*rows, strict=True))),
        }
        columns = ((type(one.default), [getattr(stats, one.name) for stats in replicas]) for one in fields(cls))
        return cls(*(combine[kind](column) for kind, column in columns))

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)
