"""The gpu back end. `Backend` and `Accelerator` document its methods, and `runtime/device.py` has its rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from octavo.backends.base import (
    SILU,
    Activation,
    AttentionLayer,
    Batch,
    BatchIndex,
    Collectives,
    Draw,
    EncoderAttention,
    Floats,
    HostMatrix,
    HostTensor,
    Ints,
    LogitEdits,
    LowRank,
    RowRun,
    Scores,
    StepLimits,
)
from octavo.backends.cache_formats import CACHE_DTYPES, CacheDtype
from octavo.backends.gpu.kernels import latent_prompts, rows, sampling, weights
from octavo.backends.gpu.kernels.attention import attention
from octavo.backends.gpu.kernels.cache import GpuCache, type_name
from octavo.backends.gpu.kernels.encoder_attention import encoder_attention
from octavo.backends.gpu.kernels.hyper_connections import GpuHyperConnections
from octavo.backends.gpu.kernels.inputs import hadamard
from octavo.backends.gpu.kernels.latent import GpuLatent
from octavo.backends.gpu.kernels.lora import Adapters, Lora
from octavo.backends.gpu.kernels.matmul import multiply
from octavo.backends.gpu.kernels.moe import GpuRouting, add_routes, sort_by_expert
from octavo.backends.gpu.kernels.pairs import Pairs
from octavo.backends.gpu.kernels.penalties import GpuTokenCounts
from octavo.backends.gpu.kernels.pooling import mean_rows
from octavo.backends.gpu.kernels.recurrent import GpuRecurrent
from octavo.backends.gpu.kernels.rows import GpuRope
from octavo.backends.gpu.kernels.weights import Weights
from octavo.backends.gpu.runtime.batch import Download, GpuBatch, send, send_batch
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.graphs import CapturedStep, Forward
from octavo.backends.gpu.runtime.tables import TablePool
from octavo.backends.gpu.shared_experts import mix_across_replicas
from octavo.backends.latent import LatentAttention
from octavo.backends.shared_experts import ExpertExchange, SharedExperts
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo

ROUGH_FLOPS_PER_UNIT = 2e12
INTERPRETER_FLOPS = 1e6


@dataclass
class GpuStack:
    weights: Weights
    num_parts: int
    adapters: Adapters | None = None
    """Allocated on first use. The profiling run uses all that a graph will, so none is allocated during a capture."""


@dataclass
class GpuMatrix:
    """A matrix is a stack of one until `load_stack` moves it into a larger one. Then it only takes adapters."""

    stack: GpuStack
    member: int = 0

    @property
    def alone(self) -> GpuStack:
        assert self.stack.weights.members == 1
        return self.stack


class GpuBackend:
    takes_values = True

    def __init__(self, gpu: Gpu, cache_dtype: CacheDtype | None = None) -> None:
        self.gpu = gpu
        self.cache_dtype = np.dtype(type_name(gpu.dtype)) if cache_dtype is None else cache_dtype
        self.latent = GpuLatent(gpu, self.cache_dtype)
        self.recurrent = GpuRecurrent(gpu)
        self.routing = GpuRouting(gpu)
        self.hyper_connections = GpuHyperConnections(gpu)
        self.ranks = GpuRanks(gpu)
        self._loaded_bytes = 0
        self._cache: GpuCache | None = None
        self._steps: list[CapturedStep] = []
        self._unrecorded_bytes: int | None = None
        """While profiling: what the graphs will take."""
        gpu.release_memory()
        self._free_at_start, self._total_bytes = gpu.memory()
        self._tables = TablePool(gpu)

    @classmethod
    def for_settings(cls, gpu: Gpu, args: EngineArgs) -> "GpuBackend":
        gpu.batch_invariant = bool(args.batch_invariant)
        if args.enable_lora:
            gpu.max_adapters, gpu.max_lora_rank = args.max_loras, args.max_lora_rank
        return cls(gpu, CACHE_DTYPES.get(args.kv_cache_dtype))

    def describe(self) -> DeviceInfo:
        gpu = self.gpu
        return DeviceInfo(
            backend="gpu",
            name=torch.cuda.get_device_name(gpu.device) if gpu.is_card else "Triton's interpreter",
            kernels=f"Triton {triton.__version__} for {gpu.target.arch}, {type_name(gpu.dtype)}",
            total_memory_bytes=self._total_bytes,
            free_memory_bytes=self._free_at_start,
            flops=gpu.target.num_units * ROUGH_FLOPS_PER_UNIT if gpu.device.type != "cpu" else INTERPRETER_FLOPS,
            bfloat16_bits=8 * gpu.dtype.itemsize,
        )

    def close(self) -> None:
        self.release_cache()

    def release_cache(self) -> None:
        self.gpu.enter()  # The next back end opens the calling thread's card.
        self._drop_cache()
        self._steps = []  # They hold the model.
        self.gpu.release_memory()

    # Loading

    def load_matrix(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None = None,
        *,
        activation: Activation | None = None,
        in_bulk: bool = False,
    ) -> GpuMatrix:
        return self._keep(weights.upload(self.gpu, parts, bias, is_gated=False, activation=activation), len(parts))

    def load_gated_matrix(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        bias: HostTensor | None = None,
        *,
        activation: Activation = SILU,
        in_bulk: bool = False,
    ) -> GpuMatrix:
        return self._keep(weights.upload(self.gpu, [gate, up], bias, is_gated=True, activation=activation), 2)

    def load_stack(self, matrices: Sequence[GpuMatrix]) -> GpuStack:
        members = [matrix.alone for matrix in matrices]
        assert all(member.adapters is None for member in members), "adapters come after stacking"
        stack = GpuStack(weights.stack([member.weights for member in members]), members[0].num_parts)
        self._loaded_bytes += stack.weights.num_bytes - sum(member.weights.num_bytes for member in members)
        for index, matrix in enumerate(matrices):
            matrix.stack, matrix.member = stack, index
        return stack

    def set_adapter(self, matrix: GpuMatrix, slot: int, parts: Sequence[LowRank]) -> None:
        self._adapters(matrix.stack).set(matrix.member, slot, parts)

    def load_vector(self, values: HostTensor) -> torch.Tensor:
        vector = self.gpu.tensor(values, torch.float32)
        self._loaded_bytes += vector.nbytes
        return vector

    def load_rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> GpuRope:
        on_device = None if axes is None else send(self.gpu, axes)
        return GpuRope(self.gpu.tensor(inverse_frequencies, torch.float32), float(magnitude), on_device)

    def loaded_bytes(self) -> int:
        return self._loaded_bytes

    def allocate_cache(self, layout: CacheLayout) -> GpuCache:
        self.gpu.release_memory()  # What loading left behind.
        self._cache = GpuCache(self._new_pool(layout), layout)
        return self._cache

    def begin_profile(self) -> None:
        self._unrecorded_bytes = 0

    def working_bytes(self) -> int:
        assert self._cache is not None
        taken = self._free_at_start - self.gpu.memory()[0] - self.loaded_bytes() - self._cache.pool.nbytes
        return max(taken, 0) + (self._unrecorded_bytes or 0)

    def resize_cache(self, layout: CacheLayout, max_context: int) -> None:
        assert self._cache is not None
        self._drop_cache()
        self.gpu.release_memory()
        self._cache.pool = self._new_pool(layout)
        self._cache.layout = layout
        self._unrecorded_bytes = None
        for step in self._steps:
            step.record(layout, max_context)

    def mark_steps(self) -> Callable[[], None]:
        return self.gpu.mark()

    def read_cache(self, cache: GpuCache, start: int, out: NDArray[np.uint8]) -> None:
        self.gpu.copy_aside(torch.from_numpy(out), cache.pool[start : start + len(out)])

    def write_cache(self, cache: GpuCache, start: int, content: NDArray[np.uint8]) -> None:
        self.gpu.copy_aside(cache.pool[start : start + len(content)], torch.from_numpy(content))

    # Running

    def upload(self, batch: Batch) -> GpuBatch:
        return send_batch(self.gpu, batch, self._tables)

    def capture(self, forward: Forward, limits: StepLimits) -> CapturedStep:
        assert self._cache is not None, "the cache comes first"
        step = CapturedStep(self.gpu, forward, limits, self._tables)
        if self._unrecorded_bytes is None:
            step.record(self._cache.layout, limits.max_context)
        else:
            self._unrecorded_bytes += step.measure(self._cache.layout)
        self._steps.append(step)
        return step

    def from_host(self, rows: Floats) -> torch.Tensor:
        """float32, whatever the activations' type."""
        self.gpu.enter()  # A tower's pass begins here, and may be a thread's first.
        return send(self.gpu, rows)

    def to_host(self, x: torch.Tensor) -> Floats:
        return Download(self.gpu, x.float()).wait()

    def slice_rows(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[start:stop]

    def pad_rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        return self.put_rows(x.new_empty((count, x.shape[1])), 0, x)

    def put_rows(self, x: torch.Tensor, start: int, part: torch.Tensor) -> torch.Tensor:
        x[start : start + len(part)] = part
        return x

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    # A model's ops

    def adapter_slots(self, batch: GpuBatch) -> torch.Tensor:
        """float32, as the slots that the runner makes with `from_host` are."""
        return batch.adapter_slots[:, None].float()

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return rows.rms_norm(self.gpu, x, weight, eps, residual)

    def mean_squares(self, x: torch.Tensor, first: int, second: int) -> torch.Tensor:
        return rows.mean_squares(self.gpu, x, first, second)

    def layer_norm(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
        return rows.layer_norm(self.gpu, x, weight, bias, eps)

    def embed(self, table: GpuMatrix, batch: GpuBatch, first_token: int = 0) -> torch.Tensor:
        """float32 if the table was kept so."""
        kept = table.alone.weights
        dtype = torch.float32 if kept.codes.dtype == torch.float32 else self.gpu.dtype
        embedded = weights.embed(self.gpu, kept, batch.token_ids, first_token, dtype)
        embedded = hadamard(self.gpu, embedded, kept.format.rotation)
        return embedded if kept.input_order is None else embedded.index_select(1, kept.input_order[0].argsort())

    def add_embedding(
        self, x: torch.Tensor, table: torch.Tensor, batch: GpuBatch, index: BatchIndex, offset: int = 0
    ) -> torch.Tensor:
        ids = batch.positions if index == "positions" else batch.token_type_ids
        return rows.add_embedding(self.gpu, x, table, ids, offset)

    def place_pictures(self, x: torch.Tensor, batch: GpuBatch, first_column: int, *, add: bool) -> torch.Tensor:
        if batch.picture_rows is None:
            return x
        places, embeddings = batch.picture_rows
        values = embeddings[:, first_column : first_column + x.shape[1]]
        return x.index_copy_(0, places, (values + x.index_select(0, places) if add else values).to(x.dtype))

    def linear(
        self,
        x: torch.Tensor,
        matrix: GpuMatrix,
        residual: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """float32 if the matrix was kept so, or is narrow."""
        stack = matrix.alone
        return multiply(self.gpu, x, stack.weights, Pairs.in_groups(len(x), 1), residual, self._lora(stack, slots))

    def gated_linear(self, x: torch.Tensor, matrix: GpuMatrix, *, slots: torch.Tensor | None = None) -> torch.Tensor:
        return self.linear(x, matrix, slots=slots)

    def grouped_linear(self, x: torch.Tensor, stack: GpuStack, *, slots: torch.Tensor | None = None) -> torch.Tensor:
        groups = stack.weights.members
        runs = x.reshape(-1, stack.weights.K)
        out = multiply(self.gpu, runs, stack.weights, Pairs.in_groups(len(x), groups), None, self._lora(stack, slots))
        return out.view(len(x), groups * out.shape[1])

    def mix_experts(
        self,
        x: torch.Tensor,
        routes: torch.Tensor,
        gate_up: GpuStack,
        down: GpuStack,
        residual: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> torch.Tensor:
        gpu = self.gpu
        routes = routes.contiguous()
        experts = range(first_expert, first_expert + down.weights.members)
        pairs = sort_by_expert(gpu, routes, experts, num_experts or len(experts))
        hidden = multiply(gpu, x, gate_up.weights, pairs, None, self._lora(gate_up, slots))
        outputs = multiply(gpu, hidden, down.weights, pairs, None, self._lora(down, slots))
        return add_routes(gpu, outputs, routes, experts, residual)

    def mix_shared_experts(
        self, x: torch.Tensor, routes: torch.Tensor, experts: SharedExperts, exchange: ExpertExchange
    ) -> torch.Tensor:
        first, count = experts.first, experts.bounds[-1]
        mix = partial(
            self.mix_experts, gate_up=experts.gate_up, down=experts.down, first_expert=first, num_experts=count
        )
        return mix_across_replicas(self.gpu, x, routes, experts, exchange, mix)

    def slice_columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def join_columns(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), dim=1)

    def scale(self, x: torch.Tensor, factor: float, residual: torch.Tensor | None = None) -> torch.Tensor:
        return x * factor if residual is None else torch.add(residual, x, alpha=factor)

    def scale_columns(self, x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return rows.scale_columns(self.gpu, x, factors)

    def scale_by_position(
        self, x: torch.Tensor, columns: int, beta: float, period: int, batch: GpuBatch
    ) -> torch.Tensor:
        return rows.scale_by_position(self.gpu, x, columns, beta, period, batch.positions)

    def multiply(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x * y

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        return rows.activate_values(self.gpu, x, activation)

    def clip(self, x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        return x.clamp(low.to(x.dtype), high.to(x.dtype))

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return rows.soft_cap(self.gpu, x, cap)

    def attention(
        self,
        qkv: torch.Tensor,
        layer: AttentionLayer,
        cache: GpuCache,
        batch: GpuBatch,
        mean_squares: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return attention(self.gpu, qkv, layer, cache, self.cache_dtype, batch, mean_squares)

    def attend_expanded(
        self,
        unrotated: torch.Tensor,
        rotated: torch.Tensor,
        to_latent: GpuStack,
        from_latent: GpuStack,
        layer: LatentAttention,
        cache: GpuCache,
        batch: GpuBatch,
        *,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        def absorbed(unrotated: torch.Tensor, rotated: torch.Tensor, part: GpuBatch) -> torch.Tensor:
            latents = self.latent.attend([self.grouped_linear(unrotated, to_latent), rotated], layer, cache, part)
            return self.grouped_linear(latents, from_latent)

        stacks = to_latent.weights, from_latent.weights
        if slots is not None or not latent_prompts.may_expand(self.gpu, batch, *stacks):
            return None
        dtype = self.cache_dtype
        return latent_prompts.attend(self.gpu, unrotated, rotated, *stacks, layer, cache, dtype, batch, absorbed)

    def encoder_attention(self, qkv: torch.Tensor, layer: EncoderAttention, batch: GpuBatch) -> torch.Tensor:
        return encoder_attention(self.gpu, qkv, layer, batch)

    def select_outputs(self, x: torch.Tensor, batch: GpuBatch) -> torch.Tensor:
        """There may be none, so every op takes an array of no rows."""
        return x.index_select(0, batch.output_rows)

    # The runner's ops

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw], *, keep_processed: bool = False) -> Ints:
        return Download(self.gpu, sampling.sample(self.gpu, logits, draws, keep_processed=keep_processed)).wait()

    def spread_logits(self, logits: torch.Tensor, token_ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
        return logits.new_full((len(logits), vocab_size), -torch.inf).index_copy_(1, token_ids.long(), logits)

    def score(self, logits: torch.Tensor, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
        return sampling.score(self.gpu, logits, rows, token_ids, count, normalise=normalise)

    def mean_rows(self, x: torch.Tensor, runs: Sequence[RowRun], sums_so_far: Floats | None = None) -> Floats:
        initial = np.zeros((len(runs), x.shape[1]), np.float32) if sums_so_far is None else sums_so_far
        return self.to_host(mean_rows(self.gpu, x, send(self.gpu, np.array(runs, np.int32)), send(self.gpu, initial)))

    # Sampling without waiting

    def edit_logits(self, logits: torch.Tensor, edited: Sequence[tuple[int, LogitEdits]]) -> None:
        sampling.edit_logits(self.gpu, logits, edited)

    def new_token_counts(self, num_seats: int, vocab_size: int) -> GpuTokenCounts:
        return GpuTokenCounts(self.gpu, num_seats, vocab_size)

    def draw(
        self, logits: torch.Tensor, numbers: NDArray[np.uint64], filters: Floats, *, keep_processed: bool
    ) -> torch.Tensor:
        return sampling.draw(self.gpu, logits, numbers, filters, keep_processed=keep_processed)

    def queue_tokens(self, parts: Sequence[torch.Tensor]) -> Download:
        return Download(self.gpu, parts[0] if len(parts) == 1 else torch.cat(list(parts)))

    def take_rows(self, x: torch.Tensor, rows: Ints) -> torch.Tensor:
        return x.index_select(0, send(self.gpu, rows))

    def upload_tokens(self, token_ids: Ints) -> torch.Tensor:
        return send(self.gpu, token_ids)

    def queue_score(
        self, logits: torch.Tensor, rows: Ints, token_ids: torch.Tensor, count: int, *, normalise: bool
    ) -> sampling.PendingScores:
        return sampling.queue_score(self.gpu, logits, rows, token_ids, count, normalise=normalise)

    def _keep(self, uploaded: Weights, num_parts: int) -> GpuMatrix:
        self._loaded_bytes += uploaded.num_bytes
        return GpuMatrix(GpuStack(uploaded, num_parts))

    def _adapters(self, stack: GpuStack) -> Adapters:
        if stack.adapters is None:
            stack.adapters = Adapters(self.gpu, stack.weights, stack.num_parts)
        return stack.adapters

    def _lora(self, stack: GpuStack, slots: torch.Tensor | None) -> Lora | None:
        return None if slots is None else Lora(self._adapters(stack), slots)

    def _new_pool(self, layout: CacheLayout) -> torch.Tensor:
        return self.gpu.empty(layout.total_bytes, dtype=torch.uint8)

    def _drop_cache(self) -> None:
        self.gpu.synchronise()
        for step in self._steps:
            step.release()
        if self._cache is not None:
            self._cache.pool = self.gpu.empty(0, dtype=torch.uint8)


class GpuRanks:
    """`RankOps`, on tensors that stay on the device."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def sum(self, x: torch.Tensor, collectives: Collectives) -> torch.Tensor:
        x = x.contiguous()
        if len(x):
            collectives.sum(x)
        return x

    def gather(self, x: torch.Tensor, width: int, collectives: Collectives) -> torch.Tensor:
        # The last rank's narrower product may have come in another type, so all agree on one.
        share = -(-width // collectives.size)
        parts = self._gpu.empty(collectives.size, len(x), share)
        if len(x):
            part = torch.nn.functional.pad(x.to(parts.dtype), (0, share - x.shape[1]))
            collectives.gather(part.contiguous(), parts)
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def send(self, x: torch.Tensor, collectives: Collectives) -> None:
        collectives.send(x.to(self._gpu.dtype).contiguous())

    def receive(self, width: int, batch: GpuBatch, collectives: Collectives) -> torch.Tensor:
        x = self._gpu.empty(batch.num_rows, width)
        collectives.receive(x)
        return x
