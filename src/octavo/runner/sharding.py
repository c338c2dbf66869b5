"""What one rank holds of a model: the sizes of its weights and of its cache entries.

Ranks split attention by head, MLPs by width, and the embedding and the head by token. Every rank has a whole copy of
what all heads read: low-rank projections, routers, indexers, compressors, hyper-connections and a latent cache.
"""

import copy
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.checkpoint.formats import Packing
from octavo.core.cache_layout import LayerState
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import SettingError
from octavo.core.model_config import ModelConfig
from octavo.core.parallelism import Parallelism
from octavo.models.deepseek_v3 import V3Config
from octavo.models.deepseek_v4_config import V4Config
from octavo.models.inventory import Product
from octavo.runner.model_spec import ModelSpec
from octavo.runner.weight_sizes import vector_bytes

_EMBEDDINGS, _HEADS = ("embed_tokens", "embed"), ("lm_head", "head")
_KEYS_AND_VALUES = ("k_proj", "v_proj")
_QUERIES = ("q_proj", "q_b_proj", "wq_b")
_HEAD_STACKS = ("kv_b_proj", "wo_a")
_ATTENTION_OUTPUTS = ("o_proj", "wo_b")
_MLP_INPUTS = ("gate_proj", "up_proj", "w1", "w3", "input_linear")
_MLP_OUTPUTS = ("down_proj", "w2", "output_linear")


