"""Rotary position embeddings: their settings and their frequencies.

An error in a frequency is multiplied by the position, so the arithmetic follows transformers' float32 step by step.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Floats, Rope
from octavo.core.errors import StartupError
from octavo.core.model_config import (
    DividedScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ModelConfig,
    ProportionalScaling,
    RopeConfig,
    RopeScaling,
    YarnScaling,
)
from octavo.models.base import Builder
from octavo.models.settings import Settings

SLIDING = "sliding_attention"
FULL = "full_attention"

Config = TypeVar("Config", bound=ModelConfig)


def read_rope(settings: Settings, max_positions: int, *, partial: bool = False) -> RopeConfig:
    """Read the `rope_parameters` of a config. `partial` is for families that may rotate only a part of each head."""
    if any(isinstance(value, Mapping) for value in settings.values.values()):
        raise StartupError("Octavo does not support rope_parameters by layer type; use a model with one set of them.")
    scaling = _read_scaling(settings, max_positions)
    fraction = 1.0 if isinstance(scaling, ProportionalScaling) else _read_fraction(settings)
    if fraction < 1 and not partial:
        raise settings.invalid("partial_rotary_factor", "1 for this family")
    settings.refuse("llama_4_scaling_beta")
    return RopeConfig(settings.number("rope_theta", 10_000, above=1), scaling, fraction)


def by_layer_type(settings: Settings, **full_defaults: Any) -> tuple[Settings, Settings]:
    """The config with only the full layers' `rope_parameters`, and the window layers' own.

    Older configs have one flat set of them, which is the full layers'.
    """
    both = settings.section("rope_parameters")
    full = {**full_defaults, **both.section(FULL).values, **both.without(FULL, SLIDING).values}
    return settings.replaced(rope_parameters=full), both.section(SLIDING)


def _read_fraction(settings: Settings) -> float:
    if (fraction := settings.number("partial_rotary_factor", 1)) > 1:
        raise settings.invalid("partial_rotary_factor", "at most 1")
    return fraction


def _read_scaling(settings: Settings, max_positions: int) -> RopeScaling | None:
    original_context = settings.size("original_max_position_embeddings", max_positions)
    match settings.text("rope_type", None if settings.has("factor") else "default"):
        case "default" | "mrope":  # For text, the three axes of Qwen's M-RoPE have one position.
            return None
        case "linear":
            return LinearScaling(settings.number("factor"))
        case "llama3":
            low = settings.number("low_freq_factor")
            high = settings.number("high_freq_factor")
            return Llama3Scaling(settings.number("factor"), original_context, low, high)
        case "yarn":
            factor = settings.number("factor", max_positions / original_context)
            return _read_yarn(settings, factor, original_context)
        case "divided":
            return DividedScaling(_read_divisors(settings, "divisors"))
        case "longrope":
            return _read_longrope(settings, max_positions, original_context)
        case "proportional":
            return ProportionalScaling(_read_fraction(settings), settings.number("factor", 1))
        case other:
            raise StartupError(
                f"Octavo does not support the rope type {other!r}; "
                "choose default, linear, llama3, yarn or longrope with --hf-overrides, or use another model."
            )


def _read_divisors(settings: Settings, key: str) -> tuple[float, ...]:
    divisors = settings.values.get(key)
    if not (isinstance(divisors, list | tuple) and all(type(d) in (int, float) and 0 < d < 1e38 for d in divisors)):
        raise settings.invalid(key, "a list of positive numbers")
    return tuple(divisors)


def _read_longrope(settings: Settings, max_positions: int, original_context: int) -> LongRopeScaling:
    settings.refuse("short_mscale", "long_mscale")
    factor = max(settings.number("factor", max_positions / original_context), 1)
    magnitude = math.sqrt(1 + math.log(factor) / math.log(max(original_context, 2)))
    return LongRopeScaling(
        _read_divisors(settings, "short_factor"),
        _read_divisors(settings, "long_factor"),
        original_context,
        max_positions,
        settings.number("attention_factor", magnitude),
    )


def _read_yarn(settings: Settings, factor: float, original_context: int) -> YarnScaling:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = magnitude(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        default = magnitude(settings.number("mscale")) / magnitude(settings.number("mscale_all_dim"))
    return YarnScaling(
        factor,
        original_context,
        beta_fast=settings.number("beta_fast", 32),
        beta_slow=settings.number("beta_slow", 1),
        truncate=settings.with_defaults(truncate=True).flag("truncate"),
        magnitude=settings.number("attention_factor", default),
    )


def scaled_context(rope: RopeConfig, max_positions: int) -> int:
    """The longest context, as vLLM derives it. Llama 3's `max_position_embeddings` is the scaled length already."""
    match rope.scaling:
        case LinearScaling(factor):
            return int(max_positions * factor)
        case YarnScaling(factor, original_context):
            return int(original_context * factor)
        case LongRopeScaling() as scaling:
            return min(scaling.original_context, max_positions)
    return max_positions


