"""The op contract on the C kernels. Each op describes one or two native calls, made at once or recorded."""

import os
from collections.abc import Callable, Sequence
from ctypes import c_int32
from functools import partial

import numpy as np

from octavo.backends.base import (
    SILU,
    Activation,
    AttentionLayer,
    Batch,
    BatchIndex,
    Draw,
    EncoderAttention,
    Floats,
    HostMatrix,
    HostTensor,
    Ints,
    LowRank,
    RowRun,
    Scores,
    StepLimits,
)
from octavo.backends.cache_formats import FLOAT32, CacheDtype, HeadCoding, default_cache_dtype
from octavo.backends.cpu import abi, build, magnitudes, ops
from octavo.backends.cpu.cache import Cache, head_scales
from octavo.backends.cpu.latent import CpuLatent
from octavo.backends.cpu.library import Library, load_library
from octavo.backends.cpu.memory import Activations, Bytes, reserve
from octavo.backends.cpu.recurrent import CpuRecurrent
from octavo.backends.cpu.step import Dispatcher, NativeBatch, RecordedStep, Rope
from octavo.backends.cpu.weights import PackedMatrix, PackedStack, Packer
from octavo.backends.shared_experts import ExpertExchange, SharedExperts, mix_on_host
from octavo.core import host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_info import DeviceInfo
from octavo.core.errors import StartupError


