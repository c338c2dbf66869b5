"""Reads `quantization_config`: the format that it foretells for each module, and what the headers cannot tell."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from octavo.checkpoint.dialects import WIDTHS, Bits, Block, Dialect
from octavo.checkpoint.formats import (
    BLOCK_WIDTH_UNIT,
    FP4,
    NVFP4,
    RUN_UNIT,
    USUAL_FP8_BLOCK,
    WEIGHT_DTYPES,
    WHOLE,
    IntegerFormat,
    PackedFormat,
    Packing,
    RunFormat,
)
from octavo.checkpoint.json_file import read_json_object
from octavo.checkpoint.source import MODELOPT_FILE, QUANTISER_FILES
from octavo.checkpoint.text_names import nested_names
from octavo.core.errors import StartupError
from octavo.models.settings import Settings

HALF = WEIGHT_DTYPES["float16"]
EVERY_MODULE = re.compile("")
LINEARS = re.compile(r"(?!.*\.(?:input|output)_linear$)")
"""The libraries replace modules of torch's class Linear, which Granite's stacks of experts are not."""


@dataclass(frozen=True)
class Scheme:
    rules: list[tuple[re.Pattern[str], PackedFormat | None]] = field(default_factory=list)
    """The first pattern that matches the start of a module's name decides. None leaves it plain."""
    dialect: Dialect = field(default_factory=Dialect)
    fp8_block: Block = USUAL_FP8_BLOCK
    named: dict[str, PackedFormat] = field(default_factory=dict)
    """Where no rule decides, the formats of modules and of all below them. There may be one for each expert."""

    def format(self, module: str) -> PackedFormat | None:
        if not (self.rules or self.named):
            return None
        names = nested_names(module)
        for pattern, kind in self.rules:
            if any(map(pattern.match, names)):
                return kind
        paths = (name.rsplit(".", depth)[0] for depth in range(module.count(".") + 1) for name in names)
        return next((self.named[path] for path in paths if path in self.named), None)


def read_scheme(config: Settings, dtype: np.dtype[Any]) -> Scheme:
    """`dtype` is that of the plain weights."""
    readers: dict[str, Callable[[Settings], Scheme]] = {
        "fp8": _fp8,
        "fbgemm_fp8": _fp8,
        "mxfp4": _mxfp4,
        "modelopt": _modelopt,
        "awq": _awq,
        "gptq": _gptq,
        "compressed-tensors": lambda config: _compressed_tensors(config, dtype),
    }
    if not config.values:
        return Scheme()
    if (method := config.text("quant_method", "an unnamed method").lower()) not in readers:
        raise StartupError(
            f"The checkpoint is quantised ({method!r}), and the methods that Octavo reads are {', '.join(readers)}; "
            "use such a copy of the model, or an unquantised one with --quantization int8 or int4."
        )
    return readers[method](config)


def with_modelopt_config(settings: Settings, folder: Path) -> Settings:
    """ModelOpt describes weights in a file of its own, in `quantization_config` or in both. This gathers it there."""
    inline = settings.section("quantization_config")
    is_named = (
        inline.text("quant_method", "modelopt" if inline.has("quant_algo") else "").lower().startswith("modelopt")
    )
    if settings.has("quantization_config") and not is_named:
        return settings
    path = folder / MODELOPT_FILE
    values: dict[str, Any] = {}
    for source in Settings(read_json_object(path) if path.is_file() else {}), inline:
        values |= {**source.values, **source.section("quantization").values}
    if not (is_named or values.get("quant_algo")):
        return settings
    return Settings({**settings.values, "quantization_config": values | {"quant_method": "modelopt"}})


def check_quantiser_files(settings: Settings, folder: Path) -> None:
    """Refuse weights whose format only a quantiser's own file tells, as they would be taken for plain ones."""
    if settings.has("quantization_config"):
        return
    settings.refuse("quantization")  # MLX's.
    for name, tool in QUANTISER_FILES.items():
        if (folder / name).is_file():
            raise StartupError(
                f"The checkpoint's quantisation is described only in {tool}'s {name}, which Octavo does not support; "
                "use a copy of the model that has a quantization_config in config.json, or an unquantised one."
            )


