"""A model's shape, free of the dialect and the defaults of the config.json that it came from."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    magnitude: float
    """Multiplies queries and keys."""


@dataclass(frozen=True)
class DividedScaling:
    divisors: tuple[float, ...]
    """One for each frequency, which is how GGUF spells Llama 3's scaling."""


@dataclass(frozen=True)
class LongRopeScaling:
    """Two sets of divisors, one for each frequency. A server uses one of them for every request."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int
    """What the short ones are for."""
    long_context: int
    magnitude: float
    is_long: bool = False


@dataclass(frozen=True)
class ProportionalScaling:
    """The slowest frequencies become 0, and the others are those of the whole head, divided by `factor`."""

    kept: float
    factor: float


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | DividedScaling | LongRopeScaling | ProportionalScaling


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    scaling: RopeScaling | None = None
    fraction: float = 1
    """Of a head's columns, how many are rotated. They come first."""
    axes: tuple[int, ...] | None = None
    """M-RoPE: whether each frequency goes by a token's time (0), row (1) or column (2)."""


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: RopeConfig
    max_context: int
    """With any rope scaling applied."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window; None attends to everything."""
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    dtype: str | None
    """What config.json claims of the weights. Their own headers decide."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    """Whether one norm covers all of a token's queries, and one its keys, or else each head has its own."""
    window_rope: RopeConfig | None = None
    """For the layers that have a window, where theirs is another."""
    norm_offset: float = 0
    """Added to the weights of RMS norms. Gemma and the Qwen hybrids store them less 1."""
    both_ways: Literal["all", "windows"] | None = None
    """The layers in which the tokens of a picture all see one another."""
