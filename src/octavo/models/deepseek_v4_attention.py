"""DeepSeek-V4's attention. One vector a token is both key and value for all heads, and is kept for a short window.

Most layers also keep a compressed history, one entry for each group of tokens. Those with the finer compression read
only the entries that an indexer picks.
"""

import numpy as np

from octavo.backends import latent
from octavo.backends.base import Array, Backend, Cache, DeviceBatch, Rope
from octavo.backends.cache_formats import UNROTATED, LatentCoding
from octavo.backends.latent import Entries, LatentAttention, Rotation
from octavo.models.base import Builder
from octavo.models.deepseek_v4_config import Compression, V4Config
from octavo.models.indexer import Indexer


def _trailing_rotation(rope: Rope, head_dim: int, config: V4Config) -> Rotation:
    return Rotation(rope, head_dim, head_dim - config.rope_dim, adjacent=True)


class Compressor:
    def __init__(
        self, build: Builder, name: str, config: V4Config, kind: Compression, rotation: Rotation, coding: LatentCoding
    ) -> None:
        width, ratio, overlap = rotation.head_dim, kind.ratio, kind.is_indexed
        carried, carry_window = latent.carry_size(width, ratio, overlap=overlap)
        gates = carried // 2
        self.wkv_gate = build.matrix({f"{name}.wkv": gates, f"{name}.wgate": gates}, config.hidden_size, plain=True)
        self.entries = Entries(
            build.state(width, None, coding=coding, tokens_per_entry=ratio), width, ratio, None, coding
        )
        self.pooling = latent.Compressor(
            entries=self.entries,
            carry=build.state(carried, carry_window, float32=True),
            overlap=overlap,
            gate_bias=build.named_vector(f"{name}.ape", (ratio, gates)),
            norm=build.vector(f"{name}.norm", width),
            norm_eps=config.norm_eps,
            rotation=rotation,
        )

    def __call__(self, ops: Backend, x: Array, cache: Cache, batch: DeviceBatch) -> None:
        ops.latent.compress(ops.linear(x, self.wkv_gate), self.pooling, cache, batch)


class V4Attention:
    """In two halves, so that rows can be dropped between them."""

    def __init__(self, build: Builder, name: str, config: V4Config, rope: Rope, index: int) -> None:
        hidden, heads, head_dim, groups = config.hidden_size, config.num_heads, config.head_dim, config.output_groups
        self.eps = config.norm_eps
        self.wq_a = build.matrix({f"{name}.wq_a": config.query_rank}, hidden)
        self.q_norm = build.vector(f"{name}.q_norm", config.query_rank)
        self.wq_b = build.matrix({f"{name}.wq_b": heads * head_dim}, config.query_rank)
        self.head_norm = build.constant(np.ones(head_dim, np.float32))
        self.wkv = build.matrix({f"{name}.wkv": head_dim}, hidden)
        self.kv_norm = build.vector(f"{name}.kv_norm", head_dim)
        self.wo_a = build.grouped(f"{name}.wo_a", groups, config.output_rank, heads // groups * head_dim).stack
        self.wo_b = build.matrix({f"{name}.wo_b": hidden}, groups * config.output_rank)
        self.rotation = _trailing_rotation(rope, head_dim, config)
        window, kind = config.windows[index], config.compressions[index]
        coding = LatentCoding(rotated=config.rope_dim, byte_scales=True)
        self.window = Entries(build.state(head_dim, window, coding=coding), head_dim, window=window, coding=coding)

        self.compressors: list[Compressor] = []
        self.indexer = history = None
        if kind is not None:
            self.compressors.append(Compressor(build, f"{name}.compressor", config, kind, self.rotation, coding))
            history = self.compressors[0].entries
        if kind is not None and kind.is_indexed:
            rotation = _trailing_rotation(rope, config.indexer.head_dim, config)
            self.compressors.append(Compressor(build, f"{name}.indexer.compressor", config, kind, rotation, UNROTATED))
            self.indexer = Indexer(build, f"{name}.indexer", config.indexer, rotation, self.compressors[1].entries)
        sinks = build.named_vector(f"{name}.attn_sink", (heads,))
        self.layer = LatentAttention(heads, head_dim, head_dim**-0.5, self.window, history, sinks)

    def attend(self, ops: Backend, x: Array, cache: Cache, batch: DeviceBatch) -> Array:
        """[tokens, hidden] to [tokens, heads * head_dim]."""
        entry = ops.rms_norm(ops.linear(x, self.wkv), self.kv_norm, self.eps)
        ops.latent.store([ops.latent.rotate(entry, self.rotation, batch)], self.window, cache, batch)
        for compressor in self.compressors:
            compressor(ops, x, cache, batch)

        query_source = ops.rms_norm(ops.linear(x, self.wq_a), self.q_norm, self.eps)
        selection = None if self.indexer is None else self.indexer(ops, x, query_source, cache, batch)
        heads = ops.rms_norm(ops.linear(query_source, self.wq_b), self.head_norm, self.eps)
        heads = ops.latent.rotate(heads, self.rotation, batch)
        heads = ops.latent.attend([heads], self.layer, cache, batch, selection)
        # The values were rotated along with the keys. Turning them back leaves only their distance from this token.
        return ops.latent.rotate(heads, self.rotation, batch, inverse=True)

    def project(self, ops: Backend, heads: Array) -> Array:
        return ops.linear(ops.grouped_linear(heads, self.wo_a), self.wo_b)