def _fp8(config: Settings) -> Scheme:
    _choice(config, "fmt", "e4m3", "float8_e4m3fn")
    _choice(config, "activation_scheme", "dynamic", "static")
    if not config.has("weight_block_size"):
        return Scheme([*_exemptions(config), (LINEARS, Packing("fp8", (1, WHOLE)))])
    block = _block(config, "weight_block_size", BLOCK_WIDTH_UNIT)
    return Scheme([*_exemptions(config), (EVERY_MODULE, Packing("fp8", block))], Dialect(blocks=(block,)), block)


def _mxfp4(config: Settings) -> Scheme:
    """gpt-oss's method, which is for experts alone."""
    return Scheme([*_exemptions(config), (re.compile(r".*\.experts\."), FP4)])


MODELOPT_FORMATS = {
    "fp8": Packing("fp8", (1, WHOLE)),
    "fp8_per_channel_per_token": Packing("fp8", (1, WHOLE)),
    "fp8_pb_wo": Packing("fp8", USUAL_FP8_BLOCK),
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}


def _modelopt(config: Settings) -> Scheme:
    def read(settings: Settings) -> Packing:
        kind = MODELOPT_FORMATS[_choice(settings, "quant_algo", *MODELOPT_FORMATS)]
        if kind == NVFP4 and settings.size("group_size", NVFP4.block[1]) != NVFP4.block[1]:
            raise settings.invalid("group_size", str(NVFP4.block[1]))
        return kind

    if not config.has("quant_algo"):  # Only the cache was calibrated.
        return Scheme()
    excluded = config.items("exclude_modules", str) + config.items("ignore", str)
    scheme = Scheme(_exempting(excluded, star=".*"), Dialect(blocks=(USUAL_FP8_BLOCK,)))
    if _choice(config, "quant_algo", *MODELOPT_FORMATS, "mixed_precision") != "mixed_precision":
        scheme.rules.append((LINEARS, read(config)))
        return scheme
    layers = config.section("quantized_layers")
    scheme.named.update({name: read(layers.section(name)) for name in layers.values})
    return scheme


def _awq(config: Settings) -> Scheme:
    for key in ("version", "format"):
        _choice(config, key, "gemm")
    if config.text("backend", "").lower() == "llm-awq":  # It packs the same names in another order.
        raise config.invalid("backend", "autoawq")
    run = _group_size(config)
    kind = _integers(_bits(config, "bits"), run, HALF, is_symmetric=not config.flag("zero_point", True))
    return Scheme([*_exemptions(config), (LINEARS, kind)], Dialect("awq", ((1, run),)))