def for_context(config: Config, context: int | None) -> Config:
    """LongRoPE takes its long divisors only if a context beyond the original one is asked for.

    transformers chooses by each sequence's length, so a token's key would change as later ones arrive.
    """
    scaling = config.rope.scaling
    if not isinstance(scaling, LongRopeScaling) or (context or 0) <= scaling.original_context:
        return config
    rope = replace(config.rope, scaling=replace(scaling, is_long=True))
    return replace(config, rope=rope, max_context=scaling.long_context)


def context_warning(rope: RopeConfig) -> str | None:
    """What a user should know about the choice that `for_context` made."""
    if not isinstance(scaling := rope.scaling, LongRopeScaling) or scaling.long_context <= scaling.original_context:
        return None
    if scaling.is_long:
        return "Short requests use LongRoPE's long factors too, so their results differ from transformers'."
    return (
        f"LongRoPE's short factors serve {scaling.original_context} tokens; "
        f"for its long ones, pass a longer --max-model-len, up to {scaling.long_context}."
    )


def build_rope(build: Builder, rope: RopeConfig, head_dim: int) -> Rope:
    axes = None if rope.axes is None else np.array(rope.axes, np.int32)
    return build.rope(inverse_frequencies(rope, head_dim), rope_magnitude(rope), axes)


def rope_magnitude(rope: RopeConfig) -> float:
    return rope.scaling.magnitude if isinstance(rope.scaling, YarnScaling | LongRopeScaling) else 1.0


def inverse_frequencies(rope: RopeConfig, head_dim: int) -> Floats:
    """Radians a position, for each rotated pair of a head's columns."""
    head_dim = int(head_dim * rope.fraction)
    if head_dim % 2 or not head_dim:
        raise StartupError(f"partial_rotary_factor leaves {head_dim} columns of a head, not whole pairs; correct it.")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    # Rounding a float64 power gives the same bits on every machine, which numpy's float32 power does not.
    periods = (float(np.float32(rope.theta)) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies: NDArray[Any] = 1 / periods
    match rope.scaling:
        case LinearScaling(factor):
            frequencies = frequencies / factor
        case DividedScaling(divisors):
            frequencies = frequencies / _one_a_frequency(divisors, head_dim)
        case LongRopeScaling() as scaling:
            frequencies = 1 / (_one_a_frequency(scaling.long if scaling.is_long else scaling.short, head_dim) * periods)
        case ProportionalScaling() as scaling:
            frequencies[int(scaling.kept * head_dim // 2) :] = 0
            frequencies = frequencies / scaling.factor
        case Llama3Scaling() as scaling:
            frequencies = _llama3(frequencies, scaling)
        case YarnScaling() as scaling:
            kept = 1 - _yarn_ramp(scaling, rope.theta, head_dim)
            frequencies = 1 / (scaling.factor * periods) * (1 - kept) + frequencies * kept
    return np.asarray(frequencies, np.float32)


def _one_a_frequency(divisors: tuple[float, ...], head_dim: int) -> Floats:
    if len(divisors) != head_dim // 2:
        raise StartupError(
            f"The rope's divisors do not suit heads of {head_dim}; correct config.json or --hf-overrides."
        )
    return np.array(divisors, np.float32)


def _llama3(frequencies: Floats, scaling: Llama3Scaling) -> Floats:
    """Slow the dimensions that turn little over the original context, keep the quick ones, and blend between."""
    low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
    turns = 1 / (1 / frequencies * (2 * math.pi)) * scaling.original_context
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float32)
    return np.asarray((1 - kept) * frequencies / scaling.factor + kept * frequencies, np.float32)


def _yarn_ramp(scaling: YarnScaling, theta: float, head_dim: int) -> Floats:
    """0 for the dimensions that keep their frequency, rising to 1 for those that are slowed by the whole factor."""

    def dimension_with(turns: float) -> float:
        return head_dim * math.log(scaling.original_context / (turns * 2 * math.pi)) / (2 * math.log(theta))

    first, last = dimension_with(scaling.beta_fast), dimension_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    ramp = (np.arange(head_dim // 2, dtype=np.float32) - first) / (last - first or 0.001)
    return np.asarray(np.clip(ramp, 0, 1), np.float32)