class Sharding:
    def __init__(self, spec: ModelSpec, cache_dtype: np.dtype[Any], bfloat16_bits: int) -> None:
        assert isinstance(spec.config, ModelConfig)
        self.whole = spec.describe(cache_dtype, bfloat16_bits)
        self._config: ModelConfig = spec.config
        self._inventory, self._matrix_bytes = spec.measure(cache_dtype, bfloat16_bits)
        self._value_bytes = cache_dtype.itemsize
        self._is_latent = isinstance(spec.config, V3Config | V4Config)

    @property
    def has_experts(self) -> bool:
        return self.whole.num_active_parameters < self.whole.num_parameters

    def stages(self, parallel: Parallelism, *, fp8_cache: bool = False) -> list[ModelInfo]:
        """The fullest rank of each stage, as `plan_memory` takes it. Refuses a split that the model does not allow."""
        if parallel.num_devices == 1 and not fp8_cache:
            return [self.whole]
        self._check(parallel)
        shards = [(product, self._shard(product, parallel)) for product in self._inventory.products]
        stages = []
        for layers in parallel.stage_layers(self._config.num_layers):
            part = copy.copy(self._inventory)
            part.products = [shard for product, shard in shards if self._is_in_stage(product, layers)]
            states = [
                self._state(state, owner, parallel.tensor, fp8_cache)
                for state, owner in zip(part.states, part.state_owners, strict=True)
                if _layer(owner) in layers
            ]
            vectors = vector_bytes(part) * len(layers) // self._config.num_layers  # Small, and left unsplit.
            stages.append(
                replace(
                    self.whole,
                    weight_bytes=self._matrix_bytes(part).total() + vectors,
                    cache_dtype="fp8" if fp8_cache else self.whole.cache_dtype,
                    states=tuple(states),
                    adapter_bytes=self.whole.adapter_bytes * len(layers) // self._config.num_layers,
                )
            )
        return stages

    def _check(self, parallel: Parallelism) -> None:
        config, ranks = self._config, parallel.tensor
        if parallel.pipeline > config.num_layers:
            raise SettingError(f"--pipeline-parallel-size {parallel.pipeline} exceeds the {config.num_layers} layers.")
        _split(config.num_heads, ranks, "attention heads")
        if not self._is_latent and ranks % config.num_kv_heads:
            _split(config.num_kv_heads, ranks, "KV heads")

    def _is_in_stage(self, product: Product, layers: range) -> bool:
        if (layer := _layer(product.label)) is not None:
            return layer in layers
        is_first, is_last = layers.start == 0, layers.stop == self._config.num_layers
        if _module(product.label) in _EMBEDDINGS:
            return is_first or (is_last and self._config.tied_embeddings)
        return is_last

    def _shard(self, product: Product, parallel: Parallelism) -> Product:
        module, ranks = _module(product.label), parallel.tensor
        if ".indexer." in product.label:
            return product
        if module in _EMBEDDINGS + _HEADS:
            return replace(product, outputs=math.ceil(product.outputs / ranks))
        if module in _QUERIES:  # Keys and values may be stacked under them.
            return replace(product, outputs=sum(self._head_rows(source, ranks) for source in product.sources))
        if module in _HEAD_STACKS:
            return replace(product, count=_split(product.count, ranks, "groups of heads"))
        if module in _ATTENTION_OUTPUTS:
            return replace(product, inputs=product.inputs // ranks)
        if module in _MLP_INPUTS + _MLP_OUTPUTS:
            return self._shard_mlp(replace(product, sources=product.sources[:2]), parallel)
        return product

    def _head_rows(self, source: str, ranks: int) -> int:
        """With more ranks than KV heads, several keep a copy of the same head."""
        is_shared = _module(source) in _KEYS_AND_VALUES
        return self._inventory.weights[source].shape[0] // (
            min(ranks, self._config.num_kv_heads) if is_shared else ranks
        )

    def _shard_mlp(self, product: Product, parallel: Parallelism) -> Product:
        ranks, is_routed = parallel.tensor, product.count > 1
        if is_routed and parallel.experts:
            return replace(product, count=math.ceil(product.count / ranks))
        is_down = _module(product.label) in _MLP_OUTPUTS
        width = product.inputs if is_down else product.outputs // 2
        kind = self._inventory.weights[product.label].format
        block = kind.block[is_down] if isinstance(kind, Packing) and ranks > 1 else 1
        if width % (ranks * block) == 0:
            return replace(product, inputs=width // ranks) if is_down else replace(product, outputs=2 * width // ranks)
        if parallel.experts:
            return product
        raise SettingError(
            f"--tensor-parallel-size {ranks} cannot split an MLP of width {width}"
            f"{f' between its blocks of {block} scaled values' * (block > 1)}: lower it"
            f"{' or add --enable-expert-parallel' * self.has_experts}."
        )

    def _state(self, state: LayerState, owner: str, ranks: int, fp8_cache: bool) -> LayerState:
        values = state.entry_bytes // self._value_bytes
        if not self._is_latent:
            values //= min(ranks, self._config.num_kv_heads)
            return replace(state, entry_bytes=values if fp8_cache else values * self._value_bytes)
        is_carry = state.window is not None and ".compressor." in owner  # It stays float32.
        return (
            replace(state, entry_bytes=self._fp8_latent_bytes(values, owner)) if fp8_cache and not is_carry else state
        )

    def _fp8_latent_bytes(self, values: int, owner: str) -> int:
        """DeepSeek's formats: rotated values keep 16 bits, and the rest take a byte each and share scales."""
        if ".indexer." in owner:
            return values + 4 * math.ceil(values / 128)
        if isinstance(self._config, V3Config):
            plain = self._config.latent_dim
            scale_bytes = 4 * math.ceil(plain / 128)
        else:
            assert isinstance(self._config, V4Config)
            plain = values - self._config.rope_dim
            scale_bytes = 8 * math.ceil(plain / 64 / 8)  # A byte for each 64, padded.
        return plain + scale_bytes + 2 * (values - plain)


def _split(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise SettingError(
            f"--tensor-parallel-size {ranks} does not divide the model's {count} {what}: choose one that does."
        )
    return count // ranks


def _module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _layer(name: str) -> int | None:
    match = re.search(r"\blayers\.(\d+)\.", name)
    return int(match[1]) if match else None