class CpuBackend:
    def __init__(self, *, exact: bool, library: Library | None = None, cache_dtype: CacheDtype | None = None) -> None:
        """`exact` keeps all products in float32, and the cache too unless `cache_dtype` is given."""
        self.library = library or load_library()
        self._packer = Packer(self.library, exact=exact)
        default = default_cache_dtype(exact=exact, integer_products=self._packer.integer_products)
        self.cache_dtype = default if cache_dtype is None else cache_dtype
        self._dispatch = Dispatcher(self.library)
        self._probing = Dispatcher(self.library)
        self.latent = CpuLatent(self._dispatch, self.cache_dtype)
        self.recurrent = CpuRecurrent(self._dispatch)
        self.routing = ops.CpuRouting(self._dispatch)
        self.hyper_connections = ops.CpuHyperConnections(self._dispatch)
        self.ranks = ops.CpuRanks(self._dispatch)

    def describe(self) -> DeviceInfo:
        variant, threads = self.library.variant, self.library.threads
        products = "int16 products for 16-bit weights" if self._packer.integer_products else "float32 products"
        if self._packer.bfloat16_products:
            products = "bfloat16 products for bfloat16 weights"
        return DeviceInfo(
            backend="cpu",
            name=host.cpu_name(),
            kernels=f"{variant.name}, {threads} thread{'s' * (threads > 1)}, {products}",
            total_memory_bytes=host.total_memory_bytes(),
            free_memory_bytes=host.free_memory_bytes(),
            flops=variant.flops_per_core * threads,
            flops_per_core=variant.flops_per_core,
            few_rows_share=variant.few_rows_share,
            bfloat16_bits=12 if self._packer.integer_products else 16,
        )

    def close(self) -> None:
        self.library.close()

    def load_matrix(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None = None,
        *,
        activation: Activation | None = None,
        in_bulk: bool = False,
    ) -> PackedMatrix:
        return ops.with_activation(self._packer.pack(parts, bias, gated=False, in_bulk=in_bulk), activation)

    def load_gated_matrix(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        bias: HostTensor | None = None,
        *,
        activation: Activation = SILU,
        in_bulk: bool = False,
    ) -> PackedMatrix:
        assert gate.shape == up.shape
        return ops.with_activation(self._packer.pack([gate, up], bias, gated=True, in_bulk=in_bulk), activation)

    def packing(self) -> tuple[str, str] | None:
        """On several NUMA nodes a page must go to the node whose thread packs it, so none can come from a file."""
        if len(host.numa_nodes(range(os.cpu_count() or 1))) > 1:
            return None
        variant = self.library.variant
        return variant.name + "-exact" * self._packer.exact, build.library_name(variant)

    def export_matrices(self, matrices: Sequence[PackedMatrix]) -> list[Bytes]:
        return [piece for matrix in matrices for piece in matrix.export()]

    def adopt_matrices(self, pieces: Sequence[Bytes]) -> list[PackedMatrix]:
        return self._packer.adopt(pieces)

    def load_stack(self, matrices: Sequence[PackedMatrix]) -> PackedStack:
        return PackedStack(matrices)

    def set_adapter(self, matrix: PackedMatrix, slot: int, parts: Sequence[LowRank]) -> None:
        self._packer.set_adapter(matrix, slot, parts)

    def load_vector(self, values: HostTensor) -> Floats:
        return self._packer.arena.keep(values)

    def load_rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> Rope:
        _check_head_dim(2 * len(inverse_frequencies))
        return Rope(
            np.array(inverse_frequencies, np.float32), magnitude, None if axes is None else np.array(axes, np.int32)
        )

    def loaded_bytes(self) -> int:
        return self._packer.arena.used_bytes

    def allocate_cache(self, layout: CacheLayout) -> Cache:
        return Cache(layout, reserve(layout.total_bytes + abi.CACHE_SPARE_BYTES))

    def read_cache(self, cache: Cache, start: int, out: Bytes) -> None:
        out[:] = cache.data[start : start + len(out)]

    def write_cache(self, cache: Cache, start: int, content: Bytes) -> None:
        cache.data[start : start + len(content)] = content

    def upload(self, batch: Batch) -> NativeBatch:
        native = NativeBatch(max(len(batch.token_ids), len(batch.output_rows)))
        native.fill(batch)
        return native

    def capture(self, forward: Callable[[NativeBatch], Activations], limits: StepLimits) -> RecordedStep:
        return self._dispatch.record(forward, limits.max_tokens)

    def from_host(self, rows: Floats) -> Activations:
        x = self._dispatch.new(len(rows), rows.shape[1], c_int32(len(rows)))
        x.values[:] = rows
        return x

    def to_host(self, x: Activations) -> Floats:
        return x.values.copy()

    def slice_rows(self, x: Activations, start: int, stop: int) -> Activations:
        return x.slice(start, stop)

    def pad_rows(self, x: Activations, count: int) -> Activations:
        return self.put_rows(self._dispatch.new(count, x.width, c_int32(count)), 0, x)

    def put_rows(self, x: Activations, start: int, part: Activations) -> Activations:
        x.values[start : start + part.count.value] = part.values
        return x

    def copy(self, x: Activations) -> Activations:
        return self.from_host(x.values)

    def embed(self, table: PackedMatrix, batch: NativeBatch, first_token: int = 0) -> Activations:
        assert table.native.format != abi.Format.SPLIT16, "a table is not loaded in bulk"
        out = self._dispatch.new(batch.max_tokens, table.native.K, batch.tokens)
        self._dispatch.call("embed", abi.EmbedArguments(out.native, table.native, batch.address, first_token))
        return out

    def adapter_slots(self, batch: NativeBatch) -> Activations:
        out = self._dispatch.new(batch.max_tokens, 1, batch.tokens)
        self._dispatch.call("adapter_slots", abi.SlotsArguments(out.native, batch.address))
        return out

    def add_embedding(
        self, x: Activations, table: Floats, batch: NativeBatch, index: BatchIndex, offset: int = 0
    ) -> Activations:
        assert len(table) % x.width == 0
        out = self._dispatch.new_like(x, x.width)
        numbers = index == "token_types", offset, len(table) // x.width
        arguments = abi.AddEmbeddingArguments(x.native, out.native, abi.address(table), batch.address, *numbers)
        self._dispatch.call("add_embedding", arguments)
        return out

    def place_pictures(self, x: Activations, batch: NativeBatch, first_column: int, *, add: bool) -> Activations:
        self._dispatch.call("place_pictures", abi.PlacePicturesArguments(x.native, batch.address, first_column, add))
        return x

    def rms_norm(self, x: Activations, weight: Floats, eps: float, residual: Activations | None = None) -> Activations:
        assert x.width % len(weight) == 0 and (residual is None or residual.width == x.width)
        out = self._dispatch.new_like(x, x.width)
        arguments = abi.NormArguments(*ops.natives(x, out, residual), abi.address(weight), len(weight), eps)
        self._dispatch.call("rms_norm", arguments)
        out.magnitudes = magnitudes.normed(x.width, weight) if residual is None else None
        return out

    def layer_norm(self, x: Activations, weight: Floats, bias: Floats | None, eps: float) -> Activations:
        assert x.width == len(weight) and (bias is None or len(bias) == x.width)
        out = self._dispatch.new_like(x, x.width)
        arguments = abi.LayerNormArguments(x.native, out.native, abi.address(weight), abi.address(bias), eps)
        self._dispatch.call("layer_norm", arguments)
        out.magnitudes = magnitudes.normed(x.width, weight, bias)
        return out

    def mean_squares(self, x: Activations, first: int, second: int) -> Activations:
        assert first + second <= x.width
        out = self._dispatch.new_like(x, 2)
        self._dispatch.call("mean_squares", abi.MeanSquaresArguments(x.native, out.native, first, second))
        return out

    def linear(
        self,
        x: Activations,
        matrix: PackedMatrix,
        residual: Activations | None = None,
        *,
        slots: Activations | None = None,
    ) -> Activations:
        out = ops.dense(self._dispatch, x, matrix, residual, slots)
        out.magnitudes = magnitudes.projected(self._probing, x, matrix) if residual is None else None
        return out

    def gated_linear(self, x: Activations, matrix: PackedMatrix, *, slots: Activations | None = None) -> Activations:
        assert matrix.native.gated
        return ops.dense(self._dispatch, x, matrix, None, slots)

    def grouped_linear(self, x: Activations, stack: PackedStack, *, slots: Activations | None = None) -> Activations:
        return ops.stacked(self._dispatch, x, stack, None, slots)

    def mix_experts(
        self,
        x: Activations,
        routes: Activations,
        gate_up: PackedStack,
        down: PackedStack,
        residual: Activations | None = None,
        *,
        slots: Activations | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> Activations:
        hidden = ops.stacked(self._dispatch, x, gate_up, routes, slots, first_expert)
        outputs = ops.stacked(self._dispatch, hidden, down, routes, slots, first_expert)
        experts = range(first_expert, first_expert + len(down.matrices))
        return ops.combine(self._dispatch, outputs, down.N, residual, routes=routes, experts=experts)

    def mix_shared_experts(
        self, x: Activations, routes: Activations, experts: SharedExperts, exchange: ExpertExchange
    ) -> Activations:
        """How many rows the others send is known only as the step runs, so a recorded one pauses for all of it."""

        def mix(x: Activations, routes: Activations, out: Activations) -> None:
            out.values[:] = mix_on_host(self, x.values, routes.values, experts, exchange)

        out = self._dispatch.new_like(x, x.width)
        self._dispatch.pause(partial(mix, x.borrow(), routes.borrow(), out.borrow()))
        return out

    def slice_columns(self, x: Activations, start: int, stop: int) -> Activations:
        assert 0 <= start < stop <= x.width
        out = ops.combine(self._dispatch, x, stop - start, None, first_column=start)
        out.magnitudes = magnitudes.sliced(x, start, stop)
        return out

    def join_columns(self, parts: Sequence[Activations]) -> Activations:
        out = ops.join(self._dispatch, parts)
        out.magnitudes = magnitudes.joined(parts)
        return out

    def scale(self, x: Activations, factor: float, residual: Activations | None = None) -> Activations:
        return ops.combine(self._dispatch, x, x.width, residual, factor=factor)

    def scale_columns(self, x: Activations, factors: Floats) -> Activations:
        out = ops.scale_columns(self._dispatch, x, factors)
        out.magnitudes = magnitudes.scaled(x, factors)
        return out

    def scale_by_position(
        self, x: Activations, columns: int, beta: float, period: int, batch: NativeBatch
    ) -> Activations:
        assert columns <= x.width
        self._dispatch.call(
            "scale_by_position", abi.PositionScaleArguments(x.native, batch.address, columns, period, beta)
        )
        return x

    def multiply(self, x: Activations, y: Activations) -> Activations:
        assert y.width in (1, x.width)
        out = self._dispatch.new_like(x, x.width)
        self._dispatch.call("multiply", abi.MultiplyArguments(x.native, y.native, out.native))
        return out

    def activate(self, x: Activations, activation: Activation) -> Activations:
        out = self._dispatch.new_like(x, x.width)
        self._dispatch.call("activate", abi.ActivateArguments(x.native, out.native, ops.native_activation(activation)))
        return out

    def clip(self, x: Activations, low: Floats, high: Floats) -> Activations:
        out = self._dispatch.new_like(x, x.width)
        self._dispatch.call("clip", abi.ClipArguments(x.native, out.native, abi.address(low), abi.address(high)))
        return out

    def soft_cap(self, x: Activations, cap: float) -> Activations:
        self._dispatch.call("soft_cap", abi.SoftCapArguments(x.native, cap))
        return x

    def attention(
        self,
        qkv: Activations,
        layer: AttentionLayer,
        cache: Cache,
        batch: NativeBatch,
        mean_squares: Activations | None = None,
    ) -> Activations:
        assert qkv.width == layer.input_width and layer.norms_span_heads == (mean_squares is not None)
        cos_sin = self._cos_sin(layer, batch)
        out = self._dispatch.new_like(qkv, layer.num_heads * layer.head_dim)
        arguments = abi.AttentionArguments(
            *ops.natives(qkv, cos_sin, out, mean_squares),
            cache=self._layer_cache(layer, cache),
            batch=batch.address,
            query_norm=abi.address(layer.query_norm),
            key_norm=abi.address(layer.key_norm),
            sinks=abi.address(layer.sinks),
            equalisers=abi.address(self._head_scales(qkv, layer, cache)),
            heads=layer.num_heads,
            window=min(layer.window or abi.NO_WINDOW, abi.NO_WINDOW),
            adjacent_pairs=layer.adjacent_pairs,
            normalises_values=layer.normalises_values,
            output_gate=layer.output_gate,
            shares_state=layer.shares_state,
            looks_ahead=layer.looks_ahead,
            scale=layer.scale,
            norm_eps=layer.norm_eps,
            soft_cap=layer.soft_cap or 0,
        )
        self._dispatch.call("write_cache", arguments)
        self._dispatch.call("attend", arguments)
        return out

    def encoder_attention(self, qkv: Activations, layer: EncoderAttention, batch: NativeBatch) -> Activations:
        assert qkv.width == (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
        cos_sin = self._cos_sin(layer, batch)
        width, queries = layer.num_heads * layer.head_dim, layer.queries
        if queries is None:
            out = self._dispatch.new_like(qkv, width)
        else:
            assert layer.reach is None and 0 <= queries.start < queries.stop <= qkv.count.value
            out = self._dispatch.new(len(queries), width, c_int32(len(queries)))
        arguments = abi.EncoderAttentionArguments(
            *ops.natives(qkv, cos_sin, out),
            batch=batch.address,
            query_norm=abi.address(layer.query_norm),
            key_norm=abi.address(layer.key_norm),
            heads=layer.num_heads,
            kv_heads=layer.num_kv_heads,
            head_dim=layer.head_dim,
            reach=abi.NO_WINDOW if layer.reach is None else min(layer.reach, abi.NO_WINDOW),
            exact=not self._packer.integer_products,
            first_query_row=queries.start if queries else 0,
            query_rows=len(queries or ()),
            scale=layer.scale,
            norm_eps=layer.norm_eps,
        )
        if bias := layer.relative_bias:
            arguments.bias_table = abi.address(bias.table[bias.first_head :])
            arguments.buckets = abi.address(bias.buckets)
            arguments.bias_reach = len(bias.buckets) // 2
            arguments.bias_stride = bias.total_heads
        self._dispatch.call("encoder_attention", arguments)
        return out

    def select_outputs(self, x: Activations, batch: NativeBatch) -> Activations:
        out = self._dispatch.new(batch.max_tokens, x.width, batch.outputs)
        self._dispatch.call("select_outputs", abi.SelectArguments(x.native, out.native, batch.address))
        return out

    def sample(self, logits: Activations, draws: Sequence[Draw], *, keep_processed: bool = False) -> Ints:
        return ops.sample(self.library, logits, draws, keep_processed)

    def spread_logits(self, logits: Activations, token_ids: Floats, vocab_size: int) -> Activations:
        rows = logits.values
        out = self._dispatch.new(len(rows), vocab_size, c_int32(len(rows)))
        out.values[:] = -np.inf
        out.values[:, token_ids.astype(np.intp)] = rows
        return out

    def score(self, logits: Activations, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
        return ops.score(self.library, logits, rows, token_ids, count, normalise)

    def mean_rows(self, x: Activations, runs: Sequence[RowRun], sums_so_far: Floats | None = None) -> Floats:
        means = np.zeros((len(runs), x.width), np.float32) if sums_so_far is None else sums_so_far.copy()
        table = np.array([number for run in runs for number in run], np.int32)
        self.library.call(
            "mean_rows", abi.MeanRowsArguments(x.native, abi.address(table), abi.address(means), len(runs))
        )
        return means

    def _cos_sin(self, layer: AttentionLayer | EncoderAttention, batch: NativeBatch) -> Activations | None:
        _check_head_dim(layer.head_dim)
        if layer.rope is None:
            return None
        assert 2 * len(layer.rope.inverse_frequencies) <= layer.head_dim
        return self._dispatch.cos_sin(layer.rope, batch)

    def _head_scales(self, qkv: Activations, layer: AttentionLayer, cache: Cache) -> Floats | None:
        """The layer that writes a state decides them, for those that share it too."""
        if layer.shares_state:
            return cache.head_scales.get(layer.state)
        if self.cache_dtype == FLOAT32 or layer.output is None or (qkv.magnitudes is None and layer.key_norm is None):
            return None
        if layer.state not in cache.head_scales:
            readers = magnitudes.of_columns(self._probing, layer.output)[layer.first_output_column :]
            readers = readers[: layer.num_heads * layer.head_dim]
            sizes = qkv.magnitudes() if qkv.magnitudes else np.ones(qkv.width, np.float32)
            cache.head_scales[layer.state] = head_scales(layer, sizes, readers)
        return cache.head_scales[layer.state]

    def _layer_cache(self, layer: AttentionLayer, cache: Cache) -> abi.LayerCache:
        place = cache.layout.places[layer.state]
        return abi.LayerCache(
            data=cache.data.ctypes.data + place.offset_bytes,
            page_bytes=cache.layout.page_bytes,
            format=abi.CACHE_FORMATS.index(self.cache_dtype),
            group=place.group,
            block_size=cache.layout.groups[place.group].block_size,
            kv_heads=layer.num_kv_heads,
            head_dim=layer.head_dim,
            head_bytes=HeadCoding(layer.head_dim).entry_bytes(self.cache_dtype, 2 * layer.head_dim),
        )


def _check_head_dim(head_dim: int) -> None:
    if head_dim > abi.MAX_HEAD_DIM:
        raise StartupError(f"The CPU kernels take heads of up to {abi.MAX_HEAD_DIM} values; use --backend portable.")
