"""Multimodal checkpoints that Octavo serves: their text model's own config, and which tower they have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from octavo.core.model_config import ModelConfig
from octavo.models.settings import Settings
from octavo.models.towers.base import TowerSpec


@dataclass(frozen=True)
class Wrapper:
    model_type: str
    architecture: str
    text_type: str
    """The `model_type` of a `text_config` that names none."""
    read_tower: Callable[[Settings, ModelConfig], TowerSpec] | None = None
    """None if only the text model is served."""
    families: tuple[str, ...] = ()
    """The text models that the tower is known to work with."""
    ties_embeddings: bool = False
    """The default of the outer `tie_word_embeddings`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Where the text model's differ from those of the family that computes it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys of that family that the text model does not heed."""


def _reader(tower: str, name: str) -> Callable[[Settings, ModelConfig], TowerSpec]:
    """A function of a tower's module, which a text model's start need not import."""
    return lambda settings, text: getattr(import_module(f"octavo.models.towers.{tower}"), name)(settings, text)


_QWEN2_VL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_VL_MOE = _QWEN3_VL | {
    "intermediate_size": 5632,
    "num_key_value_heads": 16,
    "num_attention_heads": 16,
    "num_local_experts": 60,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 4,
}
_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
WRAPPERS = (
    Wrapper(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        "gemma3_text",
        _reader("siglip", "read_gemma3"),
        ("gemma3_text",),
        True,
    ),
    Wrapper(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        "gemma4_text",
        _reader("gemma4", "read_gemma4"),
        ("gemma4_text",),
        True,
    ),
    Wrapper(
        "idefics3", "Idefics3ForConditionalGeneration", "llama", _reader("siglip", "read_idefics3"), _PLAIN_DECODERS
    ),
    Wrapper("smolvlm", "SmolVLMForConditionalGeneration", "llama", _reader("siglip", "read_idefics3"), _PLAIN_DECODERS),
    Wrapper("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", ties_embeddings=True),
    Wrapper("kimi_k25", "KimiK25ForConditionalGeneration", "deepseek_v3", ties_embeddings=True),
    Wrapper("mistral3", "Mistral3ForConditionalGeneration", "mistral", ties_embeddings=True),
    Wrapper("qwen2_vl", "Qwen2VLForConditionalGeneration", "qwen2_vl_text", defaults=_QWEN2_VL),
    Wrapper(
        "qwen2_5_vl",
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl_text",
        _reader("qwen", "read_qwen2_5_vl"),
        ("qwen2",),
        defaults=_QWEN2_VL,
    ),
    Wrapper(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl_text",
        _reader("qwen", "read_qwen3_vl"),
        ("qwen3",),
        defaults=_QWEN3_VL,
    ),
    Wrapper(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe_text",
        _reader("qwen", "read_qwen3_vl"),
        ("qwen3_moe",),
        defaults=_QWEN3_VL_MOE,
        fixed={"norm_topk_prob": True, "use_sliding_window": False},
    ),
    Wrapper(
        "qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", _reader("qwen", "read_qwen3_5"), ("qwen3_5_text",)
    ),
    Wrapper(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text",
        _reader("qwen", "read_qwen3_5"),
        ("qwen3_5_moe_text",),
    ),
)
_OF_THE_CHECKPOINT = (
    *("eos_token_id", "transformers_weights", "quantization_config", "compression_config", "quantization"),
    *("dtype", "torch_dtype", "id2label", "num_labels", "problem_type"),
)
"""Keys that describe the text model too, when the outer config has them."""
_OF_THE_TOWER = ("vision_config", "image_token_id", "image_token_index", "scale_factor", "mm_tokens_per_image")
_WRAPPER_KEY = "wrapper_type"


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config that the text model would have alone, and the tower's keys. Any other stays as it is."""
    outer = Settings(config)
    architectures = outer.items("architectures", str)
    model_type = outer.text("model_type", "")
    wrapper = next(
        (w for w in WRAPPERS if w.model_type == model_type or (not model_type and w.architecture in architectures)),
        None,
    )
    if wrapper is None:
        return config
    # Qwen's earlier configs have the text model's keys at the top.
    inner = outer.section("text_config") if outer.has("text_config") else outer
    text_type = inner.text("model_type", wrapper.text_type)
    return {
        **wrapper.defaults,
        **inner.values,
        **wrapper.fixed,
        **{key: config[key] for key in _OF_THE_CHECKPOINT + _OF_THE_TOWER if outer.has(key)},
        _WRAPPER_KEY: wrapper.model_type,
        "model_type": wrapper.text_type if text_type == wrapper.model_type else text_type,
        "architectures": [name for name in architectures if not generates_text(name)],
        # Either may tie them. A head that the files hold is used all the same.
        "tie_word_embeddings": outer.flag("tie_word_embeddings", wrapper.ties_embeddings)
        or inner.flag("tie_word_embeddings"),
    }


def wrapper_of(settings: Settings) -> Wrapper | None:
    """The one that `text_config` took the settings out of."""
    return next((wrapper for wrapper in WRAPPERS if wrapper.model_type == settings.values.get(_WRAPPER_KEY)), None)


def text_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key applies to the text model whether it is given at the top or under `text_config`."""
    settings = Settings(overrides)
    flat = {key: value for key, value in overrides.items() if key != "text_config"}
    if any(map(generates_text, settings.items("architectures", str))):
        del flat["architectures"]
    return flat | dict(settings.section("text_config").values)


def generates_text(architecture: str) -> bool:
    """Whether it is a wrapper with a language model's head. Kimi's is published without transformers' underscore."""
    return any(wrapper.architecture.replace("_", "") == architecture.replace("_", "") for wrapper in WRAPPERS)