def _gptq(config: Settings) -> Scheme:
    def read(settings: Settings) -> IntegerFormat:
        bits = _bits(settings, "bits")
        run = _group_size(settings)
        is_symmetric = settings.flag("sym", True)
        is_reordered = settings.flag("desc_act") and not settings.flag("static_groups")
        return _integers(bits, run, HALF, is_symmetric=is_symmetric, is_reordered=is_reordered)

    versions = [_choice(config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format") if config.has(key)]
    if config.flag("is_marlin_format"):
        raise config.invalid("is_marlin_format", "false")
    config.refuse("adapter")  # Low-rank corrections, in a file of their own.
    scheme = Scheme(_exemptions(config))
    dynamic = config.section("dynamic")
    for key in dynamic.values:
        changed = Settings({**config.values, **dynamic.section(key).values}, f"dynamic.{key}.")
        pattern = _pattern(config, "dynamic", key.removeprefix("-:").removeprefix("+:"))
        scheme.rules.append((pattern, None if key.startswith("-:") else read(changed)))
    scheme.rules.append((LINEARS, read(config)))
    version: Literal["gptq", "gptq_v2"] = "gptq_v2" if versions[:1] == ["gptq_v2"] else "gptq"
    blocks = tuple((1, kind.run) for _, kind in scheme.rules if isinstance(kind, IntegerFormat))
    return Scheme(scheme.rules, Dialect(version, blocks))


def _compressed_tensors(config: Settings, dtype: np.dtype[Any]) -> Scheme:
    def pattern(settings: Settings, key: str, target: str) -> re.Pattern[str]:
        expression = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
        return LINEARS if target == "Linear" else _pattern(settings, key, expression)

    _choice(
        config,
        "format",
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
        "dense",
    )
    _choice(config.section("sparsity_config"), "format", "dense")
    if config.section("transform_config").values:
        raise config.invalid("transform_config", "empty")
    groups = config.section("config_groups")
    blocks = []
    rules: list[tuple[re.Pattern[str], PackedFormat | None]] = []
    for group in map(groups.section, groups.values):
        if group.has("weights"):
            block, kind = _compressed_weights(group.section("weights"), dtype)
            blocks.append(block)
            rules += [(pattern(group, "targets", target), kind) for target in group.items("targets", str)]
    rules.sort(key=lambda rule: rule[0] is LINEARS)  # A name is more specific than a class.
    ignored = [(pattern(config, "ignore", target), None) for target in config.items("ignore", str)]
    return Scheme([*ignored, *rules], Dialect(blocks=tuple(blocks)))


def _compressed_weights(weights: Settings, dtype: np.dtype[Any]) -> tuple[Block, PackedFormat]:
    is_float = _choice(weights, "type", "int", "float") == "float"
    bits = _bits(weights, "num_bits")
    if is_float and bits == 4:
        _choice(weights, "strategy", "group", "tensor_group")
        weights.require(symmetric=True)
        if (kind := {NVFP4.block: NVFP4, FP4.block: FP4}.get((1, _group_size(weights, -1)))) is None:
            raise weights.invalid("group_size", "16 or 32 for floats of 4 bits")
        return kind.block, kind
    block = (1, _group_size(weights, -1))
    if _choice(weights, "strategy", "tensor", "channel", "group", "block") == "block":
        block = _block(weights, "block_structure", BLOCK_WIDTH_UNIT if is_float else RUN_UNIT)
    if is_float:
        return block, Packing("fp8", block)
    is_symmetric = weights.flag("symmetric", True)
    is_reordered = weights.values.get("actorder") in ("group", "dynamic", True)
    return block, _integers(bits, block[1], dtype, is_symmetric=is_symmetric, is_reordered=is_reordered)


def _integers(
    bits: Bits, run: int, dtype: np.dtype[Any], *, is_symmetric: bool, is_reordered: bool = False
) -> IntegerFormat:
    offsets = None if is_symmetric else RunFormat(dtype, has_steps=True)
    order = b"not known yet" if is_reordered and run != WHOLE else None
    return IntegerFormat(bits, 2 ** (bits - 1), run, RunFormat(dtype), offsets, input_order=order)


def _choice(settings: Settings, key: str, *options: str) -> str:
    """The first option is the default."""
    if (value := settings.text(key, options[0]).lower()) not in options:
        raise settings.invalid(key, " or ".join(options))
    return value


def _bits(settings: Settings, key: str) -> Bits:
    for bits in WIDTHS:
        if settings.values.get(key) == bits:
            return bits
    raise settings.invalid(key, "4 or 8")


def _group_size(settings: Settings, default: int = 128) -> int:
    size = settings.size("group_size", default, minimum=-1)
    if size != -1 and (size == 0 or size % RUN_UNIT):
        raise settings.invalid("group_size", f"-1 or a multiple of {RUN_UNIT}")
    return WHOLE if size == -1 else size


def _block(settings: Settings, key: str, width_unit: int) -> Block:
    match settings.items(key, int):
        case [height, width] if 0 < height < 2**31 and 0 < width < 2**31 and width % width_unit == 0:
            return height, width
    raise settings.invalid(key, f"two sizes, the second a multiple of {width_unit}")


def _exemptions(config: Settings) -> list[tuple[re.Pattern[str], PackedFormat | None]]:
    return _exempting(config.items("modules_to_not_convert", str) + config.items("ignored_layers", str), star="[^.]+")


def _exempting(names: list[str], star: str) -> list[tuple[re.Pattern[str], PackedFormat | None]]:
    """For modules whose path holds one of the names as whole components. A `*` stands for the expression `star`."""
    options = "|".join(re.escape(name).replace(r"\*", star) for name in names)
    return [(re.compile(rf"(?:.*\.)?(?:{options})(?:\.|$)"), None)] if names else []


def _pattern(settings: Settings, key: str, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError):
        raise settings.invalid(key, f"made of valid regular expressions, unlike {expression!r}") from None
