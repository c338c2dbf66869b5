"""PEFT's adapter_config.json. It gives ranks and scales; which modules are adapted is told from the tensors."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.core.checks import check_flag, check_integer, check_number, wrong
from octavo.core.errors import ValidationError

# Settings that make an adapter more than a sum of low-rank products, when they are on. PEFT names each new variant
# `use_*` or `*_config`, so one that Octavo has never heard of is refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config|lora_bias|trainable_token_indices|layer_replication|alora_invocation_tokens")
# These fit that pattern but steer only training, or an initialisation, which `init_lora_weights` then names.
_PLAIN_LORA = re.compile(r"use_rslora|(eva|loftq|corda|astra|lora_ga|velora|monteclora|megatron|runtime)_config")
# The others, such as PiSSA and LoftQ, replace the base weights, so the adapter alone is not the whole change.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PEFT_DEFAULT = 8


class AdapterConfig:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Raises `ValidationError` for whatever is not plain LoRA."""
        _refuse_variants(settings)
        self._lora_rank = check_integer("r", settings.get("r", _PEFT_DEFAULT), 1)
        self._alpha = check_number("lora_alpha", settings.get("lora_alpha", _PEFT_DEFAULT))
        self._is_rank_stabilised = check_flag("use_rslora", settings.get("use_rslora") or False)
        self._lora_ranks = [
            (key, check_integer("rank_pattern", v, 1)) for key, v in _patterns(settings, "rank_pattern")
        ]
        self._alphas = [(key, check_number("alpha_pattern", v)) for key, v in _patterns(settings, "alpha_pattern")]
        saved = settings.get("modules_to_save") or []
        if not (isinstance(saved, list) and all(isinstance(name, str) for name in saved)):
            raise wrong("modules_to_save", "a list of names", saved)
        self.modules_to_save: Sequence[str] = saved
        """For a classifier, PEFT lists every family's name for the head, whether or not the model has it."""
        self.peft_version = tuple(map(int, re.findall(r"\d{1,9}", str(settings.get("peft_version")))[:3]))
        """Empty in files from before PEFT wrote it."""

    def lora_rank(self, names: Sequence[str]) -> int:
        """`names` are those under which PEFT may have looked one weight up: as a module, or as a parameter."""
        return next((value for key, value in self._lora_ranks if any(map(key.fullmatch, names))), self._lora_rank)

    def scale(self, names: Sequence[str]) -> float:
        alpha = next((alpha for key, alpha in self._alphas if any(map(key.fullmatch, names))), self._alpha)
        return alpha / (math.sqrt(self.lora_rank(names)) if self._is_rank_stabilised else self.lora_rank(names))


def _refuse_variants(settings: Mapping[str, Any]) -> None:
    if settings.get("peft_type") not in (None, "LORA"):
        raise wrong("peft_type", "LORA", settings["peft_type"])
    if settings.get("bias") not in (None, "none"):
        raise wrong("bias", "none, as adapters may not change biases", settings["bias"])
    for name, value in settings.items():
        if value and _VARIANT.fullmatch(name) and not _PLAIN_LORA.fullmatch(name):
            raise ValidationError(f"its config sets {name[:80]}, and Octavo applies only plain LoRA; merge it instead.")
    if (init := str(settings.get("init_lora_weights"))).lower() not in _INITS_THAT_KEEP_THE_BASE:
        conversion = "" if init == "loftq" else ", or save it with PEFT's path_initial_model_for_weight_conversion"
        raise ValidationError(
            f"init_lora_weights is {reprlib.repr(init)}, which changes the base weights too; merge it{conversion}."
        )


def _patterns(settings: Mapping[str, Any], name: str) -> list[tuple[re.Pattern[str], Any]]:
    """A key matches the end of a name, from a dot on. The first that does wins."""
    patterns = settings.get(name) or {}
    try:
        return [(re.compile(rf"(?:.*\.)?(?:{key})"), value) for key, value in patterns.items()]
    except (AttributeError, re.error, RecursionError, OverflowError):
        raise wrong(name, "an object whose keys are regular expressions", patterns) from None
